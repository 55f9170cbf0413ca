"""Train on right responses only. Our evidence for it comes from tiny models alone: see docs/study.md."""

from torch import Tensor

from trl_zvp.errors import InputError
from trl_zvp.method.responses import Responses
from trl_zvp.method.rules import row_wise


@row_wise
def right_only(batch: Responses) -> Tensor:
    """`(B,)` values of `r / mean`: a group's right responses share one weight, and wrong ones get nothing."""
    if (batch.group_rewards < 0).any():
        raise InputError("right_only divides by a group's mean reward, so it takes no reward below 0. Use 0 for wrong.")
    return (batch.rewards / batch.group_rewards.nanmean(dim=1).clamp(min=1e-6)).nan_to_num(0.0)
