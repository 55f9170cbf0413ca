"""The layers in which tokens meet, attention and recurrence. No other part of a backbone needs to know its rows."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PretrainedConfig, PreTrainedModel

from trl_zvp.heads.attention import packed_attention
from trl_zvp.heads.packing import Rows

_NAME = "trl_zvp_packed"


def attention_layers(model: PreTrainedModel) -> list[Any]:
    """Those of the language model, and none of an image encoder."""
    return [each for each in model.get_decoder().modules() if hasattr(each, "is_causal") and hasattr(each, "config")]


def recurrent_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Linear attention, Mamba and the like. Each has a short convolution over the tokens."""
    return [
        module
        for module in model.get_decoder().modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children()) and not hasattr(module, "is_causal")
    ]


def accept_packed_rows(model: PreTrainedModel) -> None:
    """Make the calls that pass `packed_rows` keep to those rows. All other calls run the model as it was.

    The switch is made in each layer's call, since activation checkpointing repeats that call in the backward pass.
    """
    AttentionInterface.register(_NAME, packed_attention)
    for layer in attention_layers(model):
        if _enter not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_enter, with_kwargs=True)
            layer.register_forward_hook(_leave, always_call=True)
    for layer in recurrent_layers(model):
        if getattr(layer.forward, "func", None) is not _row_by_row:
            layer.forward = functools.partial(_row_by_row, layer.forward)


def _row_by_row(
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    *args: object,
    packed_rows: Rows | None = None,
    **kwargs: object,
) -> Tensor:
    """A recurrent layer is causal too, so it can run on the rows that attention runs on."""
    if packed_rows is None:
        return forward(hidden_states, *args, **kwargs)
    return packed_rows.join([forward(rows, *args, **kwargs) for rows in packed_rows.split(hidden_states[0])])[None]


class _PackedConfig:
    """A model's config, but for its choice of attention."""

    _attn_implementation = _NAME

    def __init__(self, original: PretrainedConfig, held: bool = False) -> None:
        self.original, self.held = original, held

    def __getattr__(self, name: str) -> object:
        return getattr(self.original, name)


def _enter(module: Any, args: tuple, kwargs: dict[str, object]) -> None:
    if "packed_rows" in kwargs and not isinstance(module.config, _PackedConfig):
        module.config = _PackedConfig(module.config)


def _leave(module: nn.Module, *_: object) -> None:
    if isinstance(module.config, _PackedConfig) and not module.config.held:
        module.config = module.config.original


@torch.compiler.disable
def hold_packed(model: PreTrainedModel, held: bool) -> None:
    """Make or undo the switch for all layers at once. Torch can't compile a checkpointed layer that makes its own."""
    for layer in attention_layers(model):
        layer.config = _PackedConfig(layer.config, held) if held else layer.config.original


class AttentionCall(NamedTuple):
    """What a layer asks of its attention function."""

    mask: Tensor | None
    options: dict[str, object]


@contextmanager
def attention_calls() -> Iterator[list[AttentionCall]]:
    """Collects the calls of packed attention."""
    calls = []

    def noting(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *,
        packed_rows: Rows,
        **options: object,
    ) -> tuple[Tensor, None]:
        calls.append(AttentionCall(attention_mask, options))
        return packed_attention(module, query, key, value, attention_mask, packed_rows=packed_rows, **options)

    AttentionInterface.register(_NAME, noting)
    try:
        yield calls
    finally:
        AttentionInterface.register(_NAME, packed_attention)
