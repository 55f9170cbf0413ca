"""Score every run of a comparison in one way."""

import math
import time
from statistics import fmean

from datasets import Dataset
from transformers import set_seed

from trl_zvp.commands.compare.factory import BuiltTrainer
from trl_zvp.errors import InputError
from trl_zvp.method.gains import Metric, by_problem
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.report.verdicts import METRICS, RunScore
from trl_zvp.store.sampling import Sampling
from trl_zvp.task import ROLES, SETTINGS

# A method that changes one of these is scored by a trainer that doesn't.
SCORING_SETTINGS = {
    *(*ROLES, *SETTINGS, *Sampling.__dataclass_fields__, "num_generations", "num_generations_eval"),
    *("prompt_template", "system_prompt", "keep_chat_template", "chat_template", "problem_column", "answer_column"),
    *("eval_dataset_name", "dataset_test_split", "max_eval_problems", "dataset_name", "dataset_config"),
    "zvp_shape_one_sided",
}


def score(built: BuiltTrainer, seed: int) -> RunScore:
    """Means over the data sets. Methods with one seed draw the same random numbers."""
    trainer, began = built.trainer, time.monotonic()
    # Neither the rewards that a run has seen, nor how far it came, may change how it is scored.
    trainer.classifier.restart()
    state = trainer.state
    state.global_step = state.max_steps = state.global_step or max(trainer.planned_updates, 1)
    set_seed(seed)
    results = [trainer.sample_groups(data) for data in built.held_out.values()]
    seconds, joined = time.monotonic() - began, Rollouts.join(results)
    binary = trainer.classifier.is_right_or_wrong(joined)
    problems = [by_problem(rollouts, binary) for rollouts in results]
    if any(set(each["reward"]) == {None} for each in problems):
        raise InputError("The rewards gave None for every held-out problem.")

    def mean(metric: Metric) -> float:
        return fmean(fmean(value for value in each[metric] or () if value is not None) for each in problems)

    errors = {name: math.hypot(*(_error(each, name) for each in results)) / len(results) for name in METRICS}
    most_graded = max(int(each.graded.sum()) for each in results)
    finite = joined.correctness[joined.graded]
    return RunScore(
        accuracy=mean("accuracy") if binary else None,
        reward=mean("reward"),
        errors=errors,
        resolution=1 / (most_graded * len(results)) if binary else 0.0,
        values=[float(finite.min()), float(finite.max())] if trainer.args.zvp_reward_threshold is None else [],
        by_problem=by_problem(joined, binary) | {"problems": _problem_ids(built, results)},
        sampling=f"{trainer.args.sampling}{built.overlap}",
        scoring_seconds=seconds,
    )


def _problem_ids(built: BuiltTrainer, results: list[Rollouts]) -> list[int | None]:
    """Rows of all data sets with one id are one problem, which a gain's interval counts once."""
    ids: list[int | None] = []
    for data, rollouts in zip(built.held_out.values(), results, strict=True):
        own = built.trainer.problem_ids(data) if isinstance(data, Dataset) else range(len(rollouts.lengths))
        ids += [len(ids) + (row if first is None else first) for row, first in enumerate(own)]
    return ids


def _error(rollouts: Rollouts, metric: str) -> float:
    """The standard error of the mean, from sampling the same problems again."""
    graded = rollouts.graded
    values = (rollouts.right if metric == "accuracy" else rollouts.correctness).double().where(graded, math.nan)
    # With one sample a problem, the spread between problems has to stand in for that within them.
    own = values.nanmean(dim=1, keepdim=True) if values.size(1) > 1 else values.nanmean()
    spread = (values - own).square().nanmean() * values.size(1) / max(values.size(1) - 1, 1)
    return math.sqrt(spread / int(graded.sum()))
