"""What all runs of a comparison get the same amount of."""

import math
from typing import NamedTuple

from trl_zvp.errors import InputError
from trl_zvp.trainers.composed import ComposedTrainer

_UNBOUNDED = 10**9  # updates, where the budget is of seconds


class RunLength(NamedTuple):
    """So many `rollouts`, `updates`, `seconds` of updates, or `hours` of everything. A size of 0 is the recipe's."""

    kind: str
    size: float
    updates: int = 0  # the recipe's own length

    def settled(self, trainer: ComposedTrainer) -> "RunLength":
        """With the size that the recipe's length gives when no group is dropped."""
        args, updates = trainer.args, trainer.planned_updates
        if args.max_hours and not self.size:
            raise InputError("compare doesn't go by max_hours. Give --budget seconds and --budget_size instead.")
        own = updates if self.kind == "updates" else args.max_rollouts or args.rollouts_in(updates)
        return RunLength(self.kind, self.size or own, updates)

    def apply(self, trainer: ComposedTrainer, is_trial: bool = False) -> None:
        """Set the length of a run. Where that is far from the recipe's, the warm-up keeps its share of it."""
        args = trainer.args
        warm_up = min(args.get_warmup_steps(self.updates) / self.updates, 0.5 if is_trial else 1)
        args.max_steps, args.max_rollouts, args.max_hours = -1, None, None
        if is_trial:
            args.warmup_steps = warm_up
        if self.kind == "updates":
            args.max_steps = math.ceil(self.size)
        elif self.kind == "rollouts":
            args.max_rollouts = max(int(self.size), args.rollouts_in(1) if is_trial else 0)
            args.apply_rollout_budget()
        elif self.kind == "seconds":
            args.warmup_steps, args.max_steps = int(warm_up * _UNBOUNDED), _UNBOUNDED
            trainer.budget.max_update_seconds = self.size
        else:
            args.max_hours = self.size

    def is_spent(self, trainer: ComposedTrainer) -> bool:
        by_rollouts = self.kind == "rollouts" and self.size - trainer.rollouts < trainer.args.generation_batch_size
        return by_rollouts or trainer.state.global_step >= trainer.state.max_steps
