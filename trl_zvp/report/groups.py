"""Gather the runs that differ only in their seed, and find what else sets them apart."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from trl_zvp.choices import CHOICES
from trl_zvp.report.runs import Run
from trl_zvp.report.verdicts import Score, judge_methods
from trl_zvp.store.files import PLAN, SCORE, changed
from trl_zvp.store.sample_log import evaluation_settings
from trl_zvp.store.sampling import Sampling

_OF_METHODS = (
    "seed",
    "method",
    *CHOICES,
    *(p for table in CHOICES.values() for part in table.values() for p in part.prefixes),
)


@dataclass
class Group:
    """One method with one set of settings."""

    label: str
    runs: list[Run]


def other_settings(run: Run, baseline: Run) -> dict[str, str]:
    """How a run differs from the baseline, beyond its method and its seed."""
    names = [name for name in changed(run.setup, baseline.setup) if not name.startswith(_OF_METHODS)]
    return {name: f"{name} {run.setup[name]}, not {baseline.setup[name]}" for name in names}


def group_runs(runs: list[Run]) -> list[Group]:
    """The baseline comes first: that of `compare`, or else GRPO, or else the first."""
    gathered: dict[str, list[Run]] = {}
    for run in runs:
        if "label" in run.score:
            key = f"{run.folder.parent}/{run.score['label']}"
        elif run.logs and "seed" in run.setup:
            key = json.dumps({name: value for name, value in run.setup.items() if name != "seed"}, sort_keys=True)
        elif run.logs:
            key = str(run.folder)
        else:
            continue
        # The same seed again is a repeat, and no further evidence.
        while _seed(run) in map(_seed, gathered.get(key, ())):
            key += "'"
        gathered.setdefault(key, []).append(run)
    groups = [Group(_label(members), members) for members in gathered.values()]
    labels = Counter(group.label for group in groups)
    for group in groups:
        group.label += f" ({group.runs[0].name})" * (labels[group.label] > 1)
    return sorted(groups, key=_rank)


def _seed(run: Run) -> Any:
    return run.score.get("seed", run.setup.get("seed"))


def _label(runs: list[Run]) -> str:
    return runs[0].score.get("label") or (runs[0].record["method"] if len(runs) > 1 else runs[0].name)


def _rank(group: Group) -> int:
    run = group.runs[0]
    if "label" in run.score and PLAN.exists(run.folder.parent):
        return PLAN.read(run.folder.parent)["methods"].index(run.score["label"]) - 1000
    return run.record.get("method") != "grpo"


def verdicts(groups: list[Group]) -> dict[str, Any] | None:
    """As `compare` gives them, from the first kind of score that the baseline and another method share."""
    for source in (_from_compare, _from_eval, _from_logs):
        found = {
            group.label: {_seed(run): source(run) for run in group.runs if _seed(run) is not None} for group in groups
        }
        bases = [pair[0] for pair in next(iter(found.values()), {}).values() if pair]
        scores = {
            label: {seed: pair[1] for seed, pair in runs.items() if pair and [pair[0]] == bases[:1]}
            for label, runs in found.items()
        }
        scores = {label: runs for label, runs in scores.items() if runs}
        if source is _from_compare and scores:
            start = groups[0].runs[0].folder.parent / "start"
            plan = PLAN.read(start.parent) if PLAN.exists(start.parent) else {}
            plan = plan if scores.keys() <= set(plan.get("methods", ())) else {}  # runs of several comparisons
            return judge_methods(scores, SCORE.read(start) if SCORE.exists(start) else None, plan)
        if len(scores) > 1:
            return judge_methods(scores) | {"source": source.__name__.removeprefix("_from_")}
    return None


# Each gives what a score was measured on, which must be the same for all, and the score.


def _from_compare(run: Run) -> tuple[Any, Score] | None:
    if "label" not in run.score:
        return None
    plan = PLAN.read(run.folder.parent)["description"] if PLAN.exists(run.folder.parent) else {}
    return [
        plan.get(name) for name in ("the held-out data", "the reward code", "temperature", "max_completion_length")
    ], run.score


def _from_eval(run: Run) -> tuple[Any, Score] | None:
    for results in filter(run.is_current, run.evaluations):
        k, mean = results["settings"]["num_samples"], results["mean"]
        sizes = [k * len(details.get("right", ())) for details in results["details"].values()]
        score = {"accuracy": mean.get(f"acc@{k}"), "reward": mean.get("reward", mean.get(f"acc@{k}"))}
        score["resolution"] = 1 / (max(sizes) * len(sizes)) if max(sizes) else 0.0
        score["sampling"] = str(Sampling.of(results["settings"]))
        return [evaluation_settings(results), sorted(d["digest"] for d in results["details"].values())], score | _costs(
            run
        )
    return None


def _from_logs(run: Run) -> tuple[Any, Score] | None:
    logged = {name: value for name, value in run.held_out().items() if re.search(r"acc@\d+$", name)}
    basis = [
        sorted(logged),
        run.record.get("held_out"),
        *(run.setup.get(name) for name in ("temperature", "max_completion_length")),
    ]
    graded = [value for name, value in run.held_out().items() if name.endswith("mean_reward")]
    if not logged:
        return None
    score = {"accuracy": None if graded else fmean(logged.values()), "reward": fmean(graded or logged.values())}
    return basis, score | {"sampling": run.sampling} | _costs(run)


def held_out_scores(run: Run, comparison: dict[str, Any] | None) -> tuple[dict[str, float], str]:
    """The score of a run that the verdict went by, or else its latest, and how that was sampled."""
    sources = {"compare": _from_compare, "eval": _from_eval, "logs": _from_logs}
    for source in [sources[comparison.get("source", "compare")]] if comparison else sources.values():
        if (found := source(run)) and "failed" not in (score := found[1]):
            metric = comparison["metric"] if comparison else "reward" if score["accuracy"] is None else "accuracy"
            return {metric: score[metric]}, score.get("sampling", "")
    return {}, ""


def _costs(run: Run) -> Score:
    return {"updates": run.last("step"), **{name: run.last(name) for name in ("rollouts", "generated_tokens")}}
