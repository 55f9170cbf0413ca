"""What happens to tied groups. `trl_zvp.choices` names the functions.

Each takes the `(groups,)` kinds rolled out for a batch so far, and whether the rounds for filling it are used up. It
returns the indices of the groups that may be trained on, best first. Too few of them bring another round.
"""

from torch import Tensor, arange

from trl_zvp.method.groups import GroupKind


def train(kinds: Tensor, last_round: bool) -> Tensor:
    """Every group."""
    return arange(len(kinds))


def drop(kinds: Tensor, last_round: bool) -> Tensor:
    """Mixed groups only: dynamic sampling (DAPO, arXiv 2503.14476)."""
    return (kinds == GroupKind.MIXED).nonzero().flatten()


def fill(kinds: Tensor, last_round: bool) -> Tensor:
    """Mixed groups, and after the last round also tied ones, then those without rewards."""
    rank = (kinds != GroupKind.MIXED).int() + (kinds == GroupKind.UNSCORED)
    return rank.argsort(stable=True) if last_round else drop(kinds, last_round)
