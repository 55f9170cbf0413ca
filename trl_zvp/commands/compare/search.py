"""Find each method's learning rate, and `zvp_alpha` where it applies, from a handful of short trials.

Rates lie on a ladder around the recipe's, half a power of ten apart. So few trials fit into a budget that the search
goes by what each one says of the direction, which a general optimiser can't know.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from trl_zvp.commands.compare import job
from trl_zvp.commands.compare.methods import folder_name
from trl_zvp.commands.compare.pool import Pool
from trl_zvp.commands.compare.source import Source
from trl_zvp.method.gains import show
from trl_zvp.store.files import SCORE, Record

SEED = 1_000_003  # of the trials, and so of no run that is reported
_REACH = 6  # rungs to each side, so a factor of 1,000
_ALPHA_REACH = 2


def next_rung(trials: dict[int, float], start: float, noise: float) -> int | None:
    """The rung to try next, or `None` once the best has a neighbour on each side. Rung 0 is the recipe's rate."""
    if not trials:
        return 0
    best, ruined = best_rung(trials), [rung for rung, score in trials.items() if score < start - noise]
    if trials[best] > start + noise:
        wanted = [best + 1, best - 1]
    elif not ruined:  # nothing has moved, which mostly means too low a rate
        wanted = [max(trials) + 2, min(trials) - 2]
    elif min(trials) < min(ruined):  # the best rate is seldom far below one that ruins
        wanted = [min(ruined) - 1, min(ruined) - 2]
    else:
        wanted = [min(ruined) - 2]
    return next((rung for rung in wanted if rung not in trials and abs(rung) <= _REACH), None)


def best_rung(trials: dict[int, float]) -> int:
    """Of equal scores, the lowest rate."""
    return max(sorted(trials), key=trials.__getitem__)


@dataclass
class Search:
    """The trials of one method, by the rungs of its rate and of its alpha."""

    label: str
    settings: Record  # with the `learning_rate` and, if that is searched, the `zvp_alpha` to start from
    searches_alpha: bool
    start: Record
    trials: dict[tuple[int, int], Record] = field(default_factory=dict)

    @property
    def metric(self) -> str:
        scores = [self.start, *(trial for trial in self.trials.values() if "failed" not in trial)]
        return "reward" if any(score["accuracy"] is None for score in scores) else "accuracy"

    def value(self, trial: Record) -> float:
        return -math.inf if "failed" in trial or "fell" in trial["alarms"] else trial[self.metric]

    @property
    def noise(self) -> float:
        """Two standard errors of the difference between two scores."""
        errors = [score["errors"][self.metric] for score in (self.start, *self.trials.values()) if "errors" in score]
        return 2 * math.sqrt(2) * sum(errors) / len(errors)

    @property
    def best(self) -> tuple[int, int]:
        """Alpha leaves the recipe's only for a clear gain."""
        rate = best_rung(self._rates())
        alphas = self._alphas(rate)
        return rate, best_rung(alphas) if max(alphas.values()) > alphas[0] + self.noise else 0

    def _rates(self) -> dict[int, float]:
        return {rate: self.value(trial) for (rate, alpha), trial in self.trials.items() if alpha == 0}

    def _alphas(self, rate: int) -> dict[int, float]:
        return {alpha: self.value(trial) for (own, alpha), trial in self.trials.items() if own == rate}

    def next_trial(self) -> tuple[int, int] | None:
        if (rate := next_rung(self._rates(), self.start[self.metric], self.noise)) is not None:
            return rate, 0
        rate, alpha = self.best
        wanted = [(rate, each) for each in (alpha + 1, alpha - 1) if abs(each) <= _ALPHA_REACH and self.searches_alpha]
        return next((rungs for rungs in wanted if rungs not in self.trials), None)

    def choice(self, rungs: tuple[int, int]) -> Record:
        names = ("learning_rate", "zvp_alpha")[: 1 + self.searches_alpha]
        return {
            name: float(f"{self.settings[name] * 10 ** (rung / 2):.2g}")
            for name, rung in zip(names, rungs, strict=False)
        }

    def for_a_run(self, times_as_long: float) -> Record:
        """The best settings, at a lower rate: a trial has to hurry, and ends before a high rate does its harm.

        If no higher rate was tried, the best one is likely still too low, and stays as it is.
        """
        choice, has_peaked = self.choice(self.best), self.best[0] < max(self._rates())
        rate = choice["learning_rate"] * max(times_as_long * has_peaked, 1) ** (-1 / 3)
        return choice | {"learning_rate": float(f"{rate:.2g}")}

    def record(self, metric: str) -> list[Record]:
        """What `tuning.json` and the report say of each trial."""
        return [
            {"method": self.label, **self.choice(rungs), "score": trial.get(metric), "updates": trial.get("updates")}
            | {"stopped": trial.get("failed") or ("its reward fell" if "fell" in trial["alarms"] else None)}
            for rungs, trial in self.trials.items()
        ]


def search(
    source: Source,
    methods: dict[str, Record],
    own: Record,
    budget: job.Budget,
    folder: Path,
    pool: Pool,
    may_go_on: Callable[[], bool] = lambda: True,
) -> dict[str, Search]:
    """`folder` holds the score of the `start`, and gets the trials. `own` has the recipe's rate and alpha."""
    searches = {}
    for label, settings in methods.items():
        shapes = settings["advantage_rule"] == "zvp" and "zvp_alpha" not in settings and own["zvp_alpha"] > 0
        first = {name: own[name] for name in ("learning_rate", "zvp_alpha")[: 1 + shapes]}
        searches[label] = Search(label, first | settings, shapes, SCORE.read(folder / "start"))
    while due := {label: rungs for label, each in searches.items() if (rungs := each.next_trial()) is not None}:
        places, runs = {}, dict[Path, Any]()
        for label, rungs in due.items():
            choice = searches[label].choice(rungs)
            places[label] = place = folder / folder_name(f"{label} {' '.join(map(str, choice.values()))}", SEED)
            call = functools.partial(job.run, source, label, methods[label] | choice, SEED, budget, place, True)
            runs |= {} if SCORE.exists(place) else {place: (label, SEED, call)}
        if runs and all(each.trials for each in searches.values()) and not may_go_on():
            break
        list(pool.run(runs))
        for label, rungs in due.items():
            searches[label].trials[rungs] = SCORE.read(places[label])
            metric = searches[label].metric
            tqdm.write(_line(searches[label].record(metric)[-1], metric))
    return searches


def _line(trial: Record, metric: str) -> str:
    tried = ", ".join(f"{name} {trial[name]:g}" for name in ("learning_rate", "zvp_alpha") if name in trial)
    result = (
        f"{metric} {show(trial['score'], metric)} after {trial['updates']} updates"
        if trial["updates"] is not None
        else "failed"
    )
    return f"{trial['method']} with {tried}: {result}" + (f"; {trial['stopped']}" if trial["stopped"] else "")
