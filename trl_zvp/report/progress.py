"""What one run gained over its starting model: in all, stage by stage, and problem by problem."""

import math
from statistics import fmean, variance
from typing import NamedTuple

from trl_zvp.method.classifier import correctness_columns
from trl_zvp.method.gains import Gain, show
from trl_zvp.report.runs import Run
from trl_zvp.store.sampling import Sampling

_MOST_CHANGES = 3  # in each direction
_STAGES = {"start": "starting model", "sft": "after the supervised stage", "final": "after RL"}


class Stage(NamedTuple):
    name: str
    score: float
    gain: Gain | None  # over the stage before


class Change(NamedTuple):
    """One held-out problem, with the score and a response of the starting model, and then of the trained one."""

    prompt: str
    solution: str | None
    scores: tuple[float, float]
    responses: tuple[str, str]


def total_gain(run: Run) -> Gain | None:
    """As `train` prints it."""
    scored = run.problems.get("stages", {})
    return Gain.of(scored["start"], scored["final"]) if {"start", "final"} <= scored.keys() else None


def result(run: Run) -> str | None:
    """A sentence on the run's held-out scores from training, if it has any."""
    if gain := total_gain(run):
        caveat = " These problems also chose the checkpoint, which flatters it a little." if run.keeps_best else ""
        return f"{gain}{caveat} Sampling: {Sampling.of(run.problems['sampling'])}."
    # A run of an earlier release has only the means in its logs.
    scored = [log for log in run.logs if log.get("eval_accuracy") is not None]
    if not scored:
        return None
    metric, key = "accuracy", "eval_accuracy"
    if all("eval_mean_reward" in log for log in scored):
        metric, key = "reward", "eval_mean_reward"
    first, last = (show(log[key], metric, unit="%") for log in (scored[0], scored[-1]))
    if scored[0]["step"] == 0 < scored[-1]["step"]:
        return f"Held-out {metric} went from {first} at the start to {last} after update {scored[-1]['step']}."
    if scored[-1]["step"] == 0:
        return f"Held-out {metric} was {first} at the start. The trained model has not been scored."
    return f"Held-out {metric} is {last} after update {scored[-1]['step']}. The starting model was not scored."


def stages(run: Run) -> list[Stage]:
    """Only for a run with a supervised stage. Where that was undone, RL went on from the starting model."""
    scored = run.problems.get("stages", {})
    if not {"start", "sft"} <= scored.keys() or not (supervised := Gain.of(scored["start"], scored["sft"])):
        return []
    is_undone = bool(run.last("sft_undone"))
    name = f"{_STAGES['sft']}, which was then undone" if is_undone else _STAGES["sft"]
    found = [Stage(_STAGES["start"], supervised.before, None), Stage(name, supervised.after, supervised)]
    if "final" in scored and (gain := Gain.of(scored["start" if is_undone else "sft"], scored["final"])):
        found.append(Stage(_STAGES["final"], gain.after, gain))
    return found


def largest_changes(run: Run) -> dict[str, list[Change]]:
    """The problems that improved most, and those that got worse most, where there are any."""
    if not (gain := total_gain(run)):
        return {}
    start, final = (run.problems["stages"][name] for name in ("start", "final"))
    changes = []
    for row, scores in enumerate(zip(start[gain.metric], final[gain.metric], strict=True)):
        if final["problems"][row] == row and None not in scores:
            solution = run.problems["solutions"] and run.problems["solutions"][row]
            responses = start["responses"][row], final["responses"][row]
            changes.append(Change(run.problems["prompts"][row], solution, scores, responses))
    changes.sort(key=lambda change: abs(change.scores[1] - change.scores[0]), reverse=True)
    directions = {
        "Improved most": [change for change in changes if change.scores[1] > change.scores[0]],
        "Got worse most": [change for change in changes if change.scores[1] < change.scores[0]],
    }
    return {title: found[:_MOST_CHANGES] for title, found in directions.items() if found}


def reward_without_correctness(run: Run) -> str | None:
    """A warning if total reward clearly rose between the first and last third of training, and correctness didn't."""
    names, wanted = run.reward_names, run.record.settings.get("zvp_correctness_reward")
    is_logged = set([wanted] if isinstance(wanted, str) else wanted or ()) <= set(names)
    columns = correctness_columns(names, wanted) if is_logged else []
    if not 0 < len(columns) < len(names) or ((gain := total_gain(run)) and gain.low > 0):
        return None
    total = _trend(run, "reward")
    correctness = _trend(run, f"rewards/{names[columns[0]]}/mean" if len(columns) == 1 else "accuracy")
    if not (total and correctness) or not total.rose_by(2) or correctness.rose_by(1):
        return None
    return (
        f"The total reward rose from {total.first:.3g} to {total.last:.3g}, but correctness went from "
        f"{correctness.first:.3g} to {correctness.last:.3g}. The model may have learned to earn the other rewards "
        "without solving the problems. Read its responses, and consider lower reward_weights for those."
    )


class _Trend(NamedTuple):
    first: float
    last: float
    error: float  # the standard error of their difference

    def rose_by(self, errors: float) -> bool:
        return self.last - self.first > errors * self.error + 1e-6


def _trend(run: Run, key: str) -> _Trend | None:
    values = [log[key] for log in run.logs if log.get(key) is not None and math.isfinite(log[key])]
    if (third := len(values) // 3) < 2:
        return None
    first, last = values[:third], values[-third:]
    return _Trend(fmean(first), fmean(last), math.sqrt((variance(first) + variance(last)) / third))
