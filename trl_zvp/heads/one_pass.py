"""Log-probabilities, their gradient and the entropy from one pass through a frozen head.

With logits `z = Wx`, `p = softmax(z)` and target `y`:

    loss        = logsumexp(z) - z[y]
    hidden_grad = d loss / dx = W'p - W[y]
    H           = logsumexp(z) - p.z = loss - x.hidden_grad
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]


class OnePass(torch.autograd.Function):
    """Takes `(N, H)` hidden states, the `(V, H)` weight, `(N,)` targets and a `loss_and_gradient` kernel."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernel: Kernel) -> tuple[Tensor, Tensor]:
        loss, hidden_grad = kernel(hidden, weight, targets, True)
        assert hidden_grad is not None
        # A difference of two rounded numbers, which can fall just below 0.
        entropy = (loss - torch.linalg.vecdot(hidden.float(), hidden_grad.float())).clamp_(min=0)
        ctx.save_for_backward(hidden_grad)
        ctx.mark_non_differentiable(entropy)
        return -loss, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (hidden_grad,) = ctx.saved_tensors
        return (hidden_grad * -gradients[0][:, None]).to(hidden_grad.dtype), None, None, None
