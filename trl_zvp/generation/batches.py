"""Sample for scoring in the largest batches that fit. A GPU's decoding step costs about the same for many rows."""

import bisect
import itertools
import logging
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from trl_zvp.generation.local import Tokens

logger = logging.getLogger(__name__)

# Beyond these a step's time grows with its rows, so nothing more is gained.
_MOST_ROWS = {"cpu": 32, "cuda": 256}


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def rows_that_fit(model: Any, prompt: int, response: int) -> int:
    """A power of two, for prompts and responses of so many tokens."""
    config, size = model.config.get_text_config(), model.dtype.itemsize
    width, layers = model.get_input_embeddings().weight.size(1), getattr(config, "num_hidden_layers", 1)
    heads = getattr(config, "num_attention_heads", 1)
    keys = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width // heads
    )
    cache = 2 * layers * keys * (prompt + response) * size
    # One layer's activations while the prompts are read, and the copies of the logits that top-p sampling sorts.
    passing = max(16 * width * prompt * size, 32 * config.vocab_size)
    rows = min(int(0.8 * free_bytes(model.device)) // (cache + passing), _MOST_ROWS.get(model.device.type, 32))
    return 1 << max(rows.bit_length() - 1, 0)


@dataclass(frozen=True)
class Limits:
    """Where a response ends."""

    tokens: int
    context: int | None = None
    end_tokens: list[int] | None = None
    stop_strings: list[str] | None = None

    def room_after(self, prompt: list[int]) -> int:
        return max(min(self.tokens, self.context - len(prompt)), 1) if self.context else self.tokens


@dataclass
class InBatches:
    """TRL's generation, on at most `batch_size` responses at a time. Out of memory, it halves that."""

    limits: Limits
    batch_size: int
    tokenizer: Any

    def __call__(self, prompts: Tokens, generate: Any) -> Tokens:
        responses: Tokens = []
        for room, alike in itertools.groupby(prompts, self.limits.room_after):
            waiting = list(alike)
            while some := waiting[: self.batch_size]:
                try:
                    responses += generate(some, room)
                    del waiting[: len(some)]
                except torch.OutOfMemoryError:
                    if len(some) == 1:
                        raise
                    self.batch_size = len(some) // 2
                    logger.warning("Out of memory with %d responses, so going on with %d.", len(some), self.batch_size)
        return [self._up_to_a_stop(ids) for ids in responses] if self.limits.stop_strings else responses

    def _up_to_a_stop(self, ids: list[int]) -> list[int]:
        """TRL gives stop strings to vLLM only."""

        def has_stopped(length: int) -> bool:
            return any(map(self.tokenizer.decode(ids[:length]).__contains__, self.limits.stop_strings or ()))

        return ids[: bisect.bisect(range(len(ids)), False, key=has_stopped)]
