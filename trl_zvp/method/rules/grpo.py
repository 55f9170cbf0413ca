"""GRPO (arXiv 2402.03300)."""

from torch import Tensor

from trl_zvp.method.responses import Responses
from trl_zvp.method.rules import row_wise


@row_wise
def grpo(batch: Responses) -> Tensor:
    """TRL's own advantage, so that `scale_rewards` and its other options apply."""
    return batch.grpo
