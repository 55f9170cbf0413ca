"""Advantage rules of our own that the study tries against the published ones."""

import torch
from torch import Tensor

from trl_zvp.method.responses import Responses
from trl_zvp.method.rules.maxrl import maxrl
from trl_zvp.method.rules.zvp import zvp_advantages


def _mean_entropy(batch: Responses) -> Tensor:
    return (batch.entropy * batch.mask).sum(dim=1) / batch.mask.sum(dim=1).clamp(min=1)


def maxrl_zvp(batch: Responses) -> Tensor:
    """MaxRL in mixed groups, and RL-ZVP in tied ones."""
    return maxrl(batch)[:, None] + zvp_advantages(batch.entropy, batch.mask, batch.signs)


def right_only(batch: Responses) -> Tensor:
    """A group's right responses share one weight, and wrong ones get nothing."""
    return batch.rewards / batch.group_rewards.mean(dim=1).clamp(min=1e-6)


def fork_credit(batch: Responses) -> Tensor:
    """RL-ZVP, with GRPO's advantage spread over a response's tokens in proportion to their entropy."""
    weights = batch.entropy / _mean_entropy(batch)[:, None].clamp(min=1e-6)
    return batch.grpo[:, None] * weights + zvp_advantages(batch.entropy, batch.mask, batch.signs)


def confident_ties(batch: Responses) -> Tensor:
    """Among the micro-batch's responses from tied groups, those of lower mean entropy are preferred."""
    tied, entropy = batch.signs != 0, _mean_entropy(batch)
    if tied.sum() < 2:
        return batch.grpo
    return torch.where(tied, 0.3 * (entropy[tied].mean() - entropy) / (entropy[tied].std() + 1e-6), batch.grpo)
