"""NGRPO's calibrated advantage (arXiv 2509.18851)."""

import torch

from trl_zvp.method.responses import Responses
from trl_zvp.method.rules import row_wise


@row_wise
def ngrpo(batch: Responses) -> torch.Tensor:
    """`(B,)` z-scores within the group and one imagined response that has the top reward.

    The top is the group's best if a response is right, so that no scale of rewards can penalise an all-right group.
    Otherwise it is 1, or the group's best if that is higher.
    """
    best = batch.group_rewards.nan_to_num(-torch.inf).amax(dim=1)
    top = torch.where(batch.group_right.any(dim=1), best, best.clamp(min=1))
    rewards = torch.cat([batch.group_rewards, top[:, None]], dim=1).double()
    mean = rewards.nanmean(dim=1)
    deviation = ((rewards - mean[:, None]).square().nansum(dim=1) / (~batch.group_rewards.isnan()).sum(dim=1)).sqrt()
    return ((batch.rewards - mean) / (deviation + 1e-6)).nan_to_num(0.0)
