"""One budget for a run, of rollouts or of time, and the learning-rate schedule that follows it."""

import math
import time
from collections.abc import Callable

from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import broadcast_object_list
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState

from trl_zvp.config import MonitoredGRPOConfig

OPEN_ENDED = 10**7  # the `max_steps` of a run that only time will end
# The rate at a schedule's very end is 0. So a finished run that is extended goes on at the rate of this point.
_LATE = 0.9


class Budget(TrainerCallback):
    """Ends training when a budget is spent, and keeps the schedule at the share of it that is gone.

    In a timed run, `state.max_steps` follows the number of updates that the time will allow, so rewards and callbacks
    that go by the share of training that is done keep working.

    Attributes:
        seconds: On the clock, over all calls of `train` that one run takes.
        update_seconds: Those of them in sampling, grading and updates, without evaluations and checkpoints.
        max_update_seconds: Stop after the update that reaches so many.
        highest_rate: The most that the rest of an extended run may use, if the schedule would give it more.
    """

    def __init__(self, share_of_rollouts: Callable[[], float]) -> None:
        self._share_of_rollouts = share_of_rollouts
        self.max_update_seconds: float | None = None
        self.restart()

    def restart(self, seconds: float = 0.0, update_seconds: float = 0.0) -> None:
        self.seconds, self.update_seconds = seconds, update_seconds
        self.highest_rate = math.inf
        self._step_began: float | None = None

    def resume(self, args: MonitoredGRPOConfig, state: TrainerState, scheduler: LRScheduler, more_hours: bool) -> None:
        """A schedule is spread over the whole run, so a longer run is at an earlier point of it, with a higher rate."""
        schedule = _schedule(scheduler)
        if schedule is None:
            return
        if more_hours and args.max_hours:
            schedule.last_epoch = _place(args, state.global_step, self.seconds / (3600 * args.max_hours))
        stored = float(schedule.get_last_lr()[0])
        if _rate(schedule, schedule.last_epoch) > stored * (1 + 1e-6):
            self.highest_rate = max(stored, _rate(schedule, int(_LATE * state.max_steps)))
            self._move(schedule, schedule.last_epoch)

    def on_train_begin(self, args: MonitoredGRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        self._tick = time.monotonic()
        self._longest = 0.0
        self._seconds_before, self._steps_before = self.seconds, state.global_step

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._step_began = time.perf_counter()

    def on_step_end(
        self,
        args: MonitoredGRPOConfig,
        state: TrainerState,
        control: TrainerControl,
        lr_scheduler: LRScheduler,
        **_: object,
    ) -> None:
        self._end_step()
        share = 0.0
        if args.max_hours is not None:
            share = self._keep_to_the_hours(args.max_hours, args, state)
        if self.max_update_seconds is not None:
            share = self.update_seconds / self.max_update_seconds
            state.max_steps = math.ceil(state.global_step / min(share, 1))
        if state.global_step >= state.max_steps:
            control.should_training_stop = True
            control.should_log |= args.max_hours is not None
            control.should_save |= args.save_strategy == "steps"
            control.should_evaluate |= args.eval_strategy == "steps" and args.max_hours is not None
        if (schedule := _schedule(lr_scheduler)) is not None:
            by_rollouts = int(self._share_of_rollouts() * args.max_steps + 1e-9)
            by_time = _place(args, state.global_step, share) if share else 0
            place = max(schedule.last_epoch, by_rollouts, by_time)
            if place > schedule.last_epoch or self.highest_rate < math.inf:
                self._move(schedule, place)

    def on_train_end(self, *_: object, **__: object) -> None:
        self._end_step()  # a budget of rollouts can end within a step

    def _end_step(self) -> None:
        if self._step_began is not None:
            self.update_seconds += time.perf_counter() - self._step_began
        self._step_began = None

    def _keep_to_the_hours(self, hours: float, args: MonitoredGRPOConfig, state: TrainerState) -> float:
        """Plan as many updates as fit, and give the share of the time that is gone."""
        before, self._tick = self._tick, time.monotonic()
        (taken,) = broadcast_object_list([self._tick - before])  # all processes must stop at the same update
        self.seconds += taken
        self._longest = max(self._longest, taken)
        # The longest wait so far for an update held an evaluation or a checkpoint, and the run ends with those.
        usable = max(3600 * hours - self._longest, 1e-9)
        pace = (self.seconds - self._seconds_before) / (state.global_step - self._steps_before)
        state.max_steps = min(args.max_steps, state.global_step + max(int((usable - self.seconds) / pace), 0))
        return self.seconds / usable

    def _move(self, schedule: LambdaLR, place: int) -> None:
        """Set the rates for the next update. All parameter groups are lowered in the proportion of the first."""
        schedule.last_epoch = place
        planned = _rate(schedule, place)
        scale = self.highest_rate / planned if planned > self.highest_rate else 1.0
        rates = [scale * _rate(schedule, place, group) for group in range(len(schedule.base_lrs))]
        for group, rate in zip(schedule.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        schedule.get_last_lr()[:] = rates


def _schedule(scheduler: LRScheduler) -> LambdaLR | None:
    """Every schedule that the Trainer names is a function of the step. A scheduler with a state is left to itself."""
    inner = scheduler.scheduler if isinstance(scheduler, AcceleratedScheduler) else scheduler
    return inner if isinstance(inner, LambdaLR) else None


def _rate(schedule: LambdaLR, place: int, group: int = 0) -> float:
    return float(schedule.base_lrs[group] * schedule.lr_lambdas[group](place))


def _place(args: MonitoredGRPOConfig, step: int, share: float) -> int:
    """In the schedule, when this share of the time is gone. A warm-up that is given in updates takes just so many."""
    if args.max_hours and args.warmup_steps >= 1 and step < args.warmup_steps:
        return step
    return max(step, int(min(share, 1) * args.max_steps))
