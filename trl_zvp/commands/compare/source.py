"""Where the trainers of a comparison come from: a recipe, or a function that builds one."""

import copy
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset
from transformers import set_seed

from trl_zvp.choices import Method
from trl_zvp.commands import identity
from trl_zvp.commands.assembly import Assembly
from trl_zvp.errors import InputError
from trl_zvp.evaluation.benchmarks import read_held_out
from trl_zvp.recipe import Recipe, parse_recipe
from trl_zvp.recipe_keys import unknown
from trl_zvp.store.files import Record
from trl_zvp.store.saved_models import weights_digest
from trl_zvp.trainers.composed import ComposedTrainer

NO_HELD_OUT = (
    "There is no evaluation data. Set eval_dataset_name or give the trainer an eval_dataset, or give --benchmarks."
)
CHOOSING, REPORTING = 0, 1  # the two halves of the held-out problems


class Built(NamedTuple):
    trainer: ComposedTrainer
    held_out: dict[str, Any]
    description: Record  # of what it trains


@dataclass(frozen=True)
class Source:
    """`benchmarks` replace its own held-out problems. With `half`, only that half of them is scored."""

    flags: list[str]
    build_trainer: Callable[..., Any] | None
    benchmarks: list[str]
    half: int | None = None

    @classmethod
    def of(cls, config: Any, build_trainer: Any, flags: Any, benchmarks: Any, methods: dict[str, Record]) -> "Source":
        """From the arguments of `compare` or `tune`. It raises for each fault that needs no process to find."""
        config, build_trainer = (None, config) if callable(config) else (config, build_trainer)
        flags = [*(["--config", os.fspath(config)] if config else []), *flags]
        sources = [benchmarks] if isinstance(benchmarks, str | os.PathLike) else benchmarks
        if bool(flags) == bool(build_trainer):
            raise InputError("Give either a recipe, or a function that builds a trainer.")
        for settings in methods.values() if flags else ():
            task = parse_recipe(flags, "trl-zvp compare", settings, training=False).task
            if not (sources or task.eval_dataset_name or task.dataset_test_split):
                raise InputError(NO_HELD_OUT)
        return cls(flags, build_trainer, [str(os.fspath(source)) for source in sources])

    def build(self, settings: Record, describe: bool = False) -> Built:
        set_seed(settings["seed"])
        settings, description = settings | {"push_to_hub": False, "disable_tqdm": True}, {}
        if self.build_trainer is None:
            assembly = Assembly(self._recipe(settings))
            held_out = {source: assembly.held_out(source) for source in self.benchmarks}
            if describe:
                described = identity.describe(assembly)
                description = {
                    name: value for name, value in described["settings"].items() if name not in identity.PATHS
                }
                description |= described["fingerprints"]
            trainer: Any = assembly.trainer()
        else:
            trainer = self.build_trainer(**settings)
            passed_on = ("output_dir", "seed", "tied_groups", *settings.keys() & {"learning_rate", "zvp_alpha"})
            if not isinstance(trainer, ComposedTrainer) or any(
                getattr(trainer.args, n) != settings[n] for n in passed_on
            ):
                raise InputError(
                    "build_trainer(**settings) must return a ZVPTrainer whose ZVPConfig has those settings."
                )
            held_out = {source: self._read(source, trainer) for source in self.benchmarks}
            description = _describe(trainer) if describe else {}
        if not held_out and trainer.eval_dataset is None:
            raise InputError(NO_HELD_OUT)
        own = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"held out": trainer.eval_dataset}
        held_out = held_out or own
        if self.half is not None:  # nothing in training may look at the half that is reported
            split = {name: halves(name, data) for name, data in held_out.items()}
            trainer.eval_dataset = next(iter(split.values()))[CHOOSING]
            held_out = {name: both[self.half] for name, both in split.items()}
        return Built(trainer, held_out, description)

    def _recipe(self, settings: Record) -> Recipe:
        recipe = parse_recipe(self.flags, "trl-zvp compare", overrides={"method": "grpo"} | settings)
        if recipe.args.use_vllm:  # its `env` may name one port for all runs; TRL finds a free one for 0
            os.environ["MASTER_PORT"] = "0"
        return recipe

    @staticmethod
    def _read(source: str, trainer: ComposedTrainer) -> Any:
        if trainer.prompt_template is None:
            raise InputError("The training prompts follow no template, so give the trainer an eval_dataset instead.")
        problems = read_held_out(source, template=trainer.prompt_template, math_answers=trainer.task.is_math)
        return problems.with_template(trainer.prompt_template)

    def check(self, methods: dict[str, Record], built: Any = None) -> None:
        """Raise for a method's bad setting. Without a recipe, that takes the config that the function `built`."""
        for label, settings in methods.items():
            try:
                if built is None:
                    args = self._recipe(settings).args
                else:
                    for name in settings.keys() - built.__dataclass_fields__.keys():
                        raise InputError(unknown(name, built.__dataclass_fields__))
                    args = copy.copy(built)
                    vars(args).update(settings)
                    args.validate()
                Method().with_settings(args).rule  # noqa: B018  # imports a user's rule
            except InputError as error:
                raise InputError(f"The method {label}: {error}") from error


def _describe(trainer: ComposedTrainer) -> Record:
    description, name = trainer.setup | trainer.task.digests(), trainer.model.config.name_or_path
    description["the reward code"] += ["built in"] * (len(trainer.reward_funcs) - len(trainer.task.reward_names))
    del description["model"]
    return description | {"the starting model": weights_digest(name) if name and Path(name).is_dir() else name}


def halves(name: str, data: Any) -> tuple[Dataset, Dataset]:
    """A prompt that is repeated stays in one half."""
    data = data if isinstance(data, Dataset) else Dataset.from_list(list(data))
    keys = [zlib.crc32(repr(row.get("prompt") or row).encode()) for row in data]
    keys = keys if len(set(keys)) > 1 else list(range(len(keys)))  # an environment may write the prompts
    side = {key: place % 2 for place, key in enumerate(sorted(set(keys)))}
    if len(side) < 4:
        raise InputError(f"Tuning needs 4 held-out problems, and does well with some hundreds. {name} has {len(side)}.")
    first, second = (data.select([row for row, key in enumerate(keys) if side[key] == half]) for half in (0, 1))
    return first, second
