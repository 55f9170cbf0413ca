"""Curves that update in a notebook while training runs."""

import html
import time
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments


class LiveCurves(TrainerCallback):
    """Plots reward, the share of all-wrong groups and length. Give one instance to several trainers to overlay them.

    Args:
        seconds: The least time between two drawings.
    """

    def __init__(self, seconds: float = 2.0) -> None:
        self._seconds, self._drawn_at = seconds, -float("inf")
        self._runs: dict[str, list[list[dict[str, Any]]]] = {}
        self._display: Any = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self._runs[args.run_name or args.output_dir] = [state.log_history]
        self._display = None  # draw below the cell that is running now

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if time.monotonic() - self._drawn_at >= self._seconds:
            self._draw(state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self._draw(state)

    def _draw(self, state: TrainerState) -> None:
        from IPython.display import HTML, Image, display

        from trl_zvp.callbacks.curves import ALL_WRONG, RESPONSE_LENGTH, REWARD, draw, legend

        if state.is_world_process_zero and (image := draw(self._runs, [REWARD, ALL_WRONG, RESPONSE_LENGTH])):
            if self._display is None:
                self._display = display(Image(image), display_id=True)
                if keys := [f"{label} {name}" for _, label, name in legend(list(self._runs)) if label != name]:
                    display(HTML("<br>".join(map(html.escape, keys))))
            else:
                self._display.update(Image(image))
            self._drawn_at = time.monotonic()
