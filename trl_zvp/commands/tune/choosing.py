"""Spend part of a tuning's time on trials, and choose the method and the settings of its long run."""

import math
from collections.abc import Callable
from pathlib import Path

from trl_zvp.commands.compare.experiment import Experiment, read_score
from trl_zvp.commands.compare.job import Baseline
from trl_zvp.commands.compare.search import Search, new_searches, run_searches
from trl_zvp.errors import NoVerdictError
from trl_zvp.report.rates import Tuning
from trl_zvp.report.verdicts import Metric

_SEARCH_SHARE = 0.5  # of the hours, at most
_ROUNDS = 6  # of one trial for each method, that the time is planned for


def choose(
    experiment: Experiment, baseline: Baseline, state: Tuning, folder: Path, left: Callable[[], float]
) -> Tuning:
    """The keys that the choice adds to `state`. `left` gives the seconds that the tuning still has."""
    seconds, overhead = 3600 * state["asked"][0], state["overhead"]
    in_turn = math.ceil(len(experiment.methods) / len(experiment.pool.workers))
    planned = max(_SEARCH_SHARE * seconds / (_ROUNDS * in_turn) - overhead, overhead / 2)
    trial_seconds = state.setdefault("trial_seconds", planned)

    def has_time() -> bool:
        return left() - in_turn * (trial_seconds + overhead) / 2 > (1 - _SEARCH_SHARE) * seconds

    searches = new_searches(experiment, baseline, read_score(folder / "start"))
    run_searches(experiment, searches, baseline.length._replace(size=trial_seconds / 3600), folder, has_time)
    return winner_of(searches)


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
    if winner.next_point() is not None:
        notes.append("The time for the search ran out before it had tried both sides of the best setting.")
    return Tuning(
        winner=winner.label,
        settings=winner.settings(winner.best),
        metric=metric,
        start=winner.start[metric],
        trials=[row for search in searches for row in search.rows(metric)],
        rivals=[search.label for search in candidates if scores[winner.label] - scores[search.label] <= winner.noise],
        notes=notes,
    )
