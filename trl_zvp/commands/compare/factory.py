"""Where the trainers of a comparison come from: a recipe, or a function that builds one."""

import copy
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset
from transformers import set_seed

from trl_zvp.choices import Method
from trl_zvp.commands.assembly import Assembly
from trl_zvp.commands.pool import retire_worker
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.errors import InputError
from trl_zvp.evaluation.benchmarks import read_held_out
from trl_zvp.recipe import Recipe, parse_recipe
from trl_zvp.recipe_keys import unknown
from trl_zvp.store.record import RunRecord
from trl_zvp.trainers.composed import ComposedTrainer

StrPath = str | os.PathLike[str]
Settings = dict[str, object]

NO_HELD_OUT = (
    "There is no evaluation data. Set eval_dataset_name or give the trainer an eval_dataset, or give --benchmarks."
)
CHOOSING, REPORTING = 0, 1  # the two halves of the held-out problems


class BuiltTrainer(NamedTuple):
    trainer: ComposedTrainer
    held_out: dict[str, Dataset]
    record: RunRecord  # empty unless it was asked for
    overlap: str  # what to say, after how it was sampled, of held-out problems that are trained on


@dataclass(frozen=True)
class TrainerFactory:
    """Builds the user's trainer with other settings.

    Attributes:
        benchmarks: Replace its own held-out problems.
        half: Only that half of them is scored.
        stored_defaults: What a stored comparison began with, where today's defaults differ.
    """

    flags: list[str]
    build_trainer: Callable[..., ComposedTrainer] | None
    benchmarks: list[str]
    half: int | None = None
    stored_defaults: Settings = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        config: StrPath | Callable[..., ComposedTrainer] | None,
        flags: Sequence[str],
        benchmarks: StrPath | Sequence[StrPath],
        methods: Mapping[str, Settings],
    ) -> "TrainerFactory":
        """From the arguments of `compare` or `tune`. It raises for each fault that needs no process to find."""
        listed = [benchmarks] if isinstance(benchmarks, str | os.PathLike) else benchmarks
        sources = [os.fspath(source) for source in listed]
        if callable(config) and not flags:
            return cls([], config, sources)
        if callable(config) or not (config or flags):
            raise InputError("Give either a recipe, or a function that builds a trainer.")
        flags = ["--config", os.fspath(config), *flags] if config else list(flags)
        for settings in methods.values():
            task = parse_recipe(flags, "trl-zvp compare", settings, training=False).task
            if not (sources or task.held_out_source):
                raise InputError(NO_HELD_OUT)
        return cls(flags, None, sources)

    @property
    def config(self) -> Path | None:
        return Path(self.flags[1]) if self.flags[:1] == ["--config"] else None

    def build(self, settings: Settings, seed: int, folder: Path, with_record: bool = False) -> BuiltTrainer:
        set_seed(seed)
        settings = self.stored_defaults | settings
        settings |= {"seed": seed, "output_dir": str(folder), "push_to_hub": False, "disable_tqdm": True}
        if self.build_trainer is None:
            assembly = Assembly(self.recipe(settings), self.benchmarks)
            held_out = {source: assembly.held_out(source) for source in self.benchmarks}
            record = assembly.record() if with_record else RunRecord()
            trainer: ComposedTrainer = assembly.trainer()
        else:
            trainer = self.build_trainer(**settings)
            _require_passed_on(trainer, settings)
            held_out = {source: _read(source, trainer) for source in self.benchmarks}
            record = trainer.run_record if with_record else RunRecord()
        # A tracker would log the next run into this one, and no later trainer undoes the other three.
        args = trainer.args
        if args.report_to or args.use_liger_kernel or args.full_determinism or "tf32" in settings:
            retire_worker()

        if not held_out:
            own = trainer.eval_dataset
            if own is None:
                raise InputError(NO_HELD_OUT)
            held_out = own if isinstance(own, dict) else {"held out": own}
        overlap = ""
        if self.build_trainer is not None and not self.stored_defaults:  # a recipe leaves them out of training instead
            held_out, overlap = _without_training_problems(trainer, held_out)
        if self.half is not None:  # nothing in training may look at the half that is reported
            split = {name: halves(name, data) for name, data in held_out.items()}
            trainer.eval_dataset = next(iter(split.values()))[CHOOSING]
            held_out = {name: both[self.half] for name, both in split.items()}
        return BuiltTrainer(trainer, held_out, record, overlap)

    def recipe(self, settings: Settings) -> Recipe:
        recipe = parse_recipe(self.flags, "trl-zvp compare", overrides={"method": "grpo", **settings})
        if recipe.args.use_vllm:  # its `env` may name one port for all runs; TRL finds a free one for 0
            os.environ["MASTER_PORT"] = "0"
        return recipe

    def check(self, methods: Mapping[str, Settings], built: MonitoredGRPOConfig | None = None) -> None:
        """Raise for a method's bad setting. Without a recipe, that takes the config that the function `built`."""
        for label, settings in methods.items():
            try:
                if built is None:
                    args: MonitoredGRPOConfig = self.recipe(settings).args
                else:
                    for name in settings.keys() - built.__dataclass_fields__.keys():
                        raise InputError(unknown(name, built.__dataclass_fields__))
                    args = copy.copy(built)
                    args.__dict__.update(settings)
                    args.validate()
                Method().with_settings(args).rule  # noqa: B018  # imports a user's rule
            except InputError as error:
                raise InputError(f"The method {label}: {error}") from error


def _require_passed_on(trainer: object, settings: Settings) -> None:
    names = settings.keys() & {"output_dir", "seed", "tied_groups", "learning_rate", "zvp_alpha", "sft_steps"}
    if not isinstance(trainer, ComposedTrainer) or any(getattr(trainer.args, name) != settings[name] for name in names):
        raise InputError("build_trainer(**settings) must return a ZVPTrainer whose ZVPConfig has those settings.")


def _read(source: str, trainer: ComposedTrainer) -> Dataset:
    if trainer.prompt_template is None:
        raise InputError("The training prompts follow no template, so give the trainer an eval_dataset instead.")
    problems = read_held_out(source, template=trainer.prompt_template, math_answers=trainer.task.is_math)
    return problems.with_template(trainer.prompt_template)


def _without_training_problems(trainer: ComposedTrainer, sets: dict[str, Dataset]) -> tuple[dict[str, Dataset], str]:
    kept, left_out = dict(sets), 0
    for name, data in sets.items():
        if isinstance(data, Dataset):
            rows = [row for row, problem in enumerate(trainer.problem_ids(data)) if problem is not None]
            if not rows:
                return sets, ", on problems that were TRAINED ON and are not held out"
            kept[name], left_out = data.select(rows), left_out + len(data) - len(rows)
    return kept, f", without {left_out} problems that are in the training data too" if left_out else ""


def halves(name: str, rows: Iterable[Mapping[str, object]]) -> tuple[Dataset, Dataset]:
    """A prompt that is repeated stays in one half."""
    data = rows if isinstance(rows, Dataset) else Dataset.from_list(list(rows))
    keys = [zlib.crc32(repr(row.get("prompt") or row).encode()) for row in data]
    if len(set(keys)) == 1:  # an environment may write the prompts
        keys = list(range(len(keys)))
    side = {key: place % 2 for place, key in enumerate(sorted(set(keys)))}
    if len(side) < 4:
        raise InputError(f"Tuning needs 4 held-out problems, and does well with some hundreds. {name} has {len(side)}.")
    first, second = (data.select([row for row, key in enumerate(keys) if side[key] == half]) for half in (0, 1))
    return first, second
