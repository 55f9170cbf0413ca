"""Log-probabilities, their gradient and the entropy from one pass through a frozen head.

With logits `z = Wx`, `p = softmax(z)` and target `y`:

    loss  = logsumexp(z) - z[y]
    slope = d loss / dx = W'p - W[y]
    H     = logsumexp(z) - p.z = loss - x.slope
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Any]]


class OnePass(torch.autograd.Function):
    """Takes `(N, H)` hidden states, the `(V, H)` weight, `(N,)` targets and a `loss_and_slope` kernel."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernel: Kernel) -> tuple[Tensor, Tensor]:
        loss, slope = kernel(hidden, weight, targets, True)
        # A difference of two rounded numbers, which can fall just below 0.
        entropy = (loss - torch.linalg.vecdot(hidden.float(), slope.float())).clamp_(min=0)
        ctx.save_for_backward(slope)
        ctx.mark_non_differentiable(entropy)
        return -loss, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (slope,) = ctx.saved_tensors
        return (slope * -gradients[0][:, None]).to(slope.dtype), None, None, None
