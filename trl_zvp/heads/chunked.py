"""Heads in plain torch that hold the logits of a few tokens at a time.

Every function takes `(N, H)` hidden states that are already divided by the temperature, a `(V, H)` weight of the same
dtype, and `(N,)` targets. Buffers are reused, because on a CPU fresh memory pages cost more than the arithmetic.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

# Fewer tokens would spend their time on reading the weight again.
CHUNK_TOKENS = 256


def _shifted_logits(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows, and its float32 logits less their maximum. The next chunk overwrites them."""
    products = hidden.new_empty(min(len(hidden), CHUNK_TOKENS), len(weight))
    floats = products if products.dtype == torch.float32 else torch.empty_like(products, dtype=torch.float32)
    for start in range(0, len(hidden), CHUNK_TOKENS):
        rows = slice(start, start + CHUNK_TOKENS)
        size = len(hidden[rows])
        logits = floats[:size].copy_(torch.mm(hidden[rows], weight.T, out=products[:size]))
        yield rows, logits.sub_(logits.amax(dim=1, keepdim=True))


def loss_and_gradient(
    hidden: Tensor, weight: Tensor, targets: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """The `(N,)` cross-entropy, and its `(N, H)` gradient for the hidden states. One matrix product gives each."""
    loss, hidden_grad = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
    for rows, logits in _shifted_logits(hidden, weight):
        wanted = targets[rows, None]
        chosen = logits.gather(1, wanted)
        total = logits.exp_().sum(dim=1, keepdim=True)
        loss[rows] = (total.log() - chosen)[:, 0]
        if with_gradient:
            errors = logits.div_(total).scatter_add_(1, wanted, -torch.ones_like(total))
            torch.mm(errors.to(weight.dtype), weight, out=hidden_grad[rows])
    return loss, hidden_grad if with_gradient else None


class Recomputed(torch.autograd.Function):
    """Log-probabilities and entropy, both differentiable for both inputs. The backward pass takes the logits anew."""

    @staticmethod
    def forward(ctx: FunctionCtx, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        log_probs, entropy, log_totals = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        spare = log_probs.new_empty(min(len(hidden), CHUNK_TOKENS), len(weight))
        for rows, logits in _shifted_logits(hidden, weight):
            odds = torch.exp(logits, out=spare[: len(logits)])
            total = odds.sum(dim=1)
            log_totals[rows] = total.log()
            log_probs[rows] = logits.gather(1, targets[rows, None])[:, 0] - log_totals[rows]
            entropy[rows] = log_totals[rows] - odds.mul_(logits).sum(dim=1) / total
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, targets, entropy, log_totals)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, targets, entropy, log_totals = ctx.saved_tensors
        of_log_probs, of_entropy = gradients
        of_log_probs = torch.zeros_like(entropy) if of_log_probs is None else of_log_probs
        of_hidden = torch.empty_like(hidden)
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, logits in _shifted_logits(hidden, weight):
            log_p, upstream = logits.sub_(log_totals[rows, None]), of_log_probs[rows, None]
            # d log p[y] / dz = onehot(y) - p, and dH / dz = -p * (log p + H).
            scale = upstream
            if of_entropy is not None:
                scale = upstream + of_entropy[rows, None] * (log_p + entropy[rows, None])
            of_logits = log_p.exp_().mul_(-scale).scatter_add_(1, targets[rows, None], upstream)
            torch.mm(of_logits.to(weight.dtype), weight, out=of_hidden[rows])
            if of_weight is not None:
                of_weight.addmm_(of_logits.T, hidden[rows].float())
        return of_hidden, of_weight, None
