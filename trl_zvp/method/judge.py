"""From every function's rewards to judged groups."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trl_zvp.errors import InputError, ZVPWarning, require_choice
from trl_zvp.method.rollouts import Rollouts

KNOWN_CORRECTNESS_REWARDS = ("math_reward", "accuracy_reward", "reasoning_accuracy_reward")


class Judge:
    """Knows which of the rewards called `names` says right or wrong."""

    def __init__(self, names: Sequence[str], weights: Tensor, settings: Any) -> None:
        self._column = _correctness_column(names, settings.zvp_correctness_reward)
        self._weights, self._settings = weights, settings

    def __call__(self, rewards: Tensor, lengths: Tensor, cut_off: Tensor) -> Rollouts:
        """Takes `(groups, responses, functions)` rewards, and the `(groups, responses)` lengths and endings."""
        total = (rewards * self._weights).nansum(dim=2).masked_fill(rewards.isnan().all(dim=2), torch.nan)
        correctness = total if self._column is None else rewards[..., self._column]
        trained = lengths * ~cut_off if self._settings.mask_truncated_completions else lengths
        return Rollouts(correctness, total, lengths, trained, cut_off, self._settings.zvp_reward_threshold)


def _correctness_column(names: Sequence[str], wanted: str | None) -> int | None:
    """`None` stands for the weighted total."""
    if wanted is not None:
        require_choice("zvp_correctness_reward", wanted, names)
        if names.count(wanted) > 1:
            raise InputError(f"zvp_correctness_reward={wanted!r} names several reward functions. Rename one.")
        return names.index(wanted)
    known = [column for column, name in enumerate(names) if name in KNOWN_CORRECTNESS_REWARDS or len(names) == 1]
    if len(known) == 1:
        return known[0]
    warnings.warn(
        "Ties are judged on the weighted total of the rewards, so wrong answers that all earn a format bonus count as "
        f"right. Set zvp_correctness_reward to the one that says right or wrong: {', '.join(map(repr, names))}.",
        ZVPWarning,
        stacklevel=4,
    )
    return None
