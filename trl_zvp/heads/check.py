"""Compare a path with TRL's own on a few tokens of the whole model, since model code differs between machines."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from trl_zvp.heads.attention import chosen_kernels
from trl_zvp.heads.forward import ScoringPath
from trl_zvp.heads.packing import IGNORED
from trl_zvp.patching import patched

ValuePairs = list[tuple[str, Tensor, Tensor]]  # a name, our values and the right ones

_TOLERANCE = 0.01  # relative. In bf16 a right kernel alone stays within 0.4%
# In bf16, rounding alone moved SmolLM2's by up to 0.6%, 2% and 18%. So this finds only a wrong layout or formula, and
# `kernel_check` finds the subtle faults.
_HALF_TOLERANCES = {"log-probabilities": 0.03, "entropies": 0.1, "gradients": 0.25, "gradients of the head": 0.25}


def first_fault(
    compare: Callable[[], ValuePairs], source: str, tolerances: dict[str, float] | None = None
) -> str | None:
    """The error that `compare` raises, or its first values that differ from those of `source`."""
    try:
        with torch.enable_grad():
            comparison = compare()
    except Exception as error:  # kernels are chosen and compiled on their first call, and each fails in its own way
        return f"its check failed ({type(error).__name__}: {error})"
    for name, ours, right in comparison:
        tolerance = tolerances[name] if tolerances else _TOLERANCE
        gap, size = (float(x.detach().norm()) for x in (ours.float() - right.float(), right.float()))
        if not gap <= tolerance * size + 1e-6:
            return f"its {name} differ from {source} by {gap / max(size, 1e-30):.1%}"
    return None


def path_fault(path: ScoringPath, model: PreTrainedModel, half_precision: bool) -> str | None:
    """What goes wrong on `path` for a routed model, or `None`. It changes no weight, gradient or random state."""

    def compare() -> ValuePairs:
        expected, actual = _results(model, model, path), _results(path.bind(model), model, path)
        return list(zip(_HALF_TOLERANCES, actual, expected, strict=False))

    with patched(*model.modules(), training=False):
        return first_fault(compare, "TRL's", _HALF_TOLERANCES if half_precision else None)


@contextmanager
def runnable_on_cpu(model: PreTrainedModel) -> Iterator[None]:
    """Set aside an attention kernel that the model will have on its GPU, and that a CPU lacks."""
    config = model.config.get_text_config()
    with ExitStack() as stack:
        if chosen_kernels():
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if config._attn_implementation not in ("sdpa", "eager"):
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "eager"
        yield


def _results(call: Callable[..., FusedCausalLMOutput], model: PreTrainedModel, path: ScoringPath) -> list[Tensor]:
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
        if head.weight.requires_grad:
            inputs.append(head.weight)
    with torch.autocast(model.device.type, enabled=False):
        gradients = torch.autograd.grad(loss, inputs)
    return [x.detach().float() for x in (output.log_probs, output.entropy, *gradients)]
