"""Spare `generate` the rows that need no work: repeats of a prompt, and responses that have ended.

`generate` still gets logits for every row, so it draws the same random numbers. The samples can still differ, above all
in half precision, because a matrix product may round differently when it has fewer rows.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from trl_zvp.heads.attention import without_cudnn
from trl_zvp.heads.graphs import Decoder, graphed
from trl_zvp.heads.obstacles import attention_obstacle, graph_obstacle


class _LiveRows:
    def __init__(self, end_ids: Tensor, decoder: Decoder | None) -> None:
        self._end_ids, self._decoder = end_ids, decoder
        self._ended: Tensor  # for every row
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
            self._live, self._end_ids = torch.arange(len(ids), device=ids.device), self._end_ids.to(ids.device)
            self._ended = torch.zeros_like(self._live, dtype=torch.bool)
            rows = ids.new_zeros(int(self._spread.max()) + 1).scatter(0, self._spread, self._live)
        else:
            self._ended |= (ids[:, -1:] == self._end_ids).any(dim=1)
            if not (self._decoder and self._decoder.holds_rows):
                going = (~self._ended[self._live]).nonzero()[:, 0]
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
def live_rows_only(model: Any, config: Any, alone: bool) -> Iterator[None]:
    """Within this, `generate` with `config` prefills each prompt once, and drops a row when its response ends.

    A process that is `alone` decodes by CUDA graphs where it can.
    """
    drops_out = any(isinstance(m, nn.Dropout) and m.p > 0 and m.training for m in model.modules())
    plain = config.get_generation_mode() in ("sample", "greedy_search")
    if not plain or config.guidance_scale not in (None, 1) or config.prefill_chunk_size:
        yield  # these call the model in their own ways
        return
    with ExitStack() as stack:
        if not attention_obstacle(model):
            stack.enter_context(without_cudnn())
        by_graphs = alone and not graph_obstacle(model)
        decoder = stack.enter_context(graphed(model, config)) if by_graphs else None
        if not drops_out:  # on fewer rows it would draw other random numbers
            rows = _LiveRows(torch.tensor(config.eos_token_id or [], dtype=torch.long), decoder)
            stack.enter_context(model.register_forward_pre_hook(rows.narrow, with_kwargs=True))
            stack.enter_context(model.register_forward_hook(rows.widen))
        yield
