"""Notice that a model is getting worse."""

import math
from collections import deque
from statistics import fmean, pvariance

from trl_zvp.method.gains import ByProblem, Gain
from trl_zvp.method.rollouts import Rollouts

_WINDOWS = (32, 128)  # of groups
_STANDARD_ERRORS = 4.5  # a run is looked at after every batch


class RewardFall:
    """Compares the latest groups' rewards with those just before them, and with the first of the run."""

    def __init__(self) -> None:
        self._first: list[float] = []
        self._latest: deque[float] = deque(maxlen=5 * max(_WINDOWS))
        self._count, self._lowest = 0, math.inf

    def observe(self, rollouts: Rollouts) -> str | None:
        """A phrase on the fall, if the reward has lost half of its height above the lowest one seen."""
        means = [mean for mean in rollouts.mean_rewards.tolist() if not math.isnan(mean)]
        self._lowest = min([self._lowest, *rollouts.correctness[rollouts.graded].tolist()])
        self._first += means[: 4 * max(_WINDOWS) - len(self._first)]
        self._latest += means
        self._count += len(means)
        latest = list(self._latest)
        for size in _WINDOWS:
            now = latest[-size:]
            for before in (latest[-5 * size : -size], self._first[: max(min(self._count - size, 4 * size), 0)]):
                if len(before) < min(_WINDOWS) // 2:
                    continue
                drop, count = fmean(before) - fmean(now), len(before) + size
                if drop > (fmean(before) - self._lowest) / 2:
                    spread = (len(before) * pvariance(before) + size * pvariance(now)) / count
                    if drop > _STANDARD_ERRORS * math.sqrt(spread * count / len(before) / size) + 1e-6:
                        return f"The training reward has fallen from {fmean(before):.3g} to {fmean(now):.3g}"
        return None


class HeldOutScores:
    """For each held-out data set, by its digest: each problem's score at the `start`, at its `best` and `latest`."""

    def __init__(self) -> None:
        self.sets: dict[str, dict[str, ByProblem]] = {}

    def observe(self, digest: str, scores: ByProblem, is_start: bool) -> str | None:
        """A phrase on a clear fall from the start or from the best."""
        known = self.sets.setdefault(digest, {"best": scores})
        known["latest"] = scores
        if is_start:
            known["start"] = scores
        # A fall counts on problems that were trained on too.
        latest = scores.copy()
        latest["problems"] = [row if first is None else first for row, first in enumerate(scores.get("problems", ()))]
        gains = [Gain.of(known[name], latest) for name in ("best", "start") if name in known]
        if gains[0] and gains[0].after > gains[0].before:
            known["best"] = scores
        for gain in gains:
            if gain and gain.is_clear_fall:
                return f"Held-out {gain.metric} has fallen from {gain.shown(gain.before)} to {gain.shown(gain.after)}"
        return None
