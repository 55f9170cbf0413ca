"""Attention for a packed row, which is the only part of a backbone that needs to know its sequences."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from trl_zvp.heads.packing import Rows

_NAME = "trl_zvp_packed"
# Not cuDNN's, which is built anew for each shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
WINDOW_BLOCK = 512


def packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, packed_rows: Rows, **options: Any
) -> tuple[Tensor, None]:
    """From `(1, heads, tokens, size)` to `(1, tokens, heads, size)`, as transformers' attention functions."""
    sizes = [rows * width for rows, width in packed_rows.shapes]
    gather, restore = packed_rows.gather.to(value.device), packed_rows.restore.to(value.device)
    # index_select sums the gradients of a shared prompt, and on a CPU in a fixed order.
    cells = (x[0].transpose(0, 1).to(value.dtype).index_select(0, gather).split(sizes) for x in (query, key, value))
    outputs = []
    with sdpa_kernel(_KERNELS):
        for shape, *parts in zip(packed_rows.shapes, *cells, strict=True):
            q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
            output = _causal(q, k, v, options.get("sliding_window"), options["scaling"])
            outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, restore)[None], None


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float) -> Tensor:
    """Past a sliding window, queries go in blocks, so that no mask grows with the row."""
    width = q.size(2)
    window = min(window or width, width)
    # On a GPU only the flash kernel shares key heads, and it takes no mask. Torch would fall back to full scores.
    if q.is_cuda and (window < width or q.dtype == torch.float32 or torch.cuda.get_device_capability(q.device) < (8,)):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    options: dict[str, Any] = {"scale": scale, "enable_gqa": k.size(1) != q.size(1)}
    if window == width:
        return scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    blocks = [_causal(q[:, :, :window], k[:, :, :window], v[:, :, :window], None, scale)]
    band = q.new_ones(WINDOW_BLOCK, window + WINDOW_BLOCK, dtype=torch.bool).triu(1).tril(window)
    band = q.new_zeros(band.shape).masked_fill(~band, -torch.inf)
    for start in range(window, width, WINDOW_BLOCK):
        size = min(WINDOW_BLOCK, width - start)
        keys, mask = slice(start - window, start + size), band[:size, : window + size]
        block = q[:, :, start : start + size], k[:, :, keys], v[:, :, keys]
        blocks.append(scaled_dot_product_attention(*block, attn_mask=mask, **options))
    return torch.cat(blocks, dim=2)


class _PackedConfig:
    """A model's config, but for its choice of attention."""

    _attn_implementation = _NAME

    def __init__(self, original: Any) -> None:
        self.original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def _enter(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if "packed_rows" in kwargs:
        module.config = _PackedConfig(module.config)


def _leave(module: Any, *_: Any) -> None:
    if isinstance(module.config, _PackedConfig):
        module.config = module.config.original


def accept_packed_rows(model: Any) -> None:
    """Make the calls that pass `packed_rows` use `packed_attention`. All others keep the model's own attention.

    The switch is made in each layer's call, since activation checkpointing repeats that call in the backward pass.
    """
    AttentionInterface.register(_NAME, packed_attention)
    for layer in model.get_decoder().layers:
        if _enter not in layer.self_attn._forward_pre_hooks.values():
            layer.self_attn.register_forward_pre_hook(_enter, with_kwargs=True)
            layer.self_attn.register_forward_hook(_leave, always_call=True)
