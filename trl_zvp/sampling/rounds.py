"""Fill a batch, round after round."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trl_zvp.errors import SamplingLimitError
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.sampling.prompts.in_turn import InTurn


class BudgetSpent(Exception):
    """Ends training from inside a step. Its arguments are the rounds of the batch that the budget cut short."""


@dataclass(frozen=True)
class Rounds:
    """Combines a choice of prompts with a treatment of ties."""

    prompts: InTurn
    admit: Callable[[Tensor, bool], Tensor]
    settings: Any

    def fill(self, roll_out: Callable[[list[Any]], Rollouts], spent: int) -> tuple[Rollouts, Tensor, dict[str, float]]:
        """All groups that were sampled, the indices of those to train on, and metrics. `spent` counts rollouts."""
        settings, group = self.settings, self.settings.num_generations
        batch = missing = settings.generation_batch_size // group
        # Every process must get as many responses.
        unit = settings.world_size // math.gcd(settings.world_size, group)
        left = math.inf if settings.max_rollouts is None else (settings.max_rollouts - spent) // (unit * group) * unit
        rounds: list[Rollouts] = []
        tied_share = 0.0
        while left > 0:
            size = int(min(unit * math.ceil(self.prompts.round_size(missing, batch, tied_share) / unit), left))
            rows, examples = map(list, zip(*(self.prompts.next_row() for _ in range(size)), strict=True))
            rounds.append(roll_out(examples))
            self.prompts.note_round(rows, rounds[-1])
            left -= size
            sampled = Rollouts.join(rounds)
            kept = self.admit(sampled.kinds, len(rounds) >= settings.fill_after_rounds or not left)[:batch]
            missing, tied_share = batch - len(kept), sampled.tied_share
            if not missing:
                return sampled, kept, {"sampling/rounds": len(rounds), **self.prompts.note_batch(sampled)}
            if left and len(rounds) == settings.max_sampling_rounds:
                raise SamplingLimitError(
                    f"After {len(rounds)} rounds the batch has {len(kept)} of its {batch} mixed groups: "
                    f"{tied_share:.1%} of {len(sampled)} groups tied ({sampled.share(GroupKind.ALL_RIGHT):.1%} all "
                    f"right, {sampled.share(GroupKind.ALL_WRONG):.1%} all wrong) and "
                    f"{sampled.share(GroupKind.UNSCORED):.1%} had no rewards. The run is saved as a checkpoint in "
                    f"{settings.output_dir}. Check the grader, use data that the model sometimes solves, or raise "
                    "max_sampling_rounds."
                )
        raise BudgetSpent(*rounds)
