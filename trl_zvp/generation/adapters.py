"""Two savings on LoRA layers, each for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import nn


def _plain_layers(model: nn.Module) -> list[Any]:
    """Quantised layers have classes of their own."""
    return [module for module in model.modules() if type(module) is lora.Linear]


@contextmanager
def input_casts(model: nn.Module, enabled: bool) -> Iterator[None]:
    """PEFT copies each layer's input to float32, and autocast copies that back. Outside autocast the cast is needed."""
    before = {layer: layer.cast_input_dtype_enabled for layer in _plain_layers(model)}
    for layer in before:
        layer.cast_input_dtype_enabled = enabled
    try:
        yield
    finally:
        for layer, value in before.items():
            layer.cast_input_dtype_enabled = value


@contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """Merge the adapter into copies of the weights. PEFT's own unmerging would leave rounding errors in them."""
    layers = [layer for layer in _plain_layers(model) if not layer.merged]
    originals = [(weight, weight.data) for layer in layers for weight in layer.get_base_layer().parameters()]
    dropouts = {module: module.training for layer in layers for module in layer.lora_dropout.values()}
    try:
        for weight, data in originals:
            weight.data = data.clone()
        with torch.no_grad():
            for layer in layers:
                layer.merge()
                layer.lora_dropout.eval()
        yield
    finally:
        for weight, data in originals:
            weight.data = data
        for layer in layers:
            layer.merged_adapters.clear()
        for module, training in dropouts.items():
            module.training = training
