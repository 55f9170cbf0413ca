"""Liger's kernels, behind the signatures of `chunked`. Liger is imported on first use: it installs on Linux only."""

import torch
from torch import Tensor

# Liger's own chunks are a few tokens for a large vocabulary, which starves the matrix products.
CHUNK_TOKENS = 1024


def loss_and_gradient(
    hidden: Tensor, weight: Tensor, targets: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Liger's Triton fused linear cross-entropy. Its autograd wrapper would hide the gradient."""
    from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward

    losses, hidden_grads = [], []
    for x, y in zip(hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True):
        # Triton launches on the current device, which `device_map` may not have given the head.
        with torch.cuda.device_of(x):
            loss, _, _, _, hidden_grad, *_ = fused_linear_cross_entropy_forward(
                x,
                weight,
                y,
                reduction="none",
                compute_gradients=with_gradient,
                weight_requires_grad=False,
                chunk_mem_const=len(weight),
            )
        losses.append(loss)
        hidden_grads.append(hidden_grad)
    return torch.cat(losses), torch.cat(hidden_grads) if with_gradient else None


def scaled_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Differentiable for both inputs."""
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    loss, entropy = LigerFusedLinearScaledCrossEntropyFunction.apply(
        hidden, weight, targets, 1.0, -100, 1, True, None, torch.float32
    )
    return -loss, entropy
