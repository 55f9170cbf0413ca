"""Watch what a model's layers do with a packed row.

A comparison of values on a few tokens never reaches the end of a window, and half precision hides a small term. These
tests have no tolerance, so they hold for every length and precision.
"""

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from trl_zvp.heads.layers import AttentionCall, attention_calls
from trl_zvp.heads.packing import IGNORED, pack
from trl_zvp.patching import patched

# Any other number or tensor would enter attention's formula, as sinks and soft caps do.
_KNOWN_OPTIONS = {"scaling", "dropout", "position_ids", "cache_position"}


def layer_obstacle(model: PreTrainedModel) -> str | None:
    """Why a model that accepts packed rows would be wrong on them, or `None`."""
    config = model.config.get_text_config()
    ids = (torch.arange(8, device=model.device).view(2, 4) * 7 + 300) % config.vocab_size
    packed = pack(ids, torch.ones_like(ids), ids.index_fill(1, ids.new_zeros(1), IGNORED))
    assert packed is not None
    inputs, in_first_row = packed.inputs(ids), packed.source < 4
    embeddings = model.get_input_embeddings()
    offsets = torch.zeros(len(packed.source), embeddings.weight.size(1), device=model.device, requires_grad=True)
    try:
        with (
            torch.enable_grad(),
            patched(*model.modules(), training=False),
            attention_calls() as calls,
            embeddings.register_forward_hook(lambda _, __, output: output + offsets.to(output)),
        ):
            hidden = model.base_model(**inputs, use_cache=False).last_hidden_state[0]
            (gradient,) = torch.autograd.grad(hidden[~in_first_row.to(hidden.device), 0].sum(), offsets)
    except Exception as error:
        return f"the model can't run a packed row ({type(error).__name__}: {error})"
    if gradient[in_first_row].any():
        return "one of the model's layers would let a packed row see another"
    return _attention_obstacle(calls, config)


def _attention_obstacle(calls: list[AttentionCall], config: PretrainedConfig) -> str | None:
    for call in calls:
        if call.mask is not None and (call.mask.dtype != torch.bool or call.mask.numel() > 1):
            return "the model's attention makes its own mask"
        for name, value in call.options.items():
            if isinstance(value, float | Tensor) and name not in _KNOWN_OPTIONS:
                return f"the model's attention has a term that packing lacks ({name})"
    # Packed attention gets no mask, so a layer has to name the window that its mask would have had.
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(calls)
    expected = [window if "sliding" in kind else None for kind in kinds]
    if [each for each in expected if each] != [each for call in calls if (each := call.options.get("sliding_window"))]:
        return "the model's sliding windows are in its masks alone"
    return None
