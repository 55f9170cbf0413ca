"""How a model's held-out score has moved, problem by problem."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Literal, NamedTuple, NotRequired, TypedDict

from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import estimate_mean


class ByProblem(TypedDict):
    """For each row of a data set its mean, or `None` where it got no reward."""

    accuracy: list[float | None] | None  # only for a reward that says right or wrong
    reward: list[float | None]
    problems: NotRequired[list[int | None]]  # the first row that is the same problem, or `None` if it was trained on


def by_problem(rollouts: Rollouts, binary: bool) -> ByProblem:
    """There is no `accuracy` unless the reward is `binary`, right or wrong."""
    graded = rollouts.correctness.isfinite()
    right, rewards = (
        [None if math.isnan(mean) else mean for mean in (values.sum(dim=1).double() / graded.sum(dim=1)).tolist()]
        for values in (rollouts.right, rollouts.correctness.where(graded, 0))
    )
    return {"accuracy": right if binary else None, "reward": rewards}


def show(value: float | None, metric: str, sign: str = "") -> str:
    """Accuracy in points, and a reward as it is."""
    if value is None:
        return "-"
    return f"{100 * value:{sign}.1f}" if metric == "accuracy" else f"{value:{sign}.3f}"


class Gain(NamedTuple):
    """Two scores on the same problems, and the 95% interval of their difference over those problems."""

    metric: str
    before: float
    after: float
    low: float
    high: float
    problems: int
    trained_on: int = 0  # the rows that were left out for that reason

    @classmethod
    def of(cls, before: ByProblem, after: ByProblem) -> "Gain | None":
        """A repeated problem counts once, and one that was trained on not at all."""
        metric: Literal["accuracy", "reward"] = "accuracy" if before["accuracy"] and after["accuracy"] else "reward"
        problems = after.get("problems") or list(range(len(after["reward"])))
        pairs = defaultdict(list)
        for problem, old, new in zip(problems, before[metric] or (), after[metric] or (), strict=True):
            if problem is not None and old is not None and new is not None:
                pairs[problem].append((old, new))
        if not pairs:
            return None
        olds = [fmean(old for old, _ in repeats) for repeats in pairs.values()]
        news = [fmean(new for _, new in repeats) for repeats in pairs.values()]
        differences = [new - old for old, new in zip(olds, news, strict=True)]
        mean, low, high = estimate_mean([differences])
        if len(set(differences)) == 1:  # a few problems may agree by chance, and Student's interval then has no width
            size = abs(mean) or float(metric == "accuracy")
            low, high = min(low, mean - 3 * size / len(pairs)), max(high, mean + 3 * size / len(pairs))
        if metric == "accuracy":
            low, high = max(low, -1), min(high, 1)
        return cls(metric, fmean(olds), fmean(news), low, high, len(pairs), problems.count(None))

    @property
    def is_clear_fall(self) -> bool:
        """By a quarter of the score, and by three standard errors, since a run is looked at many times."""
        drop = self.before - self.after
        return drop > 0.25 * abs(self.before) and drop > 1.5 * (self.high + drop)

    def shown(self, score: float) -> str:
        return f"{score:.1%}" if self.metric == "accuracy" else f"{score:.3f}"

    def __str__(self) -> str:
        name, points = ("accuracy", " points") if self.metric == "accuracy" else ("mean reward", "")
        mean, low, high = (show(x, self.metric, "+") for x in (self.after - self.before, self.low, self.high))
        if self.low > 0:
            verdict = "It beats"
        elif self.high < 0:
            verdict = "It is WORSE than"
        else:
            verdict = "It has not been shown to beat"
        left_out = f", without {self.trained_on} that are in the training data too" if self.trained_on else ""
        interval = f"95% interval {low} to {high}, {self.problems} problems{left_out}"
        return (
            f"Held-out {name} went from {self.shown(self.before)} at the start to {self.shown(self.after)}: {mean}"
            f"{points} ({interval}). {verdict} the starting model."
        )
