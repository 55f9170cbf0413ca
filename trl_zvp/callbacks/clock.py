"""The seconds that updates take, across interruptions, and a budget of them."""

import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trl_zvp.store.files import CLOCK


class Clock(TrainerCallback):
    """Counts sampling, grading and updates, but not loading, saving or evaluation.

    Args:
        checkpoint: Where training resumes.
        budget: Stop after the update that reaches this many seconds. The schedule of rates is spread over them.
    """

    def __init__(self, checkpoint: Path | None, budget: float | None = None) -> None:
        self.seconds = CLOCK.read(checkpoint)["seconds"] if checkpoint and CLOCK.exists(checkpoint) else 0.0
        self._budget, self._started = budget, None

    def _tick(self, running: bool) -> None:
        now = time.perf_counter()
        self.seconds += now - (self._started or now)
        self._started = now if running else None  # type: ignore[assignment]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._tick(True)

    def on_step_end(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any) -> None:
        self._tick(False)
        if self._budget is not None:
            scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)  # accelerate may have wrapped it
            scheduler.last_epoch = int(min(self.seconds / self._budget, 1) * state.max_steps) - 1
            scheduler.step()
            control.should_training_stop |= self.seconds >= self._budget

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            CLOCK.write(Path(args.output_dir, f"checkpoint-{state.global_step}"), {"seconds": self.seconds})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._tick(False)  # a rollout budget can end within a step
