"""Right and wrong answers for each kind of notation. All cases are model-written and model-labelled."""

import json
from pathlib import Path

import pytest

from trl_zvp import math_reward


def read_table(path):
    """Rows of `gold == right answer` and `gold != wrong answer`, under headings that name their kind."""
    for line in filter(None, path.read_text(encoding="utf-8").splitlines()):
        if line.startswith("# "):
            kind = line[2:]
        else:
            sign = " == " if " == " in line else " != "
            gold, answer = line.split(sign)
            yield pytest.param(gold, answer, int(sign == " == "), id=f"{kind}: {line}")


REPORTED = [json.loads(line) for line in Path(__file__).with_name("cases_2.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("case", REPORTED, ids=[case["kind"] for case in REPORTED])
def test_reported_kinds_of_notation(case):
    assert math_reward([case["completion"]], [case["gold"]]) == [case["expected"]]


@pytest.mark.parametrize(("gold", "answer", "expected"), list(read_table(Path(__file__).with_name("notation.txt"))))
def test_verdict_is_reached_without_giving_up(gold, answer, expected):
    metrics = {}
    assert math_reward([f"So it is $\\boxed{{{answer}}}$."], [gold], log_metric=metrics.__setitem__) == [expected]
    assert metrics["grading/frac_timeout"] == 0
