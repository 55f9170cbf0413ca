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
    scores: Mapping[Any, float],
    baseline: Mapping[Any, float],
    comparisons: int = 1,
    resolution: float = 0.0,
    look: int | None = None,
) -> dict[str, Any] | None:
    """The `mean` difference on the seeds that both have, with Student's interval and a `verdict`.

    Args:
        scores: By seed.
        baseline: By seed.
        comparisons: How many methods face the baseline. Their intervals hold together 95% of the time (Sidak).
        resolution: The least step of a score. Differences that agree more closely than that do so by chance.
        look: How often a verdict has been asked for, this time included. Unset: there will be no other time.
    """
    differences = [scores[seed] - baseline[seed] for seed in scores if seed in baseline]
    if not differences:
        return None
    mean, count = fmean(differences), len(differences)
    result: dict[str, Any] = {"mean": mean, "seeds": count, "seeds_needed": None}
    if count == 1:
        return result | {"low": None, "high": None, "verdict": UNDECIDED}
    deviation = max(stdev(differences), resolution)

    def half_width(seeds: int, look: int | None) -> float:
        return float(stdtrit(seeds - 1, _level(comparisons, look))) * deviation / math.sqrt(seeds)

    result |= _interval(mean, half_width(count, look))
    if result["verdict"] == UNDECIDED:
        later = look and look + 1
        fewest = max(2, int((ndtri(_level(comparisons, later)) * deviation / POINT) ** 2))
        needed = next(seeds for seeds in itertools.count(fewest) if half_width(seeds, later) <= POINT)
        result["seeds_needed"] = min(needed, count) if half_width(count, look) <= POINT else needed
    return result


def gain_over_start(
    scores: list[float], error: float, start: float, start_error: float, comparisons: int, look: int
) -> dict[str, Any]:
    """The same for a method's runs against the starting model, whose one score has the noise of its sampling.

    `error` is that of a run's own score. One run is judged by it alone, so the verdict is then about that run.
    """
    level, count = _level(comparisons, look), len(scores)
    own = float(ndtri(level)) * error / math.sqrt(count)
    if count > 1:
        own = max(own, float(stdtrit(count - 1, level)) * stdev(scores) / math.sqrt(count))
    mean = fmean(scores) - start
    return {"mean": mean, "seeds": count} | _interval(mean, math.hypot(own, float(ndtri(level)) * start_error))


def _level(comparisons: int, look: int | None) -> float:
    """Look k may be wrong 5% / (k (k + 1)) of the time, and these add up to 5% however many looks follow."""
    risk = 0.05 / (look * (look + 1)) if look else 0.05
    return (1 + (1 - risk) ** (1 / comparisons)) / 2


def _interval(mean: float, half: float) -> dict[str, Any]:
    verdict = "better" if mean > half else "worse" if mean < -half else UNDECIDED
    return {"low": mean - half, "high": mean + half, "verdict": verdict}
