"""Round merged weights to half precision without losing the adapter.

A base that is stored in half precision lies on that precision's grid, and an RL update is smaller than half a step of
it. Rounding to the nearest value would therefore take most weights back to the base.
"""

import zlib

import torch
from torch import Tensor


def round_stochastically(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """One of the two values of `dtype` around each float32 value, chosen so that its expected value stays the same.

    The noise cancels across weights, while the update adds up. It is seeded by the weight's `name` alone, so the same
    weights always round alike, and no other random stream is touched.
    """
    nearest = weight.to(dtype)
    if dtype.itemsize >= weight.dtype.itemsize:
        return nearest
    error = weight - nearest.to(weight.dtype)
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    step = other.to(weight.dtype) - nearest.to(weight.dtype)
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    draws = torch.rand(weight.shape, generator=generator, device=weight.device)
    return torch.where(draws < error / step, other, nearest)
