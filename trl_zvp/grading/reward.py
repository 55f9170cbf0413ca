"""`math_reward`, a TRL reward function."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trl_zvp.errors import InputError
from trl_zvp.grading.client import GradingClient
from trl_zvp.grading.extract import (
    Completion,
    closes_think,
    completion_text,
    ends_in_think,
    extract_answer,
    gold_answer,
)
from trl_zvp.grading.notation import COMPARISON_SIGN, is_prose, tidy

LONGEST_ANSWER = 2000  # characters
_INTEGER = re.compile(r"-?[0-9]{1,100}")
_client = GradingClient()


class Grade(NamedTuple):
    """`score` is 1.0, 0.0, or `None` for a gold answer that can't be read."""

    score: float | None
    answer: str | None  # as extracted
    gave_up: bool = False  # the answer was too long, or ran out of time or memory


def is_readable(gold: str) -> bool:
    """Whether a final answer can be graded against: it has content, its braces close, and it isn't a passage."""
    if len(gold) > LONGEST_ANSWER:
        return False
    if gold.isdecimal():
        return True
    text = tidy(gold)
    if COMPARISON_SIGN.fullmatch(text):
        return True
    braces = re.sub(r"\\.", "", text)
    has_content = re.search(r"[^\W_]", re.sub(r"\\(?:frac|sqrt|boxed|text)(?![a-z])", "", text))
    return bool(has_content) and braces.count("{") == braces.count("}") and not is_prose(text)


def grade_answers(
    completions: Sequence[Completion], solutions: Sequence[object], prompt_opens_think: Sequence[bool] | None = None
) -> list[Grade]:
    """Grade each completion against its gold answer. An answer that recurs is graded once.

    Where `prompt_opens_think` is true, a completion that never closes the `<think>` has no answer.
    """
    if isinstance(solutions, str) or len(completions) != len(solutions):
        raise InputError(f"Grading needs a list with one solution for each of the {len(completions)} completions.")
    opened = [False] * len(completions) if prompt_opens_think is None else prompt_opens_think
    if isinstance(opened, bool) or len(opened) != len(completions):
        raise InputError(f"prompt_opens_think needs a list with a bool for each of the {len(completions)} completions.")
    texts = ("" if o and not closes_think(c) else completion_text(c) for c, o in zip(completions, opened, strict=True))
    keys = [(gold_answer(gold), *extract_answer(text)) for text, gold in zip(texts, solutions, strict=True)]
    grades = {key: _grade(key[0], list(key[1:])) for key in dict.fromkeys(keys)}
    return [grades[key] for key in keys]


def math_reward(completions: Sequence[Completion], solution: Sequence[object], **kwargs: Any) -> list[float | None]:
    """1.0 for a right final answer, 0.0 for any other, and `None` where the gold answer can't be read.

    Args:
        completions: Strings or chat messages. The answer is the last box, `<answer>` or `Answer:` line after any
            `</think>`.
        solution: The gold answers, as LaTeX, plain text, numbers or worked solutions.
        kwargs: The data set's other columns, and TRL's `prompts`, `log_metric` and `log_extra`. `prompt_opens_think`
            says for each completion whether its rendered prompt ends inside a `<think>`. Without it `prompts` is
            read, which doesn't show a tag that the chat template adds.
    """
    opened = kwargs.get("prompt_opens_think")
    if opened is None and kwargs.get("prompts") is not None:
        opened = [ends_in_think(prompt) for prompt in kwargs["prompts"]]
    grades = grade_answers(completions, solution, opened)
    if grades and (log_metric := kwargs.get("log_metric")):
        log_metric("grading/frac_timeout", sum(g.gave_up for g in grades) / len(grades))
        log_metric("grading/frac_no_answer", sum(g.answer is None for g in grades) / len(grades))
        log_metric("grading/frac_unreadable_gold", sum(g.score is None for g in grades) / len(grades))
    if log_extra := kwargs.get("log_extra"):
        log_extra("gold_answer", [gold_answer(gold) for gold in solution])
        log_extra("extracted_answer", [g.answer or "" for g in grades])
    return [g.score for g in grades]


def _grade(gold: str, parts: list[str]) -> Grade:
    answer = ", ".join(parts)
    shown = answer[:LONGEST_ANSWER] or None
    if not is_readable(gold):
        return Grade(None, shown)
    if not answer or answer == gold:
        return Grade(float(bool(answer)), shown)
    if _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(answer):  # spares the commonest wrong answers the worker
        return Grade(float(int(gold) == int(answer)), shown)
    verdict = _client.compare(gold, parts) if len(answer) <= LONGEST_ANSWER else None
    return Grade(float(bool(verdict)), shown, gave_up=verdict is None)
