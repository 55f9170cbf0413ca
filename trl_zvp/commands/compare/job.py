"""What one process of a comparison does: check the plan and score the starting model, or train and score one run."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import set_seed

from trl_zvp.callbacks.clock import Clock
from trl_zvp.choices import Method
from trl_zvp.commands import identity
from trl_zvp.commands.assembly import Assembly
from trl_zvp.config import LENGTH
from trl_zvp.errors import InputError
from trl_zvp.evaluation.benchmarks import read_held_out
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import tally
from trl_zvp.recipe import parse_recipe
from trl_zvp.recipe_keys import unknown
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.files import SCORE, Record, describe_changes
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.saved_models import fingerprint
from trl_zvp.trainers.checks import require_fitting_data
from trl_zvp.trainers.composed import ComposedTrainer
from trl_zvp.trainers.description import data_digest
from trl_zvp.user_code import code_digest

_UNBOUNDED = 10**9  # updates, where the budget is of seconds


@dataclass(frozen=True)
class Source:
    """A recipe's flags, or a function that builds a trainer, and other held-out problems than theirs."""

    flags: list[str]
    build_trainer: Callable[..., Any] | None
    benchmarks: list[str]

    def build(self, settings: dict[str, Any]) -> tuple[ComposedTrainer, dict[str, Any], Record]:
        """A trainer with these settings, its held-out data sets, and the recipe's description."""
        set_seed(settings["seed"])
        settings = settings | {"push_to_hub": False, "disable_tqdm": True}
        description: Record = {}
        if self.build_trainer is None:
            assembly = Assembly(self._recipe(settings))
            held_out = {source: assembly.held_out(source) for source in self.benchmarks}
            if not held_out and assembly.eval_dataset is None:
                raise InputError(
                    "There is no evaluation data. Set eval_dataset_name in the recipe, or give --benchmarks."
                )
            described = identity.describe(assembly)
            description = {k: v for k, v in described["settings"].items() if k not in identity.PATHS} | described[
                "fingerprints"
            ]
            trainer: Any = assembly.trainer()
        else:
            trainer = self.build_trainer(**settings)
            if (
                not isinstance(trainer, ComposedTrainer)
                or trainer.args.output_dir != settings["output_dir"]
                or trainer.args.seed != settings["seed"]
                or trainer.args.tied_groups != settings["tied_groups"]
            ):
                raise InputError(
                    "build_trainer(**settings) must return a ZVPTrainer whose ZVPConfig has those settings."
                )
            held_out = {source: self._read(source, trainer) for source in self.benchmarks}
        own = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"held out": trainer.eval_dataset}
        if not held_out and trainer.eval_dataset is None:
            raise InputError("There is no evaluation data. Give the trainer an eval_dataset, or give benchmarks.")
        return trainer, held_out or own, description

    def _recipe(self, settings: dict[str, Any]) -> Any:
        return parse_recipe(self.flags, "trl-zvp compare", overrides={"method": "grpo"} | settings)

    @staticmethod
    def _read(source: str, trainer: ComposedTrainer) -> Any:
        if trainer.prompt_template is None:
            raise InputError("The training prompts follow no template, so give the trainer an eval_dataset instead.")
        problems = read_held_out(source, template=trainer.prompt_template, math_answers=trainer.task.is_math)
        return problems.with_template(trainer.prompt_template)

    def check(self, methods: dict[str, dict[str, Any]], built: Any = None) -> None:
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


@dataclass(frozen=True)
class Budget:
    """What all runs have the same amount of."""

    kind: str
    size: float | None
    updates: int = 0  # the recipe's own length

    def settled(self, trainer: ComposedTrainer) -> "Budget":
        """With the size that the recipe's length gives when no group is dropped."""
        args, updates = trainer.args, trainer.planned_updates
        own = updates if self.kind == "updates" else args.max_rollouts or args.rollouts_in(updates)
        return replace(self, size=self.size or own, updates=updates)

    def apply(self, args: Any) -> None:
        """Set the length of a run."""
        assert self.size is not None
        args.max_rollouts, args.max_steps = None, int(self.size) if self.kind == "updates" else -1
        if self.kind == "rollouts":
            args.max_rollouts = int(self.size)
            args.apply_rollout_budget()
        elif self.kind == "seconds":
            # The warm-up keeps its share of the recipe's own length.
            args.warmup_steps = int(args.get_warmup_steps(self.updates) / self.updates * _UNBOUNDED)
            args.max_steps = _UNBOUNDED


def start(
    source: Source, methods: dict[str, dict[str, Any]], budget: Budget, folder: Path, stored: Record | None
) -> Record:
    """Refuse bad input, and score the starting model unless that is done. Returns what the comparison is made of."""
    if source.build_trainer is None:  # before the trainer, since a new config resets accelerate's state
        source.check(methods)
    trainer, held_out, description = source.build(Method()._asdict() | {"seed": 0, "output_dir": str(folder)})
    if source.build_trainer is not None:
        source.check(methods, trainer.args)
        description = {name: value for name, value in trainer.setup.items() if name != "model"}
        name = trainer.model.config.name_or_path
        description["the starting model"] = fingerprint(name) if name and Path(name).is_dir() else name
        description |= trainer.task.digests()
        description["the reward code"] += ["built in"] * (len(trainer.reward_funcs) - len(trainer.task.reward_names))
    # Only a method that reads one of these shows its value.
    description |= {
        name: getattr(trainer.args, name)
        for name in trainer.args.own_settings(trainer.args)
        if name.startswith(("zvp_", "greso_", "fill_"))
    }
    description = {name: value for name, value in description.items() if name not in LENGTH}
    budget = budget.settled(trainer)
    description |= {"budget": [budget.kind, budget.size], "num_generations_eval": trainer.num_generations_eval}
    description["the held-out data"] = [data_digest(data) for data in held_out.values()]
    for label, settings in methods.items():
        rule = (
            Method(settings["advantage_rule"]).rule
            if isinstance(settings["advantage_rule"], str)
            else settings["advantage_rule"]
        )
        description[f"the method {label}"] = settings | {"code": code_digest(rule)}
    description = json.loads(json.dumps(description, default=lambda value: getattr(value, "__name__", str(value))))
    if stored and (changes := describe_changes(stored, description)):
        raise InputError(f"{folder.parent} holds another comparison: {changes}. Use another output_dir.")
    budget.apply(copy.copy(trainer.args))
    if not SCORE.exists(folder):
        require_fitting_data(trainer, "train_dataset", trainer.train_dataset)
        prompts = trainer.args.generation_batch_size // trainer.num_generations
        trainer.sample_groups(trainer.train_dataset.take(min(prompts, 8)))  # a reward that fails does so now
        SCORE.write(folder, _score(trainer, held_out, 0))
    return {"description": (stored or {}) | description, "budget": [budget.kind, budget.size, budget.updates]}


def run(source: Source, label: str, settings: dict[str, Any], seed: int, budget: Budget, folder: Path) -> Record:
    """Train one method on one seed, from its last checkpoint if it has one, then save and score it."""
    trainer, held_out, _ = source.build(settings | {"seed": seed, "output_dir": str(folder), "run_name": folder.name})
    budget.apply(trainer.args)
    checkpoint = last_whole_checkpoint(folder, weights_only=trainer.args.save_only_model)
    trainer.add_callback(clock := Clock(checkpoint, budget.size if budget.kind == "seconds" else None))
    trainer.train(str(checkpoint) if checkpoint else None)
    trainer.save_model()
    costs = {
        "updates": trainer.state.global_step,
        "rollouts": trainer.rollouts,
        "generated_tokens": trainer.generated_tokens,
    }
    score = _score(trainer, held_out, seed)
    return {"label": label, "seed": seed, "seconds": clock.seconds, **costs, **score, "alarms": [*trainer.alarms.fired]}


def _score(trainer: ComposedTrainer, held_out: dict[str, Any], seed: int) -> Record:
    """Means over the data sets. Methods with one seed draw the same random numbers."""
    set_seed(seed)
    results = [trainer.sample_groups(data) for data in held_out.values()]
    tallies = [tally(rollouts) for rollouts in results]
    if not all(counts["graded"] for counts in tallies):
        raise InputError("The rewards gave None for every held-out problem.")
    binary = trainer.judge.is_right_or_wrong(Rollouts.join(results))
    return {
        "accuracy": fmean(rollouts.accuracy for rollouts in results) if binary else None,
        "reward": fmean(fmean(counts["mean_rewards"]) for counts in tallies),
        "resolution": 1 / (max(sum(counts["graded"]) for counts in tallies) * len(tallies)) if binary else 0.0,
        "sampling": str(Sampling.of(vars(trainer.args))),
    }
