"""`trl-zvp probe`: sample a model as training would, and say what RL-ZVP can do with its groups."""

import copy
import gc
import json
import os
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import GRPOConfig

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.templates import infer_template
from trl_zvp.errors import InputError, require_count
from trl_zvp.evaluation.advice import advise
from trl_zvp.grading.reward import math_reward
from trl_zvp.method.gains import by_problem
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.store.sampling import Sampling
from trl_zvp.trainers.data_checks import require_fitting_data
from trl_zvp.trainers.presets import MonitoredGRPOTrainer

PROBLEMS = 32


@dataclass(frozen=True)
class ProbeResult:
    """Shares from 0 to 1: of groups for the kinds, of tokens for `wasted_tokens`, of responses for the rest."""

    problems: int
    all_right: float
    all_wrong: float
    mixed: float
    unscored: float
    wasted_tokens: float
    cut_off: float
    accuracy: float
    advice: list[str]
    undecided: float = 0.0
    sampling: Sampling | None = None

    def __str__(self) -> str:
        rows = {
            "all-right groups": self.all_right,
            "all-wrong groups": self.all_wrong,
            "mixed groups": self.mixed,
            "ties of unknown side": self.undecided,
            "groups without rewards": self.unscored,
            "tokens GRPO would waste": self.wasted_tokens,
            "responses cut off": self.cut_off,
            "right responses": self.accuracy,
        }
        table = "\n".join(f"  {name:<24}{share:>7.1%}" for name, share in rows.items())
        return "\n\n".join([f"On {self.problems} problems, with {self.sampling}:\n{table}", *self.advice])


def probe_model(
    model: Any,
    train_dataset: Dataset,
    reward_funcs: Any = math_reward,
    args: GRPOConfig | None = None,
    *,
    max_problems: int = PROBLEMS,
    pass_rates: str | os.PathLike[str] | None = None,
    **trainer_arguments: Any,
) -> ProbeResult:
    """Sample and grade one group for each of `max_problems` random prompts. Nothing is trained.

    `pass_rates` names a JSONL file to write, with the columns of each of these rows and its `pass_rate`.
    The other arguments are the trainer's. `args` gives the group size, the temperature and the length limit.
    """
    require_count("max_problems", max_problems)
    if pass_rates and (Path(pass_rates).exists() or not Path(pass_rates).parent.is_dir()):
        raise InputError(f"pass_rates: {pass_rates} exists already, or its folder doesn't. Name a new file.")
    with tempfile.TemporaryDirectory() as scratch:
        args = MonitoredGRPOConfig(scratch) if args is None else copy.copy(args)
        args.output_dir, args.report_to, args.eval_strategy, args.num_generations_eval = scratch, [], "no", None
        args.push_to_hub = args.log_completions = args.sync_ref_model = args.load_best_model_at_end = False
        args.beta, args.dataloader_pin_memory = 0.0, False
        args.max_steps = args.max_steps if isinstance(train_dataset, Dataset) else max(args.max_steps, 1)
        trainer = MonitoredGRPOTrainer(model, reward_funcs, args, train_dataset, **trainer_arguments)
        try:
            data = _draw(trainer, max_problems)
            rollouts = trainer.sample_groups(data)
        finally:
            trainer.close()
    args = trainer.args
    del trainer
    gc.collect()  # the model lies in reference cycles, and a trainer may be built next
    if pass_rates and args.should_save:
        _write_pass_rates(data, rollouts, Path(pass_rates))
    return ProbeResult(
        problems=len(rollouts),
        all_right=rollouts.share(GroupKind.ALL_RIGHT),
        all_wrong=rollouts.share(GroupKind.ALL_WRONG),
        mixed=rollouts.share(GroupKind.MIXED),
        unscored=rollouts.share(GroupKind.UNSCORED),
        wasted_tokens=rollouts.wasted_token_share,
        cut_off=rollouts.cut_off.float().mean().item(),
        accuracy=rollouts.accuracy,
        advice=advise(rollouts, args),
        undecided=rollouts.share(GroupKind.UNDECIDED),
        sampling=Sampling.of(vars(args)),
    )


def _draw(trainer: MonitoredGRPOTrainer, count: int) -> Dataset:
    data, seed = trainer.train_dataset, trainer.args.seed
    if not isinstance(data, Dataset):
        return Dataset.from_list(list(data.shuffle(seed=seed).take(count)))
    require_fitting_data(trainer, "train_dataset", data)
    return data.select(sorted(random.Random(seed).sample(range(len(data)), min(count, len(data)))))


def _write_pass_rates(data: Dataset, rollouts: Rollouts, path: Path) -> None:
    """Where a template made the prompts, the file holds what it made them from, and so can be trained on in turn."""
    scores, lines = by_problem(rollouts, binary=True), []
    is_made = infer_template(data) is not None or "original_prompt" in data.column_names
    for row, rate, reward in zip(data, scores["accuracy"], scores["reward"], strict=True):
        row = {name.removeprefix("original_"): cell for name, cell in row.items() if name != "prompt" or not is_made}
        lines.append(json.dumps(row | {"pass_rate": rate, "mean_reward": reward}, default=str) + "\n")
    path.write_text("".join(lines), encoding="utf-8")
