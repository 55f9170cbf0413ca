"""What an advantage rule is given."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Responses:
    """A micro-batch of B responses with up to T tokens, from groups of G. A reward that was `None` is NaN."""

    rewards: Tensor  # (B,) the weighted total
    group_rewards: Tensor  # (B, G) those of the response's whole group, its own among them
    group_right: Tensor  # (B, G) which of them are right
    signs: Tensor  # (B,) +1 in an all-right group, -1 in an all-wrong group, else 0
    grpo: Tensor  # (B,) TRL's advantage
    entropy: Tensor  # (B, T) of the current policy, in nats, without gradient
    mask: Tensor  # (B, T) 1 at trained tokens
    settings: Any  # the trainer's config
