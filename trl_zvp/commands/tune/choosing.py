"""Spend part of a tuning's time on trials, and choose the method and the settings of its long run."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tqdm.auto import tqdm

from trl_zvp.commands.compare.experiment import Experiment
from trl_zvp.commands.compare.job import GRPO, Baseline, RunSpec
from trl_zvp.commands.compare.length import RunLength
from trl_zvp.commands.compare.search import SEED, Search, new_searches, run_searches
from trl_zvp.errors import NoVerdictError
from trl_zvp.method.gains import Metric, show
from trl_zvp.recipe import as_settings
from trl_zvp.report.rates import Tuning
from trl_zvp.report.verdicts import RunScore
from trl_zvp.store.files import SCORE

_SEARCH_SHARE = 0.5  # of the hours, at most
_ROUNDS, _FEWEST_ROUNDS = 6, 3  # of one trial for each method. Three can show a peak
_FEWEST_UPDATES = 10  # in a trial that says something of its rate


def choose(
    experiment: Experiment, baseline: Baseline, state: Tuning, folder: Path, left: Callable[[], float]
) -> Tuning:
    """The keys that the choice adds to `state`. `left` gives the seconds that the tuning still has."""
    hours, overhead, start = state["asked"][0], state["overhead"], SCORE.read(folder / "start")
    in_turn = math.ceil(len(experiment.methods) / len(experiment.pool.workers))
    searches = new_searches(experiment, baseline, start)
    staged = [search for search in searches if baseline.has_supervised_stage and _leaves_stage_open(experiment, search)]

    def hours_needed(trial_seconds: float) -> float:
        return _FEWEST_ROUNDS * in_turn * (trial_seconds + overhead) / _SEARCH_SHARE / 3600

    # If sampling alone takes too long, no time is lost on a pilot. An update takes about as long again.
    shortest = _FEWEST_UPDATES * state.get("sampling_seconds", 0.0)
    if hours_needed(shortest) > hours:
        notes = ["The supervised stage was kept without a test."] if staged else []
        return _without_search(experiment, searches, start, notes, hours_needed(2 * shortest))
    pilot = _run_pilot(experiment, folder / "pilot")
    pace = (pilot["seconds"] - pilot["sft_seconds"]) / pilot["updates"]
    shortest = pilot["sft_seconds"] + (_FEWEST_UPDATES + 1) * pace  # a timed run keeps one update's time in reserve
    if hours_needed(shortest) > hours:
        notes = [_keep_stage_if_better(staged, pilot, start, pilot)] if staged else []
        return _without_search(experiment, searches, start, notes, hours_needed(shortest))

    planned = max(_SEARCH_SHARE * 3600 * hours / (_ROUNDS * in_turn) - overhead, shortest)
    trial_seconds, notes = state.setdefault("trial_seconds", planned), []
    length = baseline.length._replace(size=trial_seconds / 3600)
    if staged:
        pair = [replace(staged[0], origin=staged[0].origin | change, trials={}) for change in ({}, {"sft_steps": 0})]
        run_searches(experiment, pair, length, folder, lambda: False)
        notes.append(_keep_stage_if_better(staged, pair[0].trials[0, 0], pair[1].trials[0, 0], pilot))

    def has_time() -> bool:
        return left() - in_turn * (trial_seconds + overhead) / 2 > (1 - _SEARCH_SHARE) * 3600 * hours

    run_searches(experiment, searches, length, folder, has_time)
    chosen = winner_of(searches)
    chosen["start"] = start[chosen["metric"]] or 0.0
    chosen["notes"] += notes
    return chosen


def _run_pilot(experiment: Experiment, folder: Path) -> RunScore:
    """One rollout batch at a rate of 0. It times the updates, and its score is that of any supervised stage alone."""
    spec = RunSpec("pilot", GRPO | {"learning_rate": 0.0}, SEED, RunLength("rollouts", 1, 1), is_trial=True)
    if "failed" in (score := experiment.train_one(folder, spec)):
        raise NoVerdictError(f"Training failed in {folder.parent}: {score['failed']}. The same command tries again.")
    return score


def _without_search(
    experiment: Experiment, searches: list[Search], start: RunScore, notes: list[str], hours: float
) -> Tuning:
    """The recipe's own method if that is among the methods, at its own rate."""
    flags = experiment.factory.flags
    own = as_settings(flags).get("method", "zvp") if flags else "zvp"
    search = next((search for search in searches if search.label == own), searches[0])
    note = (
        f"The time can't pay for trials of {_FEWEST_UPDATES} updates, so the rate is the recipe's. A search would "
        f"need about --hours {1.2 * hours:.2g}, in another output_dir."
    )
    tqdm.write(note)
    chosen = Tuning(winner=search.label, settings=search.origin, rivals=[], trials=[], notes=[*notes, note])
    return chosen | Tuning(metric=search.metric, start=start[search.metric] or 0.0)


def _leaves_stage_open(experiment: Experiment, search: Search) -> bool:
    return not {"sft_steps", "sft_column"} & experiment.methods[search.label].keys()


def _keep_stage_if_better(searches: list[Search], with_stage: RunScore, without: RunScore, alone: RunScore) -> str:
    """Change the searches to match, and say what was found. With the stage, a rate has to beat the stage `alone`."""
    if failure := with_stage.get("failed") or without.get("failed"):
        return f"The supervised stage stays untested, since a trial failed: {failure}."
    is_graded = None in (with_stage["accuracy"], without["accuracy"])
    metric: Metric = "reward" if is_graded else "accuracy"
    helps = (with_stage[metric] or 0.0) > (without[metric] or 0.0)
    for search in searches:
        if helps:
            search.start = alone
        else:
            search.origin["sft_steps"] = 0
    scores = f"{metric} {show(with_stage[metric], metric)} with it, and {show(without[metric], metric)} without"
    return f"The supervised stage was {'kept' if helps else 'left out'}: {scores}."


def winner_of(searches: list[Search]) -> Tuning:
    finished = [search for search in searches if search.finished]
    if not finished:
        raise NoVerdictError(
            f"Every trial failed. The first: {searches[0].failure}. The same command tries them again."
        )
    metric: Metric = "reward" if any(search.metric == "reward" for search in finished) else "accuracy"
    scores = {search.label: search.trials[search.best][metric] or 0.0 for search in finished}
    # A trial whose reward fell was stopped early, perhaps before its score showed the harm.
    candidates = [search for search in finished if search.value(search.trials[search.best]) > -math.inf] or finished
    winner = max(candidates, key=lambda search: scores[search.label])

    notes = [f"A failed trial ended the search of {s.label}: {s.failure}." for s in searches if s.failure]
    most = max(trial["updates"] for search in finished for trial in search.finished.values())
    if most < _FEWEST_UPDATES / 2:
        notes.append(f"No trial made more than {most} updates, so the rate is little more than a guess.")
    elif winner.next_point() is not None:
        notes.append("The time for the search ran out before it had tried both sides of the best setting.")
    return Tuning(
        winner=winner.label,
        settings=winner.settings(winner.best),
        metric=metric,
        trials=[row for search in searches for row in search.rows(metric)],
        rivals=[search.label for search in candidates if scores[winner.label] - scores[search.label] <= winner.noise],
        notes=notes,
    )
