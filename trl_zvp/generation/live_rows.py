"""Spare `generate` the rows that need no work: repeats of a prompt, and responses that have ended.

`generate` still gets logits for every row, so it draws the same random numbers. The samples can still differ, above all
in half precision, because a matrix product may round differently when it has fewer rows.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

_Arguments = tuple[tuple[Tensor, ...], dict[str, Any]]


def is_plain(config: GenerationConfig) -> bool:
    """Whether `generate` keeps one row for each prompt, and adds a token at a time."""
    return config.get_generation_mode() in ("sample", "greedy_search")


def can_drop_rows(model: nn.Module, config: GenerationConfig) -> bool:
    """Dropout would draw other random numbers, and the other settings call the model in their own ways."""
    if any(isinstance(module, nn.Dropout) and module.p > 0 and module.training for module in model.modules()):
        return False
    return is_plain(config) and config.guidance_scale in (None, 1) and not config.prefill_chunk_size


class LiveRows:
    """Hooks for before and after the model's forward pass, during one call of `generate`."""

    def __init__(self, rows: int, end_tokens: list[int], device: torch.device) -> None:
        self.cached = torch.arange(rows, device=device)  # the rows that the cache holds
        self.stopped = torch.zeros(rows, dtype=torch.bool, device=device)  # those that ended without an end token
        self._end_tokens = torch.tensor(end_tokens, dtype=torch.long, device=device)
        self._cache: DynamicCache | None = None
        self._spread: Tensor | None = None  # for every row, the computed row whose logits it gets
        self._prefill = False

    def narrow(self, model: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        cache = next((value for value in kwargs.values() if type(value) is DynamicCache), None)
        self._spread = None
        if cache is None:
            return None
        ids = kwargs["input_ids"]
        self._prefill, self._cache = cache is not self._cache, cache
        if self._prefill:
            mask = kwargs.get("attention_mask")
            texts = ids if mask is None else ids.masked_fill(mask == 0, -1)
            _, self._spread = texts.unique(dim=0, return_inverse=True)
            rows = ids.new_zeros(int(self._spread.max()) + 1).scatter(0, self._spread, self.cached)
        else:
            ended = torch.isin(ids[:, -1], self._end_tokens) | self.stopped
            going = (~ended[self.cached]).nonzero()[:, 0]
            if 0 < len(going) < len(self.cached):
                cache.reorder_cache(going)
                self.cached = self.cached[going]
            if len(self.cached) == len(ids):
                return None
            rows = self.cached
            self._spread = ids.new_zeros(len(ids)).scatter(0, rows, torch.arange(len(rows), device=ids.device))
        narrowed = {
            name: x[rows] for name, x in kwargs.items() if torch.is_tensor(x) and x.ndim > 1 and len(x) == len(ids)
        }
        positions = kwargs.get("position_ids")
        if positions is not None and positions.ndim == 3:  # a vision-language model has several for each token
            narrowed["position_ids"] = positions[:, rows]
        return args, kwargs | narrowed

    def widen(self, model: nn.Module, args: tuple[Tensor, ...], output: CausalLMOutputWithPast) -> None:
        if self._spread is not None and self._cache is not None:
            output.logits = output.logits.index_select(0, self._spread.to(output.logits.device))
            if self._prefill:
                self._cache.reorder_cache(self._spread)
