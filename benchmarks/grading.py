"""`math_reward` beside TRL's `accuracy_reward` on public gold answers: echoes, false accepts, speed and towers."""

import argparse
import json
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

from trl.rewards import accuracy_reward

from benchmarks.measure import print_row, spread
from trl_zvp import load_problems, math_reward
from trl_zvp.grading import reward

FILES = ("minerva", "amc23", "math500", "aime24", "aime25", "olympiadbench", "gsm8k_test", "dapo_math_200")
# Each letter becomes a digit from 3 to 9, and N a number of seven digits.
TOWERS = (
    "A^{B^{C^{D}}}",
    "A^{B^{C^{D^{E}}}}",
    "A^{N}+B^{C^{DE}}",
    "\\frac{A^{B^{C^{D}}}-1}{E}",
    "A^{B^{C^D}}-E^{B^{AC}}",
    "2^{-A^{BC}}",
    "(A^{BC})^{N}",
    "x^{A^{B^{CD}}}",
    "(A, B^{C^{DE}})",
    "N!",
    "(A^{BC})!",
    "A^{BCD!}",
)
Case = tuple[str, str]  # a gold answer and a response


def boxed(answer: str) -> str:
    return "So the answer is $\\boxed{" + re.sub(r"(?<!\\)\$", "", answer) + "}$."


def echoes(path: Path) -> list[Case]:
    golds = load_problems(path, damaged_latex="keep")["solution"][:]
    if path.stem == "minerva":
        return list(zip(golds, (json.loads(line)["solution"] for line in path.read_bytes().splitlines()), strict=True))
    return [(gold, f"Answer: {gold}" if path.stem.startswith("dapo") else boxed(gold)) for gold in golds]


def rewritten(golds: list[str]) -> dict[str, list[Case]]:
    """Right answers by kind. Unlike most echoes they differ from the gold's text, so they reach the comparator."""
    golds = list(dict.fromkeys(golds))
    numbers = [gold for gold in golds if re.fullmatch(r"-?\d+(\.\d+)?", gold)]
    return {
        "after \\displaystyle": [(gold, boxed(f"\\displaystyle {gold}")) for gold in golds],
        "a number as a fraction": [(gold, boxed(f"\\frac{{{2 * Decimal(gold):f}}}{{2}}")) for gold in numbers],
    }


def neighbours(golds: list[str]) -> list[Case]:
    """Each gold answer with the next one as the response, which is nearly always wrong."""
    return [(a, boxed(b)) for a, b in pairwise(golds) if a != b]


def near_misses(gold: str) -> Iterator[tuple[str, str]]:
    """Wrong answers by kind, made by editing the text, with no help from a grader."""
    text = re.sub(r"\\left|\\right|\$", "", gold).strip()
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        yield "off by one", str(Decimal(text) + 1)
        yield "hedge", f"{Decimal(text) + 1}}}$ or $\\boxed{{{text}"
    if re.fullmatch(r"-?([\d.]+(e-?\d+)?|\\d?frac\{\d+\}\{\d+\}|\d*\\sqrt\{\d+\})", text) and re.search("[1-9]", text):
        yield "sign", text[1:] if text[0] == "-" else f"-{text}"
    if (pair := re.fullmatch(r"\(([^(),]+),([^(),]+)\)", text.replace(" ", ""))) and pair[1] != pair[2]:
        yield "swapped pair", f"({pair[2]}, {pair[1]})"


def scores(grader: Callable[..., Any], cases: list[Case]) -> list[float | None]:
    """One call for each case, so that no grader gains from answers that recur in a batch."""
    return [grader([[{"role": "assistant", "content": response}]], [gold])[0] for gold, response in cases]


def comparisons(cases: list[Case]) -> int:
    """How many cases `math_reward` sends to its comparator. It settles equal texts, and two integers, without it."""
    with mock.patch.object(reward._client, "compare", return_value=True) as compare:
        scores(math_reward, cases)
    return compare.call_count


def _rows(title: str, sets: dict[str, list[Case]], is_fault: Callable[[float | None], bool]) -> None:
    print()
    print_row(title, "cases", "reach the comparator", "math_reward", "TRL", header=True)
    faults = []
    for name, cases in sets.items():
        ours, theirs = (list(map(is_fault, scores(grader, cases))) for grader in (math_reward, accuracy_reward))
        print_row(name, len(cases), comparisons(cases), sum(ours), sum(theirs))
        faults += [(name, *case) for case, fault in zip(cases, ours, strict=True) if fault]
    for name, gold, response in faults:
        print(f"- {name}: gold {gold[:80]!r}, response {response[-80:]!r}")


def accuracy(folder: Path) -> None:
    right = {name: echoes(folder / f"{name}.jsonl") for name in FILES}
    _rows("echoes not accepted", right, lambda score: score != 1)
    others = rewritten([gold for cases in right.values() for gold, _ in cases])
    _rows("rewritten answers not accepted", others, lambda score: score != 1)
    wrong: dict[str, list[Case]] = {"neighbour": []}
    for cases in right.values():
        golds = [gold for gold, _ in cases]
        wrong["neighbour"] += neighbours(golds)
        for gold in golds:
            for kind, answer in near_misses(gold):
                wrong.setdefault(kind, []).append((gold, boxed(answer)))
    _rows("wrong answers accepted", wrong, lambda score: score == 1)


def _seconds(cases: list[Case]) -> tuple[float, float]:
    """Each grader's mean time, in turns. TRL does no work where it can't read the gold answer, so those don't count."""
    times = []
    for case in cases:
        start = time.perf_counter()
        scores(math_reward, [case])
        middle = time.perf_counter()
        if scores(accuracy_reward, [case]) != [None]:
            times.append((middle - start, time.perf_counter() - middle))
    return fmean(ours for ours, _ in times), fmean(theirs for _, theirs in times)


def speed(folder: Path, repeats: int = 3) -> None:
    """Each repeat takes other problems of MATH, after one that warms both parsers up."""
    golds = load_problems(folder / "math_train_1500.jsonl")["solution"][:]
    responses = {
        "wrong": lambda _, other: boxed(other),
        "right, in another form": lambda gold, _: boxed(f"1 \\cdot ({gold})"),
        "right, as the gold is written": lambda gold, _: boxed(gold),
    }
    shares = (golds[start :: len(responses) * (repeats + 1)] for start in range(len(golds)))
    print()
    print_row("responses", "time of math_reward / TRL's", "TRL, ms an answer", header=True)
    for name, respond in responses.items():
        _, *times = (_seconds([(a, respond(a, b)) for a, b in pairwise(next(shares))]) for _ in range(repeats + 1))
        print_row(name, spread([ours / theirs for ours, theirs in times]), spread([1000 * t for _, t in times]))


def _tower(rng: random.Random) -> str:
    text = re.sub("[A-E]", lambda _: str(rng.randint(3, 9)), rng.choice(TOWERS))
    return text.replace("N", str(rng.randrange(10**6, 10**7)))


def tower_batches(golds: list[str], rng: random.Random, group: int = 8) -> tuple[list[Case], list[Case]]:
    """Groups of responses, of which about half are right, and the same with one in 20 replaced by a distinct tower."""
    clean = [
        (gold, boxed(rng.choice([gold, f"1 \\cdot ({gold})", rng.choice(golds), rng.choice(golds)])))
        for gold in golds
        for _ in range(group)
    ]
    mixed, seen = list(clean), set()
    for row in rng.sample(range(len(clean)), round(len(clean) / 20)):
        while (tower := _tower(rng)) in seen:
            pass
        seen.add(tower)
        mixed[row] = (clean[row][0], boxed(tower))
    return clean, mixed


def towers(folder: Path, repeats: int = 3) -> None:
    """Batches of 4,096 responses to MATH problems, in turns. Each gets a fresh worker, so nothing is cached there."""
    golds = load_problems(folder / "math_train_1500.jsonl")["solution"][:]
    rng = random.Random(0)
    pairs, gave_up = [], 0
    for _ in range(repeats):
        seconds = []
        for cases in tower_batches(rng.sample(golds, 512), rng):
            reward._client.close()
            scores(math_reward, [("0.5", boxed("1/2"))])
            start = time.perf_counter()
            grades = reward.grade_answers([response for _, response in cases], [gold for gold, _ in cases])
            seconds.append(time.perf_counter() - start)
            gave_up += sum(grade.gave_up for grade in grades)
        pairs.append(seconds)
    print()
    print_row("time with 5% towers / clean", "clean, seconds", "answers given up", header=True)
    print_row(spread([mixed / clean for clean, mixed in pairs]), spread([clean for clean, _ in pairs]), gave_up)


PARTS: dict[str, Callable[[Path], None]] = {"speed": speed, "accuracy": accuracy, "towers": towers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grading", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with these as .jsonl: {', '.join(FILES)}, math_train_1500")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for part in options.parts:
        PARTS[part](options.data)
