"""The heads that can stand in for TRL's, and where each serves."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trl_zvp.heads import chunked, liger
from trl_zvp.heads.one_pass import Kernel, OnePass


@dataclass(frozen=True)
class Head:
    """Without a `differentiable` form, a head gives no gradient for its weight or from the entropy."""

    description: str
    kernel: Kernel
    differentiable: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    hint: str = ""  # for the error, where it was asked for and can't be used

    def __call__(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, with_entropy: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """The `(N,)` log-probabilities of `targets` and entropies, from `(N, H)` hidden states and a `(V, H)` head."""
        if len(targets) == 0:
            # Still a function of both inputs, or other processes would wait for this one's gradients.
            nothing = (hidden @ weight[0].to(hidden.dtype)).float()
            return nothing, nothing

        device = hidden.device.type
        # The kernels want one dtype, and their backward passes run outside autocast.
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden, weight = (hidden / temperature).to(dtype), weight.to(dtype)
        with torch.autocast(device, enabled=False):
            if not torch.is_grad_enabled():
                if with_entropy:
                    return chunked.Recomputed.apply(hidden, weight, targets)
                return -self.kernel(hidden, weight, targets, False)[0], None
            if self.differentiable is not None:
                return self.differentiable(hidden, weight, targets)
            if weight.requires_grad:
                raise RuntimeError("The LM head was frozen when the trainer was built. Unfreeze it before that.")
            return OnePass.apply(hidden, weight, targets, self.kernel)


_HOPPER = ' On Hopper a trained head needs bf16 and `pip install "liger-kernel[cutedsl]"`.'
# By whether the device is a CUDA GPU, and whether the weight or the entropy needs a gradient.
HEADS = {
    (True, False): Head("one pass of Liger's Triton kernel", liger.loss_and_gradient),
    (True, True): Head("Liger's scaled cross-entropy", liger.loss_and_gradient, liger.scaled_cross_entropy, _HOPPER),
    (False, False): Head("one pass in chunked torch", chunked.loss_and_gradient),
    (False, True): Head("two passes in chunked torch", chunked.loss_and_gradient, chunked.Recomputed.apply),
}
