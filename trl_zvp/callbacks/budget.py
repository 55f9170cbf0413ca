"""Keep a run's length and its learning-rate schedule in step with a budget of rollouts or of hours."""

import time
from collections.abc import Callable
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback, TrainerControl, TrainerState

OPEN_ENDED = 10**7  # the `max_steps` of a run that only time will end


def unwrapped(scheduler: Any) -> Any:
    return getattr(scheduler, "scheduler", scheduler)  # accelerate may have wrapped it


class ScheduleFollowsBudget(TrainerCallback):
    """Moves the schedule ahead when updates cost more rollouts than GRPO's do.

    Args:
        spent: Gives the share of the budget that the updates so far have used.
    """

    def __init__(self, spent: Callable[[], float]) -> None:
        self._spent = spent

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, lr_scheduler: Any, **_: Any) -> None:
        scheduler = unwrapped(lr_scheduler)
        for _step in range(scheduler.last_epoch, int(self._spent() * args.max_steps + 1e-9)):
            scheduler.step()


class Deadline(TrainerCallback):
    """Ends training within `max_hours`, evaluations and checkpoints included, and spreads the schedule over them.

    `state.max_steps` follows the number of updates that the time will allow, so rewards and callbacks that go by the
    share of training that is done keep working.
    """

    def __init__(self) -> None:
        self.seconds = 0.0  # of all calls of `train`

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._tick, self._longest, self._start = time.monotonic(), 0.0, (self.seconds, state.global_step)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, lr_scheduler: Any, **_: Any) -> None:
        if args.max_hours is None:
            return
        before, self._tick = self._tick, time.monotonic()
        (taken,) = broadcast_object_list([self._tick - before])  # all processes must stop at the same update
        self.seconds, self._longest = self.seconds + taken, max(self._longest, taken)
        # The longest wait so far for an update held an evaluation or a checkpoint, and the run ends with those.
        usable = max(3600 * args.max_hours - self._longest, 1e-9)
        pace = (self.seconds - self._start[0]) / (state.global_step - self._start[1])
        state.max_steps = min(args.max_steps, state.global_step + max(int((usable - self.seconds) / pace), 0))
        if (place := self._place(args, state, usable)) > unwrapped(lr_scheduler).last_epoch:
            unwrapped(lr_scheduler).last_epoch = place - 1
            unwrapped(lr_scheduler).step()
        if state.global_step >= state.max_steps:
            control.should_training_stop = control.should_log = True
            control.should_save |= args.save_strategy == "steps"
            control.should_evaluate |= args.eval_strategy == "steps"

    def resume(self, stored: dict[str, Any], args: Any, state: TrainerState, scheduler: Any) -> None:
        """With more hours than before, the run is at an earlier point of its schedule."""
        self.seconds = stored.get("seconds", 0.0)
        if args.max_hours and args.max_hours > (stored.get("max_hours") or args.max_hours):
            unwrapped(scheduler).last_epoch = self._place(args, state, 3600 * args.max_hours)

    def _place(self, args: Any, state: TrainerState, seconds: float) -> int:
        """In the schedule. A warm-up that is given in updates takes just so many."""
        in_warm_up = args.warmup_steps >= 1 and state.global_step < args.warmup_steps
        return max(state.global_step, 0 if in_warm_up else int(min(self.seconds / seconds, 1) * args.max_steps))
