"""Find each method's learning rate, and `zvp_alpha` where it applies, from a handful of short trials.

Values lie on a grid around the recipe's, half a power of ten apart, and index 0 is the recipe's own. So few trials fit
into a budget that the search goes by what each one says of the direction, which a general optimiser can't know.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from tqdm.auto import tqdm

from trl_zvp.commands.compare.experiment import Experiment
from trl_zvp.commands.compare.job import Baseline, RunSpec
from trl_zvp.commands.compare.length import RunLength
from trl_zvp.commands.compare.methods import folder_name
from trl_zvp.method.gains import Metric, show
from trl_zvp.report.rates import TrialRow
from trl_zvp.report.verdicts import RunScore, listed
from trl_zvp.store.files import SCORE, Record

SEED = 1_000_003  # of the trials, and so of no run that is reported
_REACH = 6  # indices to each side, so a factor of 1,000
_ALPHA_REACH = 2
# What torch says on a CPU and on a GPU when it samples from weights that have overflowed.
_DIVERGED = re.compile("probability tensor contains|device-side assert")

GridPoint = tuple[int, int]  # the indices of the rate and of alpha


def next_index(scores: Mapping[int, float], start: float, noise: float) -> int | None:
    """The rate to try next, or `None` once the best has a neighbour on each side."""
    if not scores:
        return 0
    best, ruined = _best_index(scores), [index for index, score in scores.items() if score < start - noise]
    if scores[best] > start + noise:
        wanted = [best + 1, best - 1]
    elif not ruined:  # nothing has moved, which mostly means too low a rate
        wanted = [max(scores) + 2, min(scores) - 2]
    elif min(scores) < min(ruined):  # the best rate is seldom far below one that ruins
        wanted = [min(ruined) - 1, min(ruined) - 2]
    else:
        wanted = [min(ruined) - 2]
    return next((index for index in wanted if index not in scores and abs(index) <= _REACH), None)


def _best_index(scores: Mapping[int, float]) -> int:
    """Of equal scores, the lowest rate."""
    return max(sorted(scores), key=scores.__getitem__)


def _is_fault(trial: RunScore) -> bool:
    """Whether it failed for a reason that says nothing of its rate."""
    return "failed" in trial and not _DIVERGED.search(trial["failed"])


@dataclass
class Search:
    """The trials of one method. `origin` has its settings at index 0, with `zvp_alpha` only if that is searched."""

    label: str
    origin: dict[str, float]
    start: RunScore
    trials: dict[GridPoint, RunScore] = field(default_factory=dict)

    @property
    def finished(self) -> dict[GridPoint, RunScore]:
        return {point: trial for point, trial in self.trials.items() if "failed" not in trial}

    @property
    def failure(self) -> str | None:
        """Why the search ended early, or has no rate to give."""
        faults = [trial for trial in self.trials.values() if _is_fault(trial) or not self.finished]
        return faults[0]["failed"] if faults else None

    @property
    def metric(self) -> Metric:
        is_graded = any(score["accuracy"] is None for score in (self.start, *self.finished.values()))
        return "reward" if is_graded else "accuracy"

    @property
    def noise(self) -> float:
        """Two standard errors of the difference between two scores."""
        return 2 * math.sqrt(2) * fmean(score["errors"][self.metric] for score in (self.start, *self.finished.values()))

    @property
    def best(self) -> GridPoint:
        """Among the finished trials. Alpha leaves the recipe's only for a clear gain."""
        values = {point: self.value(trial) for point, trial in self.finished.items()}
        rate = _best_index({rate: value for (rate, alpha), value in values.items() if alpha == 0})
        alphas = {alpha: value for (own, alpha), value in values.items() if own == rate}
        return rate, _best_index(alphas) if max(alphas.values()) > alphas[0] + self.noise else 0

    def value(self, trial: RunScore) -> float:
        if "failed" in trial or "fell" in trial["alarms"]:
            return -math.inf
        return trial[self.metric] or 0.0

    def next_point(self) -> GridPoint | None:
        if any(map(_is_fault, self.trials.values())):
            return None
        rates = {rate: self.value(trial) for (rate, alpha), trial in self.trials.items() if alpha == 0}
        if (rate := next_index(rates, self.start[self.metric] or 0.0, self.noise)) is not None:
            return rate, 0
        if "zvp_alpha" not in self.origin or not self.finished:
            return None
        rate, alpha = self.best
        wanted = [(rate, index) for index in (alpha + 1, alpha - 1) if abs(index) <= _ALPHA_REACH]
        return next((point for point in wanted if point not in self.trials), None)

    def settings(self, point: GridPoint) -> dict[str, float]:
        settings = dict(self.origin)
        for name, index in zip(("learning_rate", "zvp_alpha"), point, strict=True):
            if name in settings:
                settings[name] = float(f"{settings[name] * 10 ** (index / 2):.2g}")
        return settings

    def rows(self, metric: Metric) -> list[TrialRow]:
        rows = []
        for point, trial in self.trials.items():
            settings = self.settings(point)
            row = TrialRow(method=self.label, learning_rate=settings["learning_rate"], score=trial.get(metric))
            row["updates"], row["stopped"] = trial.get("updates"), trial.get("failed")
            if "fell" in trial.get("alarms", ()):
                row["stopped"] = "its reward fell"
            if "zvp_alpha" in settings:
                row["zvp_alpha"] = settings["zvp_alpha"]
            rows.append(row)
        return rows


def new_searches(experiment: Experiment, baseline: Baseline, start: RunScore) -> list[Search]:
    searches = []
    for label, own in experiment.methods.items():
        settings: Record = baseline.record.settings | own
        origin = {"learning_rate": float(settings["learning_rate"])}
        if own["advantage_rule"] == "zvp" and "zvp_alpha" not in own and settings["zvp_alpha"] > 0:
            origin["zvp_alpha"] = settings["zvp_alpha"]
        searches.append(Search(label, origin, start))
    return searches


def run_searches(
    experiment: Experiment,
    searches: list[Search],
    length: RunLength,
    folder: Path,
    may_go_on: Callable[[], bool] = lambda: True,
) -> None:
    """Add a trial to each search, round after round. Those that `folder` holds are read, and not run again."""
    while due := [(search, point) for search in searches if (point := search.next_point()) is not None]:
        runs = {}
        for search, point in due:
            tried = search.settings(point)
            name = folder_name(f"{search.label} {' '.join(map(str, tried.values()))}", SEED)
            runs[folder / name] = RunSpec(search.label, experiment.methods[search.label] | tried, SEED, length, True)
        is_new = not all(place.exists() for place in runs)
        if is_new and all(search.trials for search in searches) and not may_go_on():
            return
        list(experiment.train(runs))
        list(experiment.train({place: spec for place, spec in runs.items() if _is_fault(SCORE.read(place))}))
        for (search, point), place in zip(due, runs, strict=True):
            search.trials[point] = SCORE.read(place)
            row = search.rows(search.metric)[-1]
            results = [] if row["score"] is None else [f"{search.metric} {show(row['score'], search.metric)}"]
            results.append("failed" if row["updates"] is None else f"{row['updates']} updates")
            stopped = f"; {row['stopped']}" if row["stopped"] else ""
            tqdm.write(f"{search.label} with {listed(search.settings(point))}: {' after '.join(results)}{stopped}")
