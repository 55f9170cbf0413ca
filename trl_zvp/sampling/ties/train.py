"""Train on tied groups."""

import torch


def train(kinds: torch.Tensor, last_round: bool) -> torch.Tensor:
    """Every group."""
    return torch.arange(len(kinds))
