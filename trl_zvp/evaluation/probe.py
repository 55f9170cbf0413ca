"""`trl-zvp probe`: sample a model as training would, and say what RL-ZVP can do with its groups."""

import copy
import gc
import itertools
import json
import os
import random
import tempfile
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from datasets import Dataset
from trl import GRPOConfig

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.columns import likely_worked_column
from trl_zvp.data.templates import infer_template
from trl_zvp.errors import InputError, require_count
from trl_zvp.evaluation.advice import advise
from trl_zvp.evaluation.config import Function
from trl_zvp.evaluation.scorer import named_rewards
from trl_zvp.generation.prompts import prompt_text
from trl_zvp.grading.reward import math_reward
from trl_zvp.method.gains import by_problem
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.redaction import next_command
from trl_zvp.store.sampling import Sampling
from trl_zvp.task import Task
from trl_zvp.trainers.checks import require_fitting_data
from trl_zvp.trainers.presets import MonitoredGRPOTrainer

PROBLEMS = 32
_SHOWN = 3  # responses


class GradedResponse(NamedTuple):
    prompt: str
    response: str
    solution: object  # the gold answer, if the data has one
    rewards: dict[str, float | None]
    cut_off: bool

    def __str__(self) -> str:
        rewards = ", ".join(f"{name} {value}" for name, value in self.rewards.items())
        parts = {"Prompt:": _excerpt(self.prompt, 240), "Response:": _excerpt(self.response, 500)}
        if self.cut_off:
            parts["Response:"] += " [cut off]"
        if self.solution is not None:
            parts["Gold:"] = _excerpt(str(self.solution), 240)
        lines = (f"{name:<10}{text}" for name, text in (parts | {"Rewards:": rewards}).items())
        return "\n".join(textwrap.fill(line, 100, subsequent_indent=" " * 10) for line in lines)


def _excerpt(text: str, most: int) -> str:
    """Its start and its end, with line breaks and what a terminal would act on spelled out."""
    if len(text) > most:
        text = f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text) or "[empty]"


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
    responses: tuple[GradedResponse, ...] = ()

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
        shares = f"On {self.problems} problems, with {self.sampling}:\n{table}"
        # The next command stays on one line, so that it can be copied.
        advice = [textwrap.fill(text, 100) for text in self.advice[:1]] + self.advice[1:]
        return "\n\n".join([*map(str, self.responses), shares, *advice])


def probe_model(
    model: str | torch.nn.Module,
    train_dataset: Dataset,
    reward_funcs: Function | list[Function] = math_reward,
    args: GRPOConfig | None = None,
    *,
    max_problems: int = PROBLEMS,
    pass_rates: str | os.PathLike[str] | None = None,
    flags: Sequence[str] | None = None,
    task: Task | None = None,
    **trainer_arguments: object,
) -> ProbeResult:
    """Sample and grade one group for each of `max_problems` random prompts. Nothing is trained.

    `pass_rates` names a JSONL file to write, with the columns of each of these rows and its `pass_rate`.
    A command gives its recipe's `task`, and the `flags` that the next command repeats.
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
            trainer.task = task or trainer.task
            return _probe(trainer, _draw(trainer, max_problems), pass_rates, flags)
        finally:
            trainer.close()
            del trainer
            gc.collect()  # the model lies in reference cycles, and a trainer may be built next


def _probe(
    trainer: MonitoredGRPOTrainer, data: Dataset, pass_rates: str | os.PathLike[str] | None, flags: Sequence[str] | None
) -> ProbeResult:
    rollouts = trainer.sample_groups(data)
    if pass_rates and trainer.is_world_process_zero():
        _write_pass_rates(data, rollouts, Path(pass_rates))
    whole = trainer.train_dataset if isinstance(trainer.train_dataset, Dataset) else data
    worked = likely_worked_column(whole, trainer.task.is_math)
    advice, command, more = advise(rollouts, trainer.classifier, trainer.args, worked)
    return ProbeResult(
        problems=len(rollouts),
        all_right=rollouts.share(GroupKind.ALL_RIGHT),
        all_wrong=rollouts.share(GroupKind.ALL_WRONG),
        mixed=rollouts.share(GroupKind.MIXED),
        unscored=rollouts.share(GroupKind.UNSCORED),
        wasted_tokens=rollouts.wasted_token_share,
        cut_off=rollouts.cut_off.float().mean().item(),
        accuracy=rollouts.accuracy,
        advice=[advice] if flags is None else [advice, next_command(command, *flags, *more)],
        undecided=rollouts.share(GroupKind.UNDECIDED),
        sampling=trainer.args.sampling,
        responses=_varied_responses(trainer, data, rollouts),
    )


def _varied_responses(trainer: MonitoredGRPOTrainer, data: Dataset, rollouts: Rollouts) -> tuple[GradedResponse, ...]:
    """To different problems, and of as many kinds as there are. Right ones come first, since they may be few."""
    places = list(itertools.product(*map(range, rollouts.verdicts.shape)))
    kinds = {place: (-int(rollouts.verdicts[place]), bool(rollouts.cut_off[place])) for place in places}
    shown: dict[tuple[int, ...], GradedResponse] = {}
    while places and len(shown) < _SHOWN:
        seen = {kinds[place] for place in shown}
        place = min(places, key=lambda place: (kinds[place] in seen, kinds[place]))
        group, index = place
        places = [other for other in places if other[0] != group]
        row, response = data[group], trainer.response_text(rollouts.episodes[group][index])
        rewards = named_rewards(trainer.reward_func_names, rollouts.rewards[place])
        prompt = prompt_text(row.get("prompt", ""))
        shown[place] = GradedResponse(prompt, response, row.get("solution"), rewards, bool(rollouts.cut_off[place]))
    return tuple(shown.values())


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
    for row, rate, reward in zip(data, scores["accuracy"] or (), scores["reward"], strict=True):
        row = {name.removeprefix("original_"): cell for name, cell in row.items() if name != "prompt" or not is_made}
        lines.append(json.dumps(row | {"pass_rate": rate, "mean_reward": reward}, default=str) + "\n")
    path.write_text("".join(lines), encoding="utf-8")
