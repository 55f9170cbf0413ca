"""Which rows `generate` may run at once, so that its cache stays within the free memory.

Most responses end long before the limit, so reserving the limit for each would leave most of the memory unused. Rows
start with little reserved instead. If the cache does fill up, that pass stops, and the unfinished rows go on in later
passes, which read their text again. Nothing here holds a tensor, so a benchmark can drive it with drawn lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import psutil
import torch
from transformers import PreTrainedConfig


def scoring_rows(device: torch.device) -> int:
    """The responses that scoring samples at once. With more, a decoding step's time grows with its rows."""
    return 32 if device.type == "cpu" else 256


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@dataclass(eq=False)
class Request:
    """A prompt, and as much of its response as has been sampled."""

    prompt: list[int]
    limit: int  # on the tokens of the response
    response: list[int] = field(default_factory=list)
    ended: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)

    @property
    def room(self) -> int:
        """The tokens that may still follow."""
        return 0 if self.ended else self.limit - len(self.response)


@dataclass(frozen=True)
class CacheBudget:
    """All in bytes. The cache is a rectangle: its rows are padded to the longest."""

    total: int
    per_token: int  # keys and values
    per_read_token: int  # one layer's activations, while a pass reads its rows' text
    per_row: int  # the logits, and the copies of them that top-p sampling sorts
    drops_rows: bool = True  # whether equal rows are read once

    @classmethod
    def of(cls, config: PreTrainedConfig, itemsize: int, free: int, drops_rows: bool = True) -> Self:
        """A fifth of the `free` bytes is left for what the estimate misses."""
        config = config.get_text_config()
        width, cached, copied = getattr(config, "hidden_size", 1), 0, 0
        for layer in config.per_layer_config if hasattr(config, "num_hidden_layers") else [config]:
            heads = getattr(layer, "num_attention_heads", 1)
            head_size = getattr(layer, "head_dim", None) or width // heads
            cached += (getattr(layer, "num_key_value_heads", None) or heads) * head_size
            copied = max(copied, heads * head_size)  # attention may copy one layer's keys and values for every head
        per_token = 2 * (cached + copied) * itemsize
        return cls(int(0.8 * free), per_token, 16 * width * itemsize, 32 * config.vocab_size, drops_rows)

    def is_full(self, rows: int, cached: int, width: int) -> bool:
        """Whether a pass that began with `rows` has no memory for `cached` of them at `width` tokens."""
        return rows > 1 and rows * self.per_row + cached * width * self.per_token > self.total

    def admit(self, rows: Sequence[Request], reserve_all: bool = False) -> list[Request]:
        """The unfinished rows of the next pass: as many as fit, and at least one.

        Each has room to double its response, so a row is read again only a few times. `reserve_all` gives each room
        for its whole limit. The shortest responses go first, which gathers the long ones in the last passes.
        """
        admitted: list[Request] = []
        texts: set[tuple[int, ...]] = set()
        width = ahead = 0
        for row in sorted((row for row in rows if row.room), key=lambda row: len(row.response)):
            reserved = row.room if reserve_all else min(row.room, max(row.limit // 16, len(row.response), 1))
            width, ahead, count = max(width, row.length), max(ahead, reserved), len(admitted) + 1
            texts.add((*row.prompt, *row.response))
            read = len(texts) if self.drops_rows else count
            reading = read * width * (self.per_token + self.per_read_token) + count * self.per_row
            if admitted and (reading > self.total or self.is_full(count, count, width + ahead)):
                break
            admitted.append(row)
        return admitted
