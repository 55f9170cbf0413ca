"""Acc@k, Pass@k and their intervals over problems."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, variance
from typing import NamedTuple

from scipy import stats

from trl_zvp.method.rollouts import Rollouts


class Estimate(NamedTuple):
    """A mean with its 95% interval."""

    mean: float
    low: float
    high: float


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of a problem's samples, drawn without replacement, hold a right one. It is unbiased."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def problem_scores(right: Sequence[int], samples: int, graded: Sequence[int] | None = None) -> dict[str, list[float]]:
    """Each problem's `acc@K` and `pass@K` for K = `samples`, and its `pass@k` for each smaller power of two.

    A grader's failure is no wrong answer, so a problem is scored on the `graded` responses that got a reward.
    """
    ks = [samples, *(2**power for power in range((samples - 1).bit_length()))]
    counts = list(zip(right, graded or [samples] * len(right), strict=True))
    scores = {f"acc@{samples}": [found / of for found, of in counts]}
    return scores | {f"pass@{k}": [pass_at_k(of, found, min(k, of)) for found, of in counts] for k in ks}


def mean_scores(rollouts: Rollouts, binary: bool) -> dict[str, float]:
    """Acc@K and each Pass@k over the problems, and the `mean_reward` where that isn't `binary`, right or wrong."""
    scored = rollouts.select(rollouts.graded.any(dim=1))
    scores = problem_scores(scored.right.sum(dim=1).tolist(), scored.right.size(1), scored.graded.sum(dim=1).tolist())
    if not binary:
        scores["mean_reward"] = scored.mean_rewards.tolist()
    return {name: fmean(values or [0.0]) for name, values in scores.items()}


def estimate_share(strata: Sequence[Sequence[float]]) -> Estimate:
    """The mean of the strata's mean scores in [0, 1], with Wilson's interval at the effective sample size.

    Unlike a normal interval, this one has width when a model solves nothing, as small models do on AIME.
    """
    mean, error = _mean_and_error(strata)
    size = mean * (1 - mean) / error**2 if 0 < error < math.inf else len(strata) ** 2 / sum(1 / len(s) for s in strata)
    z = stats.norm.ppf(0.975)
    centre = (size * mean + z**2 / 2) / (size + z**2)
    half = z * math.sqrt(size * mean * (1 - mean) + z**2 / 4) / (size + z**2)
    return Estimate(mean, min(max(float(centre - half), 0.0), mean), max(min(float(centre + half), 1.0), mean))


def estimate_difference(strata: Sequence[Sequence[float]]) -> Estimate:
    """The mean of the strata's mean paired differences in [-1, 1], with Student's interval."""
    mean, low, high = estimate_mean(strata)
    return Estimate(mean, max(low, -1.0), min(high, 1.0))


def estimate_mean(strata: Sequence[Sequence[float]]) -> Estimate:
    """The mean of the strata's means, with Student's interval. One problem gives an infinite one."""
    mean, error = _mean_and_error(strata)
    half = float(stats.t.ppf(0.975, max(sum(len(s) - 1 for s in strata), 1))) * error
    return Estimate(mean, mean - half, mean + half)


def counting_repeats_once(
    estimate: Callable[[Sequence[Sequence[float]]], Estimate],
    strata: Sequence[Sequence[float]],
    problems: Sequence[Sequence[int] | None],
) -> Estimate:
    """The mean of all scores, with the interval over distinct ids. `problems` has each stratum's ids, or `None`."""
    distinct = []
    for scores, ids in zip(strata, problems, strict=True):
        repeats = defaultdict(list)
        for problem, score in zip(ids or range(len(scores)), scores, strict=True):
            repeats[problem].append(score)
        distinct.append([fmean(values) for values in repeats.values()])
    mean, (_, low, high) = fmean(map(fmean, strata)), estimate(distinct)
    return Estimate(mean, min(low, mean), max(high, mean))


def _mean_and_error(strata: Sequence[Sequence[float]]) -> tuple[float, float]:
    variances = [variance(s) / len(s) if len(s) > 1 else math.inf for s in strata]
    return fmean(map(fmean, strata)), math.sqrt(sum(variances)) / len(strata)
