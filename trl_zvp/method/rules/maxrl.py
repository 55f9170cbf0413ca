"""MaxRL's advantage (arXiv 2602.02710)."""

from torch import Tensor

from trl_zvp.errors import InputError
from trl_zvp.method.responses import Responses
from trl_zvp.method.rules import row_wise


@row_wise
def maxrl(batch: Responses) -> Tensor:
    """`(B,)` values of `(r - mean) / mean`, so that rare successes count most. A tie gets 0."""
    if (batch.group_rewards < 0).any():
        raise InputError("MaxRL divides by a group's mean reward, so it takes no reward below 0. Use 0 for wrong.")
    mean = batch.group_rewards.double().nanmean(dim=1)
    return ((batch.rewards - mean) / (mean + 1e-6)).nan_to_num(0.0)
