"""Rewards for the form of a response."""

import re
from collections.abc import Sequence
from typing import Any

from trl_zvp.grading.extract import completion_text


def think_answer_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """1.0 for a `<think>` block and then an `<answer>` block, with each tag on a line of its own."""
    form = re.compile(r"<think>\n.*\n</think>\n<answer>\n.*\n</answer>(\n|$)", re.DOTALL)
    return [float(bool(form.match(completion_text(completion)))) for completion in completions]
