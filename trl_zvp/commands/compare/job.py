"""What one process of a comparison does: check the plan and score the starting model, or train and score one run."""

import copy
import itertools
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trl_zvp.callbacks.alarms import Alarms
from trl_zvp.callbacks.clock import Clock
from trl_zvp.choices import Method
from trl_zvp.code_digests import code_digest, logic_digest
from trl_zvp.commands.compare.scoring import SCORING_SETTINGS, score
from trl_zvp.commands.compare.source import Source
from trl_zvp.config import LENGTH
from trl_zvp.errors import InputError
from trl_zvp.evaluation.regrading import require_same_rewards
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.files import GRADED, SCORE, Record, describe_changes
from trl_zvp.trainers.composed import ComposedTrainer
from trl_zvp.trainers.data_checks import require_fitting_data
from trl_zvp.trainers.description import data_digest

_UNBOUNDED = 10**9  # updates, where the budget is of seconds


@dataclass(frozen=True)
class Budget:
    """What all runs have the same amount of: `rollouts`, `updates`, `seconds` of updates, or `hours` of everything."""

    kind: str
    size: float | None
    updates: int = 0  # the recipe's own length

    def settled(self, trainer: ComposedTrainer) -> "Budget":
        """With the size that the recipe's length gives when no group is dropped."""
        args, updates = trainer.args, trainer.planned_updates
        if args.max_hours and not self.size and self.kind != "hours":
            raise InputError("compare doesn't go by max_hours. Give --budget seconds and --budget_size instead.")
        own = updates if self.kind == "updates" else args.max_rollouts or args.rollouts_in(updates)
        return replace(self, size=self.size or own, updates=updates)

    def apply(self, args: Any, is_trial: bool = False) -> None:
        """Set the length of a run. Where that is far from the recipe's, the warm-up keeps its share of it."""
        assert self.size is not None
        share = min(args.get_warmup_steps(self.updates) / self.updates, 0.5 if is_trial else 1)
        args.max_rollouts = args.max_hours = None
        args.max_steps = math.ceil(self.size) if self.kind == "updates" else -1
        if self.kind == "rollouts":
            args.max_rollouts = max(int(self.size), args.rollouts_in(1) * is_trial)
            args.apply_rollout_budget()
        elif self.kind == "seconds":
            args.warmup_steps, args.max_steps = int(share * _UNBOUNDED), _UNBOUNDED
        elif self.kind == "hours":
            args.max_hours = self.size
        if is_trial and self.kind != "seconds":
            args.warmup_steps = share

    def is_spent(self, trainer: ComposedTrainer, seconds: float) -> bool:
        assert self.size is not None
        by_rollouts = self.kind == "rollouts" and self.size - trainer.rollouts < trainer.args.generation_batch_size
        by_seconds = self.kind == "seconds" and seconds >= self.size
        return by_rollouts or by_seconds or trainer.state.global_step >= trainer.state.max_steps


class _StopIfHopeless(TrainerCallback):
    def __init__(self, alarms: Alarms) -> None:
        self._alarms = alarms

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= "fell" in self._alarms.fired


def _common(seed: int, folder: Path) -> Record:
    return Method()._asdict() | {"seed": seed, "output_dir": str(folder)}


def start(source: Source, methods: dict[str, Record], budget: Budget, folder: Path, stored: Record | None) -> Record:
    """Refuse bad input, and score the starting model unless that is done. Returns what the comparison is made of."""
    if source.build_trainer is None:  # before the trainer, since a new config resets accelerate's state
        source.check(methods)
    trainer, held_out, description = built = source.build(_common(0, folder), describe=True)
    args = trainer.args
    if source.build_trainer is not None:
        source.check(methods, args)
    for label, settings in methods.items():
        if args.use_vllm and (names := sorted(SCORING_SETTINGS & settings.keys())):
            raise InputError(f"The method {label} sets {names[0]}, so with vLLM it can't be scored as the others are.")
        rule = (
            settings["advantage_rule"]
            if callable(settings["advantage_rule"])
            else Method(settings["advantage_rule"]).rule
        )
        description[f"the method {label}"] = settings | {"code": code_digest(rule)}
        description[f"the rule of {label}"] = logic_digest(rule)
    # Only a method that reads one of these shows its value.
    description |= {n: getattr(args, n) for n in args.own_settings(args) if n.startswith(("zvp_", "greso_", "fill_"))}
    description = {name: value for name, value in description.items() if name not in LENGTH}
    budget = budget.settled(trainer)
    description |= {"budget": [budget.kind, budget.size], "num_generations_eval": trainer.num_generations_eval}
    description["the held-out data"] = [data_digest(data) for data in held_out.values()]
    description = json.loads(json.dumps(description, default=lambda value: getattr(value, "__name__", str(value))))
    if stored and (changes := describe_changes(stored, description)):
        raise InputError(f"{folder.parent} holds another comparison: {changes}. Use another output_dir.")
    # The responses of a trained model may show an edit that those of the starting model don't.
    for path in (
        sorted(folder.parent.glob(f"*/{GRADED.name}"), key=lambda path: path.parent != folder)[:4] if stored else ()
    ):
        require_same_rewards(trainer, path.parent, folder.parent)
    budget.apply(copy.copy(args))
    if not SCORE.exists(folder):
        require_fitting_data(trainer, "train_dataset", trainer.train_dataset)
        prompts = min(args.generation_batch_size // trainer.num_generations, 8)
        trainer.sample_groups(list(itertools.islice(trainer.train_dataset, prompts)))  # a reward that fails does so now
        SCORE.write(folder, score(built, 0, folder))
    own = {"learning_rate": args.learning_rate, "zvp_alpha": args.zvp_alpha}
    own["one_server"] = bool(args.use_vllm and args.vllm_mode == "server")
    return {
        "description": (stored or {}) | description,
        "budget": [budget.kind, budget.size, budget.updates],
        "own": own,
    }


def run(
    source: Source, label: str, settings: Record, seed: int, budget: Budget, folder: Path, is_trial: bool = False
) -> Record:
    """Train one method on one seed, from its last checkpoint if it has one, then save and score it.

    A trial is scored but not saved, and stops once its reward has clearly fallen.
    """
    built = source.build(settings | {"seed": seed, "output_dir": str(folder), "run_name": folder.name})
    trainer, args, weights = built.trainer, built.trainer.args, built.trainer.reward_weights.clone()
    budget.apply(args, is_trial)
    if is_trial:
        args.save_strategy, args.eval_strategy = type(args.save_strategy)("no"), type(args.eval_strategy)("no")
        args.keep_best = args.load_best_model_at_end = args.eval_on_start = False
        trainer.add_callback(_StopIfHopeless(trainer.alarms))
    checkpoint = last_whole_checkpoint(folder, weights_only=args.save_only_model)
    trainer.add_callback(clock := Clock(checkpoint, budget.size if budget.kind == "seconds" else None))
    trainer.train(str(checkpoint) if checkpoint else None)
    if not is_trial:
        trainer.save_model()
    result = {"label": label, "seed": seed, "seconds": clock.seconds, "updates": trainer.state.global_step}
    result |= {
        "rollouts": trainer.rollouts,
        "generated_tokens": trainer.generated_tokens,
        "alarms": [*trainer.alarms.fired],
    }
    flags = {
        "stopped before its budget was spent": not budget.is_spent(trainer, clock.seconds),
        "loaded its best checkpoint, which the held-out problems chose": args.load_best_model_at_end,
    }
    trainer.reward_weights = weights  # a callback may have changed them
    if SCORING_SETTINGS & settings.keys():
        trainer.optimizer = None  # its memory is needed for a second model
        built = source.build(_common(seed, folder))
        built.trainer.sample_from(trainer.model)
        built.trainer.state = trainer.state
    return result | score(built, seed, folder) | {"flags": list(filter(flags.get, flags))}
