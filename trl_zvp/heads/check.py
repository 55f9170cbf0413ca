"""Compare a path with TRL's own on a few tokens, since kernels and model code differ between machines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_zvp.heads.forward import ScoringPath
from trl_zvp.heads.packing import IGNORED

# Rounding alone moves a deep model's gradient by some percent in half precision. A fault moves it by its whole size.
_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.25
_NAMES = ("log-probabilities", "entropies", "gradients", "gradients of the head")


def path_fault(path: ScoringPath, model: Any, half_precision: bool) -> str | None:
    """What goes wrong on `path` for a routed model, or `None`. It changes no weight, gradient or random state."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        expected = _results(model, model, path)
        actual = _results(path.bind(model), model, path)
    except Exception as error:  # kernels are chosen and compiled on their first call, and each fails in its own way
        return f"its check failed ({type(error).__name__}: {error})"
    finally:
        for module, training in modes.items():
            module.training = training
    for name, ours, theirs in zip(_NAMES, actual, expected, strict=False):
        gap, size = float((ours - theirs).norm()), float(theirs.norm())
        if not gap <= (_HALF_TOLERANCE if half_precision else _TOLERANCE) * size + 1e-6:
            return f"its {name} differ from TRL's by {gap / max(size, 1e-30):.0%}"
    return None


@torch.enable_grad()
def _results(call: Callable[..., Any], model: Any, path: ScoringPath) -> list[Tensor]:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    # Two responses to one prompt, and one to a shorter prompt.
    mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3, [0] * 2 + [1] * 5 + [0]], device=model.device)
    ids = (torch.arange(24, device=model.device).view(3, 8) * 7 + 300) % model.config.get_text_config().vocab_size
    ids[1, :4] = ids[0, :4]
    labels = ids.masked_fill(mask == 0, IGNORED)
    labels[:, :4] = IGNORED
    # One offset for all embeddings has a gradient that doesn't depend on the layout of the tokens.
    offset = torch.zeros(embeddings.weight.size(1), device=model.device, requires_grad=True)
    with embeddings.register_forward_hook(lambda _, __, output: output + offset.to(output)):
        output = call(input_ids=ids, attention_mask=mask, labels=labels, fused_lm_head=True)
    loss, inputs = output.log_probs.sum(), [offset]
    if path.head is not None and path.head.differentiable is not None:
        loss = loss + output.entropy.sum()
        inputs += [head.weight] if head.weight.requires_grad else []
    with torch.autocast(model.device.type, enabled=False):
        gradients = torch.autograd.grad(loss, inputs)
    return [x.detach().float() for x in (output.log_probs, output.entropy, *gradients)]
