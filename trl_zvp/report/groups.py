"""Gather the runs that differ only in their seed, and find what else sets them apart."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, cast

from trl_zvp.choices import CHOICES
from trl_zvp.report.runs import Run
from trl_zvp.report.verdicts import Comparison, ComparisonPlan, Metric, RunScore, compare_methods
from trl_zvp.store.files import PLAN, SCORE
from trl_zvp.store.record import RunRecord
from trl_zvp.store.sample_log import evaluation_settings
from trl_zvp.store.sampling import Sampling

_PREFIXES = [prefix for table in CHOICES.values() for part in table.values() for prefix in part.prefixes]
_OF_METHODS = ("seed", "method", "the advantage rule", *CHOICES, *_PREFIXES)
_SAMPLING = ("temperature", "max_completion_length")


@dataclass
class Group:
    """One method with one set of settings."""

    label: str
    runs: list[Run]


class _Measured(NamedTuple):
    basis: list[object]  # what the score was measured on, which must be the same for all that are compared
    score: RunScore


def other_settings(run: Run, baseline: Run) -> dict[str, str]:
    """How a run differs from the baseline, beyond its method and its seed."""
    own, other = run.record.settings, baseline.record.settings
    names = [name for name in baseline.record.differences(run.record) if not name.startswith(_OF_METHODS)]
    return {name: f"{name} {own[name]}, not {other[name]}" if name in own else name for name in names}


def group_runs(runs: list[Run]) -> list[Group]:
    """The baseline comes first: that of `compare`, or else GRPO, or else the first."""
    gathered: dict[str, list[Run]] = {}
    for run in runs:
        if "label" in run.score:
            key = f"{run.folder.parent}/{run.score['label']}"
        elif run.logs and run.seed is not None:
            key = json.dumps(run.record.without("seed").as_json(), sort_keys=True)
        elif run.logs:
            key = str(run.folder)
        else:
            continue
        # The same seed again is a repeat, and no further evidence.
        while any(run.seed == other.seed for other in gathered.get(key, ())):
            key += "'"
        gathered.setdefault(key, []).append(run)
    groups = [Group(_label(members), members) for members in gathered.values()]
    labels = Counter(group.label for group in groups)
    for group in groups:
        if labels[group.label] > 1:
            group.label += f" ({group.runs[0].name})"
    return sorted(groups, key=_rank)


def _label(runs: list[Run]) -> str:
    return runs[0].score.get("label") or str(runs[0].method if len(runs) > 1 else runs[0].name)


def _rank(group: Group) -> int:
    run = group.runs[0]
    if "label" in run.score and PLAN.exists(run.folder.parent):
        return PLAN.read(run.folder.parent)["methods"].index(run.score["label"]) - 1000
    return run.method != "grpo"


def verdicts(groups: list[Group]) -> Comparison | None:
    """As `compare` gives them, from the first kind of score that the baseline and another method share."""
    for kind, measure in _MEASURES.items():
        found = {g.label: {r.seed: m for r in g.runs if r.seed is not None and (m := measure(r))} for g in groups}
        if not groups or not (baseline := list(found[groups[0].label].values())):
            continue
        scores = {}
        for label, seeds in found.items():
            if alike := {seed: score for seed, (basis, score) in seeds.items() if basis == baseline[0].basis}:
                scores[label] = alike
        if kind == "compare":
            start = groups[0].runs[0].folder.parent / "start"
            plan = PLAN.read(start.parent) if PLAN.exists(start.parent) else {}
            plan = plan if scores.keys() <= set(plan.get("methods", ())) else {}  # runs of several comparisons
            start_score = cast(RunScore, SCORE.read(start)) if SCORE.exists(start) else None
            return compare_methods(scores, start_score, cast(ComparisonPlan, plan)) | {"source": kind}
        if len(scores) > 1:
            return compare_methods(scores) | {"source": kind}
    return None


def _from_compare(run: Run) -> _Measured | None:
    if "label" not in run.score:
        return None
    plan = RunRecord.from_json(
        PLAN.read(run.folder.parent).get("description", {}) if PLAN.exists(run.folder.parent) else {}
    )
    known = plan.settings | plan.inputs | plan.released_code | plan.code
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
    if not (logged := {name: value for name, value in run.held_out().items() if re.search(r"acc@\d+$", name)}):
        return None
    graded = [value for name, value in run.held_out().items() if name.endswith("mean_reward")]
    score: RunScore = {
        "accuracy": None if graded else fmean(logged.values()),
        "reward": fmean(graded or logged.values()),
    }
    score["sampling"] = str(Sampling.of(run.notes["sampling"])) if "sampling" in run.notes else ""
    sampling = [run.record.settings.get(name) for name in _SAMPLING]
    return _Measured([sorted(logged), run.notes.get("held_out"), sampling], score | _costs(run))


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
