"""What the loss saw, token by token: sums for the log, and sample responses for the report."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from trl_zvp.method.groups import GroupKind


class ScoredBatch(NamedTuple):
    """A micro-batch as the loss used it. `kinds` and `grpo` are `(B,)`, `prompt_ids` `(B, P)`, the others `(B, T)`."""

    kinds: torch.Tensor
    prompt_ids: torch.Tensor
    token_ids: torch.Tensor
    mask: torch.Tensor
    entropy: torch.Tensor
    grpo: torch.Tensor
    advantages: torch.Tensor  # 0 at tokens that are not trained


class TokenStats:
    """Sums stay on the device until they are logged."""

    def __init__(self) -> None:
        self._sums: torch.Tensor | None = None  # (kinds, 4): tokens, entropy, |advantage|, |advantage - GRPO's|
        self._recent: deque[ScoredBatch] = deque(maxlen=64)

    def add(self, batch: ScoredBatch, across_processes: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Count a micro-batch. Every process must call this, since `across_processes` sums over them."""
        mask = batch.mask.float()
        shaped = (batch.advantages - batch.grpo[:, None]).abs() * mask
        terms = mask, batch.entropy * mask, batch.advantages.abs(), shaped
        per_row = torch.stack([term.sum(dim=1).float() for term in terms], dim=1)
        sums = across_processes(per_row.new_zeros(len(GroupKind), 4).index_add_(0, batch.kinds, per_row))
        self._sums = sums if self._sums is None else self._sums + sums
        self._recent.append(batch)

    def pop_metrics(self) -> dict[str, float]:
        """Means per trained token since the last call. A mean over no token is left out."""
        if self._sums is None:
            return {}
        tokens, entropy, grpo, shaped = self._sums.T.tolist()
        self._sums = None
        right, wrong, mixed = GroupKind.ALL_RIGHT, GroupKind.ALL_WRONG, GroupKind.MIXED
        ratios = {f"groups/entropy_{kind.label}": (entropy[kind], tokens[kind]) for kind in GroupKind}
        ratios["advantage/grpo_abs"] = (grpo[mixed], tokens[mixed])
        ratios["advantage/shaped_abs"] = (shaped[right] + shaped[wrong], tokens[right] + tokens[wrong])
        return {name: total / count for name, (total, count) in ratios.items() if count}

    def samples(self, tokenizer: PreTrainedTokenizerBase, per_kind: int = 2) -> list[dict[str, Any]]:
        """The latest responses of each kind, with the text, entropy and advantage of each trained token."""
        found: dict[GroupKind, list[dict[str, Any]]] = {kind: [] for kind in GroupKind}
        for batch in reversed(self._recent):
            for row, kind in enumerate(map(GroupKind, batch.kinds.tolist())):
                if len(found[kind]) < per_kind and (trained := batch.mask[row].bool()).any():
                    prompt = tokenizer.decode(batch.prompt_ids[row], skip_special_tokens=True)
                    tokens = [tokenizer.decode([token]) for token in batch.token_ids[row, trained].tolist()]
                    values = {name: getattr(batch, name)[row, trained].tolist() for name in ("entropy", "advantages")}
                    found[kind].append({"kind": kind.label, "prompt": prompt, "tokens": tokens, **values})
        return [sample for samples in found.values() for sample in samples]
