"""Keep the learning-rate schedule in step with a rollout budget."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class ScheduleFollowsBudget(TrainerCallback):
    """Moves the schedule ahead when updates cost more rollouts than GRPO's do.

    Args:
        spent: Gives the share of the budget that the updates so far have used.
    """

    def __init__(self, spent: Callable[[], float]) -> None:
        self._spent = spent

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, lr_scheduler: LRScheduler, **_: Any
    ) -> None:
        scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)  # accelerate may have wrapped it
        for _step in range(scheduler.last_epoch, int(self._spent() * state.max_steps + 1e-9)):
            scheduler.step()
