"""Find the final answer in a response or a worked solution. Time is linear in the text, so it is safe in-process."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

_Message = Mapping[str, Any]
Completion = str | _Message | Sequence[_Message] | None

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
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
_INEQUALITY = re.compile(r"[<>\u2260\u2264\u2265]|\\[lgn]eq?(?:slant)?(?![a-z])")
_END_OF_TURN = re.compile(r"<[|\uff5c]|<\w*turn\w*>|\[/INST\]|\b(?:assistant|solution|problem|question):", re.I)
_MENTION = re.compile(r"(?:[a-z] |[`'\"(])\Z", re.IGNORECASE)
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # where a response parser puts it
_GOLD_FIELDS = ("final_answer", "ground_truth", "answer", "target", "value", "solution", "content", "text")

_CHECKING = re.compile(r"\b(?:check|verif|confirm|test|explain|justif|interpret)\w*(?: \w+){0,2} \Z", re.IGNORECASE)
_RETRACTION = re.compile(r"\b(?:wrong|incorrect|mistake|actually|instead|fails?|should be)\b", re.IGNORECASE)
# Words by which a sentence with no digits can still give another answer, or hedge.
_ANOTHER_ANSWER = re.compile(
    r"n't\b|\b(?:no|not|none|never|cannot|impossible|undefined|infinite\w*|or|but|maybe|perhaps|than|least|most)\b",
    re.I,
)
_VALUE = re.compile(
    r"(?<![\w)])-\d+(?:\.\d+)?|\d+(?:\.\d+)?|\\(?:pi|sqrt|infty)|\b(?:zero|two|three|four|five|six|seven|eight|nine|ten"
    r"|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|[mb]illion|half)\b"
)


class _Candidate(NamedTuple):
    start: int
    end: int
    text: str | None  # None for a box that is never closed


def completion_text(completion: Completion) -> str:
    """A string as it is, or the text of the last assistant message."""
    if completion is None or isinstance(completion, str):
        return completion or ""
    spoken = _assistant_messages(completion)
    content = (spoken[-1].get("content") if spoken else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def opens_think(text: str) -> bool:
    """Whether a prompt's text ends inside a `<think>`. An instruction that only names the tag doesn't open one."""
    before, tag, after = text.rpartition("<think>")
    if not tag or "</think>" in after:
        return False
    return not after.strip() or not (_END_OF_TURN.search(after) or _MENTION.search(before[-2:]))


def ends_in_think(prompt: str | Sequence[_Message] | None) -> bool:
    """`opens_think` for a prompt as TRL passes it: text, or messages of which the last may start the response."""
    return opens_think(completion_text(prompt if prompt is None or isinstance(prompt, str) else prompt[-1:]))


def parsed_reasoning(completion: Completion) -> list[str]:
    """The reasoning that a response parser moved out of each message's text, into a field of its own."""
    messages = [] if completion is None or isinstance(completion, str) else _assistant_messages(completion)
    return [message[field] for message in messages for field in _REASONING_FIELDS if message.get(field) is not None]


def closes_think(completion: Completion) -> bool:
    """Whether a response got past reasoning that its prompt opened.

    TRL's response parser takes the tags out and moves the reasoning to a field of its own. Where that reasoning was
    cut off, it leaves `content` empty, so there is no answer to find.
    """
    return "</think>" in completion_text(completion) or bool(parsed_reasoning(completion))


def extract_answer(text: str) -> list[str]:
    """The last box, `<answer>` or `Answer:` line after any `</think>`, as its distinct parts, if any.

    Boxes joined only by commas, "and", "or" or white space are the parts of one answer, and so are such lines.
    """
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    marked, tags = _boxes(text), [_Candidate(m.start(), m.end(), _untagged(m[1])) for m in _TAGGED.finditer(text)]
    if tags and (not marked or marked[-1].start < tags[-1].end):
        marked = tags
    answer, lines = _last_run(text, marked), _answer_lines(text)
    if marked:
        given = ", ".join(answer)[:4000]
        while lines and lines[-1].start >= marked[-1].end and _is_comment(text, lines[-1], given):
            lines.pop()
    return _last_run(text, lines) if lines and (not marked or lines[-1].start >= marked[-1].end) else answer


def gold_answer(gold: object) -> str:
    """The final answer in a data set's value: a number, a list of parts, a record, a worked solution, or itself."""
    if hasattr(gold, "tolist"):  # NumPy's arrays and numbers
        gold = gold.tolist()
    if isinstance(gold, Mapping):  # a record with no known field is unreadable, and not graded by its `repr`
        fields = gold if len(gold) == 1 else _GOLD_FIELDS
        return next(filter(None, (gold_answer(gold.get(field)) for field in fields)), "")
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


def _assistant_messages(completion: _Message | Sequence[_Message]) -> list[_Message]:
    messages = [completion] if isinstance(completion, Mapping) else completion
    return [message for message in messages if message.get("role", "assistant") == "assistant"]


def _untagged(content: str) -> str:
    """The answer between `<answer>` tags, which may itself be boxed or labelled."""
    return ", ".join(extract_answer(content)) or _RESTATED.sub("", content.strip()[:4000]).strip()


def _is_comment(text: str, line: _Candidate, answer: str) -> bool:
    """Whether an `Answer:` line after a box only talks about the boxed answer, and so doesn't replace it."""
    said = line.text or ""
    if not answer or _RETRACTION.search(said):
        return False
    if _CHECKING.search(text[max(0, line.start - 60) : line.start]):
        return True
    words = re.findall(r"(?<![\\\w])[A-Za-z]{2,}\b", said)
    if len(words) < 2 or _ANOTHER_ANSWER.search(said):
        return False
    boxed, stated = (_VALUE.findall(re.sub(r"(?<=\d),(?=\d{3})", "", part.lower())) for part in (answer, said))
    if boxed:
        return not stated or boxed in (stated[: len(boxed)], stated[-len(boxed) :])
    # The box holds a word or a letter, so any last word may be a rival to it.
    name = _DELIMITERS.sub("", answer).strip("()")
    return name in re.findall(r"\w+", said) or not (stated or re.search(r"\b(?:is|are|be|option|choice) \S+$", said))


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
        word = re.fullmatch(",?(and|or)", between)
        if word and all(_INEQUALITY.search((part.text or "")[:_LONGEST_JOIN]) for part in (earlier, run[-1])):
            # Between conditions the word is part of the answer.
            run[-1] = _Candidate(earlier.start, run[-1].end, f"{earlier.text} {word[1]} {run[-1].text}"[:4000])
        else:
            run.append(earlier)
    if not run or not run[0].text:
        return []
    return list(dict.fromkeys(candidate.text for candidate in reversed(run) if candidate.text))
