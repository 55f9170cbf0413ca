"""Rewards for the form of a response."""

import re
from collections.abc import Sequence

from trl_zvp.grading.extract import Completion, completion_text, parsed_reasoning

_ANSWER = r"<answer>\n.*\n</answer>(\n|$)"


def think_answer_reward(completions: Sequence[Completion], **_: object) -> list[float]:
    """1.0 for a `<think>` block and then an `<answer>` block, with each tag on a line of its own."""
    return [float(_is_well_formed(completion)) for completion in completions]


def _is_well_formed(completion: Completion) -> bool:
    text = completion_text(completion)
    if any(parsed_reasoning(completion)):  # a response parser has taken the first block out, with the space around it
        return bool(re.match(rf"\s*{_ANSWER}", text, re.DOTALL))
    return bool(re.match(rf"<think>\n.*\n</think>\n{_ANSWER}", text, re.DOTALL))
