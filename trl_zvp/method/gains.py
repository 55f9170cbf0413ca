"""How a model's held-out score has moved, problem by problem."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple, NotRequired, TypedDict

from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import Estimate, estimate_mean

Metric = Literal["accuracy", "reward"]


class ByProblem(TypedDict):
    """For each row of a data set its mean, or `None` where it got no reward."""

    accuracy: list[float | None] | None  # only for a reward that says right or wrong
    reward: list[float | None]
    problems: NotRequired[list[int | None]]  # the first row that is the same problem, or `None` if it was trained on


def by_problem(rollouts: Rollouts, binary: bool) -> ByProblem:
    """There is no `accuracy` unless the reward is `binary`, right or wrong."""
    right, rewards = (
        [None if math.isnan(mean) else mean for mean in means.tolist()]
        for means in (rollouts.pass_rates, rollouts.mean_rewards)
    )
    return {"accuracy": right if binary else None, "reward": rewards}


def show(value: float | None, metric: str, sign: str = "", unit: str = "") -> str:
    """A reward as it is. Any other metric is a share, which is shown in points and followed by the `unit`."""
    if value is None:
        return "-"
    return f"{value:{sign}.3f}" if metric.lower() == "reward" else f"{100 * value:{sign}.1f}{unit}"


def show_interval(estimate: Sequence[float | None], metric: str, sign: str = "", unit: str = "") -> str:
    """A mean, and the low and high ends of its interval if it has one."""
    mean, low, high = estimate
    interval = "" if low is None else f" ({show(low, metric, sign)} to {show(high, metric, sign)})"
    return show(mean, metric, sign, unit) + interval


def show_gain(estimate: Sequence[float], metric: str, note: str = "") -> str:
    mean, low, high = estimate
    ends = f"{show(low, metric, '+')} to {show(high, metric, '+')}"
    return f"{show(mean, metric, '+', ' points')} (95% interval {ends}{note})"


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
        metric: Metric = "accuracy" if before["accuracy"] and after["accuracy"] else "reward"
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
    def estimate(self) -> Estimate:
        return Estimate(self.after - self.before, self.low, self.high)

    @property
    def is_clear_fall(self) -> bool:
        """By a quarter of the score, and by three standard errors, since a run is looked at many times."""
        drop = self.before - self.after
        return drop > 0.25 * abs(self.before) and drop > 1.5 * (self.high + drop)

    def shown(self, score: float) -> str:
        return show(score, self.metric, unit="%")

    def __str__(self) -> str:
        if self.low > 0:
            verdict = "It beats"
        elif self.high < 0:
            verdict = "It is WORSE than"
        else:
            verdict = "It has not been shown to beat"
        name = "accuracy" if self.metric == "accuracy" else "mean reward"
        left_out = f", without {self.trained_on} that are in the training data too" if self.trained_on else ""
        gain = show_gain(self.estimate, self.metric, f", {self.problems} problems{left_out}")
        return (
            f"Held-out {name} went from {self.shown(self.before)} at the start to {self.shown(self.after)}: {gain}. "
            f"{verdict} the starting model."
        )
