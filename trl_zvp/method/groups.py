"""Which groups tie, and on which side. Every trainer and the probe share this definition."""

from enum import IntEnum

import torch


class GroupKind(IntEnum):
    """What the correctness rewards of one prompt's responses have in common."""

    ALL_RIGHT = 0
    ALL_WRONG = 1
    MIXED = 2
    UNSCORED = 3  # fewer than two responses have a reward, so nothing can tie or differ
    UNDECIDED = 4  # a tie that can't be called right or wrong without a threshold

    @property
    def label(self) -> str:
        """The name used in metrics and tables."""
        return self.name.lower()


def same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Equal but for a few units in the last place of float32, in which TRL holds rewards."""
    return torch.isclose(a, b, rtol=1e-6, atol=1e-7)


def is_right(rewards: torch.Tensor, threshold: float = 0.0) -> torch.Tensor:
    """Whether each reward is above `threshold` by more than float noise. NaN is not."""
    return (rewards > threshold) & ~same(rewards, torch.full_like(rewards, threshold))


def classify_groups(rewards: torch.Tensor, threshold: float = 0.0) -> torch.Tensor:
    """Give each group its `GroupKind`.

    Args:
        rewards: `(groups, responses)` correctness rewards, NaN where the grader gave `None`.
        threshold: A tied reward above it is right.

    Returns:
        `(groups,)` integers.
    """
    missing = rewards.isnan()
    highest = rewards.masked_fill(missing, -torch.inf).amax(dim=1)
    lowest = rewards.masked_fill(missing, torch.inf).amin(dim=1)
    side = torch.where(is_right(lowest, threshold), GroupKind.ALL_RIGHT, GroupKind.ALL_WRONG)
    kinds = torch.where(same(highest, lowest), side, GroupKind.MIXED)
    return kinds.masked_fill((~missing).sum(dim=1) < 2, GroupKind.UNSCORED)


def group_signs(rewards: torch.Tensor, threshold: float = 0.0) -> torch.Tensor:
    """+1 for each response of an all-right group, -1 of an all-wrong group, else 0.

    Takes the arguments of `classify_groups` and returns `(groups, responses)`. A response without a reward gets 0,
    because a grader's failure is not a wrong answer.
    """
    kinds = classify_groups(rewards, threshold)[:, None]
    return ((kinds == GroupKind.ALL_RIGHT).long() - (kinds == GroupKind.ALL_WRONG).long()) * ~rewards.isnan()
