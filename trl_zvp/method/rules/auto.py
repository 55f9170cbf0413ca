"""This package's own rule, which reinforces right responses and leaves wrong ones alone. docs/study.md tests it."""

import torch
from torch import Tensor

from trl_zvp.method.responses import Responses
from trl_zvp.method.rules import row_wise


@row_wise
def auto(batch: Responses) -> Tensor:
    """`(B,)`: with rewards of 0 and 1, `r / mean(r)`, and 0 in an all-wrong group.

    GRPO's advantage is the sum of two parts: its mean over the group's responses with the same verdict, and the
    response's distance from that mean. Only the first is replaced, so other rewards still rank the right responses, and
    the wrong ones.
    """
    right, wrong = batch.group_verdicts > 0, batch.group_verdicts < 0
    # In float64 a mean of equal values is exact, so that wrong responses get exactly 0 and are skipped.
    of_right, of_wrong = ((batch.group_grpo.double() * side).sum(dim=1) / side.sum(dim=1) for side in (right, wrong))
    share = right.sum(dim=1) / (right | wrong).sum(dim=1)
    own = batch.grpo + torch.where(batch.verdicts > 0, 1 / share - of_right, -of_wrong)
    is_outweighed = of_right <= of_wrong  # the other rewards prefer the wrong responses
    return torch.where((batch.verdicts == 0) | is_outweighed, batch.grpo, own)
