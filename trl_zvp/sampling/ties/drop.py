"""Dynamic sampling (DAPO, arXiv 2503.14476)."""

from torch import Tensor

from trl_zvp.method.groups import GroupKind


def drop(kinds: Tensor, last_round: bool) -> Tensor:
    """Mixed groups only."""
    return (kinds == GroupKind.MIXED).nonzero().flatten()
