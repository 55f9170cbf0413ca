"""How a model's held-out score has moved, problem by problem."""

import math
from statistics import fmean
from typing import Any, NamedTuple

from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import estimate_mean

# For `accuracy` and for `reward`, each problem's mean, or `None` where it got no reward.
ByProblem = dict[str, Any]


def by_problem(rollouts: Rollouts, binary: bool) -> ByProblem:
    """There is no `accuracy` unless the reward is `binary`, right or wrong."""
    graded = rollouts.correctness.isfinite()
    sums = {"accuracy": rollouts.right.sum(dim=1), "reward": rollouts.correctness.where(graded, 0).sum(dim=1)}
    means = {name: (total.double() / graded.sum(dim=1)).tolist() for name, total in sums.items()}
    scores = {name: [None if math.isnan(mean) else mean for mean in values] for name, values in means.items()}
    return scores if binary else scores | {"accuracy": None}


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

    @classmethod
    def of(cls, before: ByProblem, after: ByProblem) -> "Gain | None":
        metric = "accuracy" if before["accuracy"] and after["accuracy"] else "reward"
        pairs = [pair for pair in zip(before[metric], after[metric], strict=True) if None not in pair]
        if not pairs:
            return None
        differences = [new - old for old, new in pairs]
        mean, low, high = estimate_mean([differences])
        # A few problems may agree by chance, and Student's interval would then have no width.
        least = 3 / len(pairs) * (max(map(abs, differences)) or (metric == "accuracy")) * (len(set(differences)) == 1)
        low, high = min(low, mean - least), max(high, mean + least)
        old, new = map(fmean, zip(*pairs, strict=True))
        return cls(
            metric, old, new, *((max(low, -1), min(high, 1)) if metric == "accuracy" else (low, high)), len(pairs)
        )

    @property
    def is_clear_fall(self) -> bool:
        """By a quarter of the score, and by three standard errors, since a run is looked at many times."""
        drop = self.before - self.after
        return drop > 0.25 * abs(self.before) and drop > 1.5 * (self.high + drop)

    def __str__(self) -> str:
        name, unit, points = ("accuracy", "%", " points") if self.metric == "accuracy" else ("mean reward", "", "")
        before, after = (show(value, self.metric) + unit for value in (self.before, self.after))
        mean, low, high = (show(x, self.metric, "+") for x in (self.after - self.before, self.low, self.high))
        verdict = (
            "It beats" if self.low > 0 else "It is WORSE than" if self.high < 0 else "It has not been shown to beat"
        )
        return (
            f"Held-out {name} went from {before} at the start to {after}: {mean}{points} (95% interval {low} to "
            f"{high}, {self.problems} problems). {verdict} the starting model."
        )
