"""Gather the runs that differ only in their seed, and find what else sets them apart."""

import json
from collections import Counter
from statistics import fmean
from typing import NamedTuple, cast

from trl_zvp.choices import CHOICES
from trl_zvp.method.gains import Metric
from trl_zvp.report.runs import Run
from trl_zvp.report.verdicts import Comparison, RunScore, compare_methods
from trl_zvp.store.files import SCORE
from trl_zvp.store.record import RunRecord
from trl_zvp.store.sample_log import evaluation_settings
from trl_zvp.store.sampling import Sampling

_PREFIXES = [prefix for table in CHOICES.values() for part in table.values() for prefix in part.prefixes]
_OF_METHODS = ("seed", "method", "the advantage rule", *CHOICES, *_PREFIXES)
_SAMPLING = ("temperature", "max_completion_length")


Methods = dict[str, list[Run]]  # by label, the runs of one method with one set of settings


class _Measured(NamedTuple):
    basis: list[object]  # what the score was measured on, which must be the same for all that are compared
    score: RunScore


def other_settings(run: Run, baseline: Run) -> dict[str, str]:
    """How a run differs from the baseline, beyond its method and its seed."""
    own, other = run.record.settings, baseline.record.settings
    names = [name for name in baseline.record.differences(run.record) if not name.startswith(_OF_METHODS)]
    return {name: f"{name} {own[name]}, not {other[name]}" if name in own else name for name in names}


def by_method(runs: list[Run]) -> Methods:
    """The baseline comes first: that of `compare`, or else GRPO, or else the first."""
    gathered: dict[str, list[Run]] = {}
    for run in (run for run in runs if run.logs or "label" in run.score):
        key = str(run.folder)
        if "label" in run.score:
            key = f"{run.folder.parent}/{run.score['label']}"
        elif run.seed is not None:
            key = json.dumps(run.record.without("seed").as_json(), sort_keys=True)
        # The same seed again is a repeat, and no further evidence.
        while any(run.seed == other.seed for other in gathered.get(key, ())):
            key += "'"
        gathered.setdefault(key, []).append(run)
    counts, methods = Counter(map(_label, gathered.values())), {}
    for seeds in sorted(gathered.values(), key=_rank):
        label = _label(seeds)
        methods[label if counts[label] == 1 else f"{label} ({seeds[0].name})"] = seeds
    return methods


def _label(runs: list[Run]) -> str:
    return runs[0].score.get("label") or str(runs[0].method if len(runs) > 1 else runs[0].name)


def _rank(runs: list[Run]) -> tuple[bool, int]:
    run = runs[0]
    return not run.plan, run.plan["methods"].index(run.score["label"]) if run.plan else run.method != "grpo"


def verdicts(methods: Methods) -> Comparison | None:
    """As `compare` gives them, from the first kind of score that the baseline and another method share."""
    first = next(iter(methods.values()), [])
    for kind, measure in _MEASURES.items():
        if (baseline := next(filter(None, map(measure, first)), None)) is None:
            continue
        scores: dict[str, dict[int, RunScore]] = {}
        for label, runs in methods.items():
            for run in runs:
                if run.seed is not None and (found := measure(run)) and found.basis == baseline.basis:
                    scores.setdefault(label, {})[run.seed] = found.score
        if kind == "compare":
            plan = first[0].plan if scores.keys() <= set(first[0].plan.get("methods", ())) else {}  # or of several
            return compare_methods(scores, SCORE.get(first[0].folder.parent / "start"), plan) | {"source": kind}
        if len(scores) > 1 and first[0].seed is not None:
            return compare_methods(scores) | {"source": kind}
    return None


def _from_compare(run: Run) -> _Measured | None:
    if "label" not in run.score:
        return None
    record = RunRecord.from_json(run.plan.get("description", {}))
    known = record.settings | record.inputs | record.released_code | record.code
    return _Measured([known.get(name) for name in ("the held-out data", "the reward code", *_SAMPLING)], run.score)


def _from_eval(run: Run) -> _Measured | None:
    if (results := next(filter(run.is_current, run.evaluations), None)) is None:
        return None
    k, mean = results["settings"]["num_samples"], results["mean"]
    sizes = [k * len(details.get("right", ())) for details in results["details"].values()]
    score: RunScore = {"accuracy": mean.get(f"acc@{k}"), "reward": mean.get("reward", mean.get(f"acc@{k}"))}
    score["resolution"] = 1 / (max(sizes) * len(sizes)) if max(sizes) else 0.0
    score["sampling"] = str(Sampling.of(results["settings"]))
    digests = sorted(details["digest"] for details in results["details"].values())
    return _Measured([evaluation_settings(results), digests], score | _costs(run))


def _from_logs(run: Run) -> _Measured | None:
    if not (logged := [score for score in run.held_out() if not score.metric.startswith("pass")]):
        return None
    mean, is_graded = fmean(score.value for score in logged), any(score.metric == "reward" for score in logged)
    score = RunScore(accuracy=None if is_graded else mean, reward=mean, sampling=logged[0].sampling)
    sampling = [run.record.settings.get(name) for name in _SAMPLING]
    return _Measured([sorted(each.data for each in logged), run.notes.get("held_out"), sampling], score | _costs(run))


_MEASURES = {"compare": _from_compare, "eval": _from_eval, "logs": _from_logs}


def held_out_scores(run: Run, comparison: Comparison | None) -> tuple[dict[str, float | None], str]:
    """The score of a run that the verdict went by, or else its latest, and how that was sampled."""
    for kind in [comparison["source"]] if comparison else _MEASURES:
        if (found := _MEASURES[kind](run)) and "failed" not in (score := found.score):
            own: Metric = "reward" if score["accuracy"] is None else "accuracy"
            metric = comparison["metric"] if comparison else own
            return {metric: score[metric]}, score.get("sampling", "")
    return {}, ""


def _costs(run: Run) -> RunScore:
    costs = {"updates": run.last("step"), **{name: run.last(name) for name in ("rollouts", "generated_tokens")}}
    return cast(RunScore, costs)
