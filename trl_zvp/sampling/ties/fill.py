"""Dynamic sampling at a bounded cost."""

from torch import Tensor

from trl_zvp.method.groups import GroupKind
from trl_zvp.sampling.ties.drop import drop


def fill(kinds: Tensor, last_round: bool) -> Tensor:
    """Mixed groups, and after the last round also tied ones, then those without rewards."""
    rank = (kinds != GroupKind.MIXED).int() + (kinds == GroupKind.UNSCORED)
    return rank.argsort(stable=True) if last_round else drop(kinds, last_round)
