"""LoRA layers for sampling: merged into their weights without losing the adapter, or spared a cast."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from peft.tuners import lora
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trl_zvp.patching import patched
from trl_zvp.rounding import round_stochastically


def _plain_layers(model: nn.Module) -> dict[str, lora.Linear]:
    """Quantised layers have classes of their own."""
    return {name: module for name, module in model.named_modules() if type(module) is lora.Linear}


def input_casts(model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
    """PEFT copies each layer's input to float32, and autocast copies that back. Outside autocast the cast is needed."""
    return patched(*_plain_layers(model).values(), cast_input_dtype_enabled=enabled)


def adapted_weight(layer: lora.LoraLayer) -> nn.Parameter:
    return layer.get_param() if isinstance(layer, lora.ParamWrapper) else layer.get_base_layer().weight


@torch.no_grad()
def merged_weight(layer: lora.LoraLayer, name: str, dtype: torch.dtype, adapters: list[str] | None = None) -> Tensor:
    """The layer's weight and its `adapters`, or its active ones, added in float32 and rounded stochastically."""
    weight = adapted_weight(layer)
    total = (dequantize_bnb_weight(weight) if hasattr(weight, "quant_state") else weight).to(torch.float32, copy=True)
    for adapter in adapters or layer.active_adapters:
        if adapter in layer.lora_variant:  # such as DoRA
            total = layer.lora_variant[adapter].merge_safe(layer, adapter, total)
        elif adapter in layer.lora_A or adapter in layer.lora_embedding_A:
            total = total + layer.get_delta_weight(adapter)
    return round_stochastically(total.full_tensor() if isinstance(total, DTensor) else total, dtype, name)


@contextmanager
def restoring_tensors(model: nn.Module) -> Iterator[None]:
    """Afterwards the model has its own weights, gradients and buffers again, if they were replaced or cast."""
    weights = list(model.parameters())
    tensors = [(tensor, tensor.data) for tensor in [*weights, *(w.grad for w in weights if w.grad is not None)]]
    buffers = [(module, dict(module.named_buffers(recurse=False))) for module in model.modules()]
    try:
        yield
    finally:
        for tensor, data in tensors:
            tensor.data = data
        for module, own in buffers:
            for name, buffer in own.items():
                setattr(module, name, buffer)


@contextmanager
def merged(model: nn.Module, tf32: bool = False) -> Iterator[None]:
    """Merge the adapter into copies of the weights. PEFT's own unmerging would leave rounding errors in them."""
    with restoring_tensors(model), ExitStack() as stack:
        for name, layer in _plain_layers(model).items():
            if layer.merged or any(layer.lora_bias.values()):
                continue
            weight = adapted_weight(layer)
            # A product in tf32 would round a float32 weight to the nearest value with fp16's digits.
            dtype = torch.float16 if tf32 and weight.dtype == torch.float32 else weight.dtype
            stack.enter_context(patched(*layer.lora_dropout.values(), training=False))
            weight.data = merged_weight(layer, name, dtype).to(weight.dtype)
            stack.enter_context(patched(layer, merged_adapters=list(layer.active_adapters)))
        yield
