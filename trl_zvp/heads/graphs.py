"""Replay the backbone's decoding step as a CUDA graph, since launching its kernels takes far longer than they run.

A graph needs fixed shapes and addresses. So decoding goes in blocks, each with a cache that has room for its steps and
a graph of its own. The head, the logits processors and the sampler stay `generate`'s.
"""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache
from transformers.cache_utils import DynamicLayer

logger = logging.getLogger(__name__)

PLAIN_STEPS = 4  # before the first block. Recording a graph costs about as much, so very short responses go without
BLOCK = 256  # steps, at most. Finished rows leave the batch between blocks
_ALIGNMENT = 16  # SDPA would pad a mask of another width in every layer
_NAME = "trl_zvp_one_token"
_INPUTS = ("input_ids", "position_ids")


def _one_token_attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The heads that share a key head become its queries. With a mask, transformers would copy the cache for each."""
    rows, heads, _, size = query.shape
    grouped = query.to(key.dtype).reshape(rows, key.size(1), -1, size)
    output = scaled_dot_product_attention(grouped, key, value, attn_mask=mask, scale=options["scaling"])
    return output.reshape(rows, 1, heads, -1), None


class _Block:
    """Gives `cache` room for up to `steps` more tokens, and takes those steps."""

    def __init__(self, backbone: Any, forward: Any, cache: DynamicCache, inputs: dict[str, Any], steps: int) -> None:
        self._backbone, self._forward, self._cache = backbone, forward, cache
        keys, used = cache.layers[0].keys, cache.get_seq_length()
        device, self.left = keys.device, steps + -(used + steps) % _ALIGNMENT
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        dtype = self._autocast[0] if self._autocast[1] else keys.dtype  # autocast would convert it at every step
        for layer in cache.layers:
            layer.keys, layer.values = (pad(x.to(dtype), (0, 0, 0, self.left)) for x in (layer.keys, layer.values))
        seen = keys.new_zeros(len(keys), used, dtype=dtype)
        if (mask := inputs.get("attention_mask")) is not None:
            seen.masked_fill_(mask[:, :used] == 0, -torch.inf)
        self._inputs = inputs | {name: inputs[name].clone() for name in _INPUTS}
        self._inputs["attention_mask"] = pad(seen, (0, self.left), value=-torch.inf)[:, None, None]
        self._slot = torch.tensor([used - 1], device=device)

    def advance(self, inputs: dict[str, Any]) -> None:
        for name in _INPUTS:
            self._inputs[name].copy_(inputs[name])
        self._inputs["attention_mask"].index_fill_(-1, self._slot.add_(1), 0)
        self.left -= 1

    def run(self) -> Any:
        """The step that `advance` has set up. Running it again changes nothing."""
        config = self._backbone.config
        attention, config._attn_implementation = config._attn_implementation, _NAME
        try:
            # Autocast's copies of the weights would be freed while the graph still reads them.
            casts = torch.autocast(self._slot.device.type, *self._autocast, cache_enabled=False)
            with casts, patch.object(self._cache, "update", self._store):
                return self._forward(**self._inputs)
        finally:
            config._attn_implementation = attention

    def _store(self, key: Tensor, value: Tensor, index: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        layer = self._cache.layers[index]
        pairs = (layer.keys, key), (layer.values, value)
        return tuple(held.index_copy_(2, self._slot, new.to(held.dtype)) for held, new in pairs)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # only one, as cuBLAS keeps a workspace for each


def record(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that repeats the kernels of `step`, and returns its output. Raises if that gives other values."""
    stream, graph, mode = _stream(device), torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    same_draws = functools.partial(torch.random.fork_rng, [device])  # for dropout
    with torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # A step that waits for the GPU can't be recorded, and a failed attempt would break torch's generator.
            with same_draws(), torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
                expected = step().last_hidden_state.float()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            stream.synchronize()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = step()
        with same_draws():
            graph.replay()
    if not (output.last_hidden_state - expected).norm() <= 0.01 * expected.norm():
        raise RuntimeError("its replay gave other values")

    def replay() -> Any:
        graph.replay()
        return output

    return replay


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("Decoding goes without CUDA graphs, because recording one failed: %s", reason)


class Decoder:
    """Stands in for the backbone's `forward`, in calls of `generate` with `config`."""

    def __init__(self, backbone: Any, config: Any) -> None:
        self._backbone, self._forward, self._config = backbone, backbone.forward, config
        self._cache: DynamicCache | None = None
        self._block: _Block | None = None
        self._replay: Callable[[], Any] | None = None
        self._steps = 0

    @property
    def holds_rows(self) -> bool:
        """Whether the next step must have the rows of the last."""
        return self._block is not None and self._block.left > 0

    def __call__(self, **inputs: Any) -> Any:
        cache: Any = next((value for value in inputs.values() if type(value) is DynamicCache), None)
        if cache is None or cache is not self._cache:
            self._cache, self._block, self._replay, self._steps = cache, None, None, 0
            return self._forward(**inputs)
        self._steps += 1
        left = limit - self._steps if (limit := self._config.max_new_tokens) else BLOCK
        if self._block is None and (
            min(self._steps - 1, left) < PLAIN_STEPS
            or any(inputs.get(name) is None for name in _INPUTS)
            or any(type(layer) is not DynamicLayer for layer in cache.layers)  # a sliding window
        ):
            return self._forward(**inputs)
        if self._block and self._replay and self.holds_rows:
            self._block.advance(inputs)
            return self._replay()
        self._block = _Block(self._backbone, self._forward, cache, inputs, max(min(left, BLOCK), 1))
        self._block.advance(inputs)
        self._replay = self._block.run
        try:
            self._replay = record(self._block.run, inputs["input_ids"].device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _warn_once(str(error).partition("\n")[0])
        return self._replay()


@contextmanager
def graphed(model: Any, config: Any) -> Iterator[Decoder]:
    """Within this, `generate` decodes by graphs."""
    AttentionInterface.register(_NAME, _one_token_attention)
    backbone = model.get_decoder()
    with patch.object(backbone, "forward", decoder := Decoder(backbone, config)):
        yield decoder
