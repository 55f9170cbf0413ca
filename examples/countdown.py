"""Countdown: reach a target from given numbers. Run this file to write the problems, then see countdown.yaml."""

import ast
import json
import random
import re
from fractions import Fraction
from operator import add, mul, sub, truediv
from pathlib import Path
from typing import Any

OPERATORS: dict[type, Any] = {ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: truediv}


def value(node: ast.AST, used: list[int]) -> Fraction:
    """Exact arithmetic on the tree. The model's text is never executed."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](value(node.left, used), value(node.right, used))
    raise ValueError("only whole numbers, brackets and + - * / are allowed")


def is_solved(text: str, nums: list[int], target: int) -> bool:
    """Whether the last <answer> uses each number once and equals the target. It may end in "= target"."""
    answers = re.findall(r"<answer>([-+*/()\d\s]{1,200})(?:=[\d\s]+)?</answer>", text)
    used: list[int] = []
    try:
        return value(ast.parse(answers[-1].strip(), mode="eval").body, used) == target and sorted(used) == sorted(nums)
    except (IndexError, SyntaxError, ValueError, ZeroDivisionError):
        return False


def countdown_correct(completions: list[Any], nums: list[list[int]], target: list[int], **_: Any) -> list[float]:
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [float(is_solved(*row)) for row in zip(texts, nums, target, strict=True)]


def problems(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Each can be solved, and no two have the same numbers and target."""
    rng = random.Random(seed)
    found: dict[tuple[int, ...], dict[str, Any]] = {}
    while len(found) < count:
        a, b, c = nums = rng.sample(range(1, 25), 3)
        first, second = rng.choices([add, sub, mul], k=2)
        if 0 < (target := second(first(a, b), c)) <= 100:
            found[(*sorted(nums), target)] = {"nums": rng.sample(nums, 3), "target": target}
    return list(found.values())


if __name__ == "__main__":
    rows = problems(4200)
    Path("runs").mkdir(exist_ok=True)
    for name, part in {"train": rows[200:], "test": rows[:200]}.items():
        Path(f"runs/countdown_{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
