"""Find the reward that says right or wrong among a trainer's rewards."""

import warnings
from collections.abc import Sequence

import torch

from trl_zvp.errors import InputError, ZVPWarning, require_choice

KNOWN_CORRECTNESS_REWARDS = ("math_reward", "accuracy_reward", "reasoning_accuracy_reward")


def find_correctness_column(names: Sequence[str], wanted: str | None) -> int | None:
    """The index of the correctness reward among `names`, or `None` for the weighted total."""
    if wanted is not None:
        require_choice("zvp_correctness_reward", wanted, names)
        if names.count(wanted) > 1:
            raise InputError(f"zvp_correctness_reward={wanted!r} names several reward functions. Rename one.")
        return names.index(wanted)
    if len(names) == 1:
        return 0
    known = [column for column, name in enumerate(names) if name in KNOWN_CORRECTNESS_REWARDS]
    if len(known) == 1:
        return known[0]
    warnings.warn(
        "Ties are judged on the weighted total of the rewards, so wrong answers that all earn a format bonus count as "
        f"right. Set zvp_correctness_reward to the one that says right or wrong: {', '.join(map(repr, names))}.",
        ZVPWarning,
        stacklevel=3,
    )
    return None


def weighted_total(rewards: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`(N, functions)` rewards to `(N,)` totals, NaN where every function gave `None`."""
    return (rewards * weights).nansum(dim=1).masked_fill(rewards.isnan().all(dim=1), torch.nan)
