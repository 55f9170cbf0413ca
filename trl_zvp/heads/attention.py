"""Attention for a packed row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.utils import logging

from trl_zvp.heads.packing import Rows

logger = logging.get_logger(__name__)

_IS_ENABLED = {
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
}
WINDOW_BLOCK = 512


def chosen_kernels() -> tuple[str, ...] | None:
    """The kernels that the user has left to SDPA, or `None` if none is turned off."""
    enabled = tuple(name for name, is_enabled in _IS_ENABLED.items() if is_enabled())
    return enabled if len(enabled) < len(_IS_ENABLED) else None


@torch.compiler.assume_constant_result
def _kernels() -> tuple[str, ...]:
    """Asked at each call, as `sdpa_kernel` may be put around `train` alone."""
    if chosen := chosen_kernels():
        logger.info_once("Packed attention keeps to the SDPA kernels that are enabled: %s.", ", ".join(chosen))
        return chosen
    return "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"  # not cuDNN's, which is built anew for each shape


def packed_attention(
    _module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    packed_rows: Rows,
    **options: Any,
) -> tuple[Tensor, None]:
    """From `(1, heads, tokens, size)` to `(1, tokens, heads, size)`, as transformers' attention functions."""
    buckets = (packed_rows.split(x[0].transpose(0, 1).to(value.dtype)) for x in (query, key, value))
    outputs = []
    with sdpa_kernel([getattr(SDPBackend, name) for name in _kernels()]):
        for parts in zip(*buckets, strict=True):
            q, k, v = (part.transpose(1, 2) for part in parts)
            outputs.append(_causal(q, k, v, options.get("sliding_window"), options.get("scaling")).transpose(1, 2))
    return packed_rows.join(outputs)[None], None


def _has_flash(q: Tensor, v: Tensor) -> bool:
    """Torch's own `can_use_flash_attention` would break a compiled graph."""
    fits = q.dtype != torch.float32 and q.size(-1) == v.size(-1) <= 256
    return fits and torch.backends.cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(q.device) >= (8,)


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None) -> Tensor:
    """Past a sliding window, queries go in blocks, so that no mask grows with the row."""
    width = q.size(2)
    if window is not None and window >= width:
        window = None
    # On a GPU only the flash kernel shares key heads, and it takes no mask. Torch would fall back to full scores.
    if q.is_cuda and (window or not _has_flash(q, v)):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    options: dict[str, Any] = {"scale": scale, "enable_gqa": k.size(1) != q.size(1)}
    if window is None:
        return scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    if torch.compiler.is_compiling():  # a loop over blocks would need a graph for each width
        band = q.new_ones(width, width, dtype=torch.bool).tril().triu(1 - window)
        return scaled_dot_product_attention(q, k, v, attn_mask=band, **options)
    blocks = [_causal(q[:, :, :window], k[:, :, :window], v[:, :, :window], None, scale)]
    band = q.new_ones(WINDOW_BLOCK, window + WINDOW_BLOCK, dtype=torch.bool).triu(1).tril(window)
    band = q.new_zeros(band.shape).masked_fill(~band, -torch.inf)
    for start in range(window, width, WINDOW_BLOCK):
        size = min(WINDOW_BLOCK, width - start)
        keys, mask = slice(start - window, start + size), band[:size, : window + size]
        block = q[:, :, start : start + size], k[:, :, keys], v[:, :, keys]
        blocks.append(scaled_dot_product_attention(*block, attn_mask=mask, **options))
    return torch.cat(blocks, dim=2)
