"""Is a method better than the baseline? Judged over paired seeds, the largest source of noise."""

import itertools
import math
from collections.abc import Mapping
from statistics import fmean, stdev
from typing import Any

from scipy.special import ndtri, stdtrit

UNDECIDED = "can't tell yet"
POINT = 0.01


def paired_difference(
    scores: Mapping[Any, float], baseline: Mapping[Any, float], comparisons: int = 1, resolution: float = 0.0
) -> dict[str, Any] | None:
    """The `mean` difference on the seeds that both have, with Student's interval and a `verdict`.

    Args:
        scores: By seed.
        baseline: By seed.
        comparisons: How many methods face the baseline. Their intervals hold together 95% of the time (Sidak).
        resolution: The least step of a score. Differences that agree more closely than that do so by chance.
    """
    differences = [scores[seed] - baseline[seed] for seed in scores if seed in baseline]
    if not differences:
        return None
    mean, count = fmean(differences), len(differences)
    result = {"mean": mean, "low": None, "high": None, "verdict": UNDECIDED, "seeds": count, "seeds_needed": None}
    if count == 1:
        return result
    deviation, level = max(stdev(differences), resolution), (1 + 0.95 ** (1 / comparisons)) / 2

    def half_width(seeds: int) -> float:
        return float(stdtrit(seeds - 1, level)) * deviation / math.sqrt(seeds)

    low, high = mean - half_width(count), mean + half_width(count)
    if low > 0 or high < 0:
        return result | {"low": low, "high": high, "verdict": "better" if low > 0 else "worse"}
    fewest = max(2, int((ndtri(level) * deviation / POINT) ** 2))
    needed = next(seeds for seeds in itertools.count(fewest) if half_width(seeds) <= POINT)
    return result | {"low": low, "high": high, "seeds_needed": needed}
