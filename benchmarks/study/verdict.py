"""What PROTOCOL.md makes of the results: the candidate to freeze, each method's time, and whether it ships."""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, variance
from typing import Any

import numpy as np
from scipy.special import stdtrit

from benchmarks.study.comparisons import best_rate
from benchmarks.study.plan import CANDIDATES, LONG, SMALL_TASKS, TASKS
from trl_zvp.store.files import read_json

Test = dict[str, Any]  # one task's file in results/test
LEAST_GAIN, MOST_LOSS = 0.02, {"acc@8": 0.01, "pass@8": 0.02}


def read_tests(results: Path) -> dict[str, Test]:
    return {task: read_json(results / "test" / f"{task}.json") for task in (*TASKS, LONG)}


def search_gains(results: Path, score: str) -> dict[str, list[float]]:
    """Each candidate's gain over GRPO on each small task, both at their best rates."""
    searches = [read_json(results / "search" / f"{task}.json") for task in SMALL_TASKS]
    best = [{name: tried[best_rate(tried)][score] for name, tried in search.items()} for search in searches]
    return {name: [scores[name] - scores["grpo"] for scores in best] for name in CANDIDATES}


def frozen(results: Path) -> str:
    accuracy, passes = search_gains(results, "acc@8"), search_gains(results, "pass@8")
    eligible = [name for name in CANDIDATES if min(passes[name]) >= -MOST_LOSS["pass@8"]] or list(CANDIDATES)
    gains = {name: fmean(accuracy[name]) for name in eligible}
    near = [name for name in eligible if gains[name] >= max(gains.values()) - 0.005]
    return min(near, key=lambda name: (name.count("+"), -gains[name]))


def by_seed(test: Test, method: str, score: str) -> dict[str, float]:
    return {seed: run[score] for seed, run in test["methods"][method]["runs"].items()}


def _gains(test: Test, method: str, score: str) -> list[float]:
    baseline = by_seed(test, "grpo", score)
    return [value - baseline[seed] for seed, value in by_seed(test, method, score).items()]


def mean_gain(tests: Iterable[Test], method: str, score: str = "acc@8") -> tuple[float, float, float]:
    """Over these tasks, with Welch's 95% interval. For one task that is Student's, on its paired seeds."""
    gains = [_gains(test, method, score) for test in tests]
    mean, errors = fmean(map(fmean, gains)), [variance(each) / len(each) for each in gains]
    if not any(errors):
        return mean, mean, mean
    freedom = sum(errors) ** 2 / sum(error**2 / (len(each) - 1) for error, each in zip(errors, gains, strict=True))
    half = float(stdtrit(freedom, 0.975)) * math.sqrt(sum(errors)) / len(gains)
    return mean, mean - half, mean + half


def ships(tests: dict[str, Test], method: str) -> bool:
    mean, low, _ = mean_gain([tests[task] for task in TASKS], method)
    holds = (
        fmean(_gains(test, method, score)) >= -most for test in tests.values() for score, most in MOST_LOSS.items()
    )
    return mean >= LEAST_GAIN and low > 0 and all(holds)


def curve(test: Test, method: str, name: str) -> list[float]:
    """The mean over seeds."""
    runs = test["methods"][method]["runs"].values()
    return np.mean([[point[name] for point in run["curve"]] for run in runs], axis=0).tolist()


def seconds_to_reach(test: Test, method: str) -> float | None:
    """GRPO's last accuracy. `None` if the method's curve never does."""
    goal, scores, seconds = (
        curve(test, "grpo", "acc@8")[-1],
        curve(test, method, "acc@8"),
        curve(test, method, "seconds"),
    )
    first = next((index for index, score in enumerate(scores) if score >= goal), None)
    if not first:
        return None if first is None else seconds[0]
    return float(np.interp(goal, scores[first - 1 : first + 1], seconds[first - 1 : first + 1]))
