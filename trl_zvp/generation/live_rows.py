"""Spare `generate` the rows that need no work: repeats of a prompt, and responses that have ended.

`generate` still gets logits for every row, so it draws the same random numbers. The samples can still differ, above all
in half precision, because a matrix product may round differently when it has fewer rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache


class _LiveRows:
    def __init__(self, end_ids: Tensor) -> None:
        self._end_ids = end_ids
        self._cache: DynamicCache | None = None
        self._live: Tensor  # the rows that the cache holds
        self._spread: Tensor | None = None  # for every row, the computed row whose logits it gets
        self._prefill = False

    def narrow(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        cache = next((value for value in kwargs.values() if type(value) is DynamicCache), None)
        self._spread = None
        if cache is None:
            return None
        ids = kwargs["input_ids"]
        self._prefill, self._cache = cache is not self._cache, cache
        if self._prefill:
            mask = kwargs.get("attention_mask")
            _, self._spread = (ids if mask is None else ids.masked_fill(mask == 0, -1)).unique(
                dim=0, return_inverse=True
            )
            self._live = torch.arange(len(ids), device=ids.device)
            rows = ids.new_zeros(int(self._spread.max()) + 1).scatter(0, self._spread, self._live)
        else:
            going = (~torch.isin(ids[self._live, -1], self._end_ids.to(ids.device))).nonzero()[:, 0]
            if 0 < len(going) < len(self._live):
                cache.reorder_cache(going)
                self._live = self._live[going]
            if len(self._live) == len(ids):
                return None
            rows = self._live
            self._spread = ids.new_zeros(len(ids)).scatter(0, rows, torch.arange(len(rows), device=ids.device))
        per_row = {name: x for name, x in kwargs.items() if torch.is_tensor(x) and x.ndim > 1 and len(x) == len(ids)}
        return args, kwargs | {name: x[rows] for name, x in per_row.items()}

    def widen(self, model: nn.Module, args: Any, output: Any) -> None:
        if self._spread is not None and self._cache is not None:
            output.logits = output.logits.index_select(0, self._spread.to(output.logits.device))
            if self._prefill:
                self._cache.reorder_cache(self._spread)


@contextmanager
def live_rows_only(model: Any, config: Any) -> Iterator[None]:
    """Within this, `generate` with `config` prefills each prompt once, and drops a row when its response ends."""
    drops_out = any(isinstance(m, nn.Dropout) and m.p > 0 and m.training for m in model.modules())
    plain = config.get_generation_mode() in ("sample", "greedy_search")
    if drops_out or not plain or config.guidance_scale not in (None, 1) or config.prefill_chunk_size:
        yield  # dropout would draw other random numbers, and the others call the model in their own ways
        return
    rows = _LiveRows(torch.tensor(config.eos_token_id or [], dtype=torch.long))
    with model.register_forward_pre_hook(rows.narrow, with_kwargs=True), model.register_forward_hook(rows.widen):
        yield
