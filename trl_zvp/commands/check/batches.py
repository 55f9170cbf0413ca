"""The arithmetic of a recipe's batches: the part to measure, the way back to a whole step, and the hours."""

import math
from typing import NamedTuple

# The time of sampling is scaled up from so many responses. On a CPU, more would take minutes.
TIMED_RESPONSES = {"cpu": 8, "cuda": 256}


class Batches(NamedTuple):
    """A recipe's batches and length. `budgeted` says that `max_rollouts` is what ends it."""

    micro_batch: int
    accumulation: int
    responses: int  # in a rollout batch
    group: int
    iterations: int
    updates: int
    has_rounds: bool = False
    budgeted: bool = False
    max_hours: float | None = None
    device: str = "cuda"

    @property
    def can_double(self) -> bool:
        """Whether micro-batches can be joined in pairs, with the same updates. Only a GPU gains by that."""
        return self.device != "cpu" and self.accumulation % 2 == 0 and self.responses % (2 * self.micro_batch) == 0

    def part(self, wanted: int) -> int:
        """The first number of responses from `wanted` on that makes whole groups and micro-batches, or else all."""
        unit = math.lcm(self.group, self.micro_batch * (2 if self.can_double else 1))
        return min(math.ceil(wanted / unit) * unit, self.responses)

    def step(self, seconds: dict[str, float], part: int) -> list[float]:
        """A mean step's seconds of sampling, grading and update, from those of one pass over `part` responses."""
        passes = self.micro_batch * self.accumulation / part
        fresh = passes / self.iterations
        update = fresh * seconds["scoring"] + passes * seconds["passes"] + seconds["optimizer"]
        return [fresh * seconds["sampling"], fresh * seconds["grading"], update]

    def duration(self, step: float) -> str:
        hours = self.updates * step / 3600
        if self.max_hours and self.max_hours < hours:
            steps = 3600 * self.max_hours / step
            return f"max_hours ends it after {self.max_hours:g} hours, and at most {steps:,.0f} steps."
        amount = f"{hours:,.{2 if hours < 10 else 0}f} hours for {self.updates:,} steps, without evaluation and saving."
        if self.has_rounds and self.budgeted:
            return f"about {amount} Extra rounds of sampling count against max_rollouts, so the steps may be fewer."
        if self.has_rounds:
            return f"at least {amount} This method may sample several rounds for a batch, and one was timed."
        return f"about {amount}"
