"""Merge an adapter into its base, one layer at a time in float32, and round the result stochastically."""

import warnings

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from trl_zvp.rounding import round_stochastically

_ROWS = 4096  # that are rounded at once, which takes several float32 copies of them


@torch.no_grad()
def merge(model: PeftModel, dtype: torch.dtype) -> PreTrainedModel:
    """The plain model in `dtype`. It uses up `model`."""
    text_config = model.config.get_text_config()
    was_tied = text_config.tie_word_embeddings
    _untie(model)  # a change of the embeddings must not reach a head that shares them
    model.config.tie_word_embeddings = text_config.tie_word_embeddings = False
    for name, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer):
            layer.float().merge(safe_merge=True)
            round_weights(layer.get_base_layer(), dtype, name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged|Already following adapters were merged")
        merged = model.merge_and_unload(safe_merge=True)
    embeddings, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if was_tied and embeddings.weight.dtype == head.weight.dtype and embeddings.weight.equal(head.weight):
        merged.config.tie_word_embeddings = text_config.tie_word_embeddings = True
        head.weight = embeddings.weight
    round_weights(merged, dtype)
    return merged


@torch.no_grad()
def round_weights(module: nn.Module, dtype: torch.dtype, prefix: str = "") -> None:
    """In place, except for the weights that the model must keep in float32."""
    exact = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    for name, weight in module.named_parameters(prefix):
        if weight.dtype != dtype and weight.is_floating_point() and not any(part in name for part in exact):
            parts = enumerate(torch.atleast_1d(weight).split(_ROWS))
            rounded = [round_stochastically(rows.float(), dtype, f"{name}/{index}") for index, rows in parts]
            weight.data = torch.cat(rounded).view_as(weight)


def _untie(model: nn.Module) -> None:
    seen = set()
    for module in model.modules():
        if isinstance(weight := module._parameters.get("weight"), nn.Parameter):
            if weight in seen:
                module.weight = nn.Parameter(weight.clone(), requires_grad=False)
            seen.add(weight)
