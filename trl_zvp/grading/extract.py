"""Find the final answer in a response or a worked solution. Time is linear in the text, so it is safe in-process."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

_BOX_TOKEN = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox)\s{0,8}\{)|\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"\\boxed +(?=[^\s{])([^$\n]{1,200}?)(?=\$|\\[\])]|\.?$)", re.MULTILINE)
_ANSWER_LABEL = re.compile(r"(?<![a-z])answers?[*_]{0,3} ?[:\uff1a]", re.IGNORECASE)
_RESTATED = re.compile(r"(?:the\s+)?(?:final\s+)?answer\s+is\s*:?\s*|\.?\s*I hope it is correct\.?$", re.IGNORECASE)
_DELIMITERS = re.compile(r"\\[()\[\],;:! \\]|\\q?quad|\\text(?:rm|bf)?|[$*`{}&~\s]")
# What may stand between the parts of one answer: commas, "and", "or", list marks, and a variable's name.
_JOIN = re.compile(
    r"(?:[,;/.()\u2022-]|and|or|maybe|perhaps|possibly|else|itis|itcouldbe|alternatively|\d\d?[.)])*"
    r"(?:(?:[a-z]|\\[a-z]+)(?:_\w)?(?:\([a-z]\))?=)?",
    re.IGNORECASE,
)
_LONGEST_JOIN = 200


class _Candidate(NamedTuple):
    start: int
    end: int
    text: str | None  # None for a box that is never closed


def completion_text(completion: str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> str:
    """A string as it is, or the text of the last assistant message."""
    if completion is None or isinstance(completion, str):
        return completion or ""
    messages = [completion] if isinstance(completion, Mapping) else completion
    spoken = [message for message in messages if message.get("role", "assistant") == "assistant"]
    content = (spoken[-1].get("content") if spoken else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def extract_answer(text: str) -> list[str]:
    """The last box or `Answer:` line after any `</think>`, as its distinct parts. Empty if there is no answer.

    Boxes joined only by commas, "and", "or" or white space are the parts of one answer, and so are such lines.
    """
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    boxes, lines = _boxes(text), _answer_lines(text)
    if lines and (not boxes or lines[-1].start >= boxes[-1].end):
        return _last_run(text, lines)
    return _last_run(text, boxes)


def gold_answer(gold: object) -> str:
    """The final answer in a data set's value: a number, a list of parts, a worked solution, or the answer itself."""
    if isinstance(gold, list | tuple):
        return ", ".join(filter(None, map(gold_answer, gold)))
    if gold is None or gold != gold:
        return ""
    text = format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)
    if boxes := _boxes(text):
        return ", ".join(_last_run(text, boxes))
    if "####" in text.strip().rpartition("\n")[2]:
        return text.rpartition("####")[2].strip()
    return text.strip()


def _boxes(text: str) -> list[_Candidate]:
    """The innermost boxes, in order."""
    boxes = [_Candidate(m.start(), m.end(), m[1].strip()) for m in _BARE_BOX.finditer(text)]
    opened: re.Match[str] | None = None
    depth = 0
    for token in _BOX_TOKEN.finditer(text):
        if token["box"]:
            opened, depth = token, 1
        elif opened is not None and token[0] in ("{", "}"):
            depth += 1 if token[0] == "{" else -1
            if depth == 0:
                boxes.append(_Candidate(opened.start(), token.end(), text[opened.end() : token.start()].strip()))
                opened = None
    if opened is not None:
        boxes.append(_Candidate(opened.start(), len(text), None))
    return sorted(boxes, key=lambda box: box.start)


def _answer_lines(text: str) -> list[_Candidate]:
    """What follows each `Answer:`, on its line or else on the next one that has content."""
    labels = list(_ANSWER_LABEL.finditer(text))
    candidates = []
    for label, limit in zip(labels, [*(m.start() for m in labels[1:]), len(text)], strict=False):
        end = label.end()
        for line in text[end:limit].splitlines(keepends=True):
            end += len(line)
            if _DELIMITERS.sub("", line).strip("_"):
                candidates.append(_Candidate(label.start(), end, _RESTATED.sub("", line.strip()[:4000]).strip()))
                break
    return candidates


def _last_run(text: str, candidates: list[_Candidate]) -> list[str]:
    run = candidates[-1:]
    for earlier in reversed(candidates[:-1]):
        between = _DELIMITERS.sub("", text[earlier.end : run[-1].start])
        if len(between) > _LONGEST_JOIN or not _JOIN.fullmatch(between):
            break
        run.append(earlier)
    if not run or not run[0].text:
        return []
    return list(dict.fromkeys(candidate.text for candidate in reversed(run) if candidate.text))
