"""Apply an advantage rule to TRL's micro-batches."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_zvp.errors import InputError
from trl_zvp.method.responses import Responses
from trl_zvp.trainers.token_stats import ScoredBatch, TokenStats


class Advantages:
    """`stats` has what the loss saw, by whether the model was training."""

    def __init__(self, rule: Callable[[Responses], Tensor], args: Any, across_processes: Callable[..., Any]) -> None:
        self._rule, self._args, self._across_processes = rule, args, across_processes
        self.stats: dict[bool, TokenStats] = defaultdict(TokenStats)

    def __call__(self, inputs: dict[str, Any], entropy: Tensor, training: bool) -> Tensor:
        """For one micro-batch, whose `row` indexes its flattened `rollouts`."""
        rollouts, rows, grpo = inputs["rollouts"][0], inputs["row"], inputs["advantages"]
        mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        groups = torch.tensor(rows) // rollouts.total.size(1)
        judged = rollouts.total.flatten()[rows], rollouts.total[groups], rollouts.right[groups]
        total, group_total, right, signs, kinds = (
            x.to(mask.device) for x in (*judged, rollouts.signs.flatten()[rows], rollouts.kinds[groups])
        )
        advantages = self._checked(Responses(total, group_total, right, signs, grpo, entropy, mask, self._args))
        per_token = advantages.view(len(mask), -1) * mask
        scored = ScoredBatch(kinds, inputs["prompt_ids"], inputs["completion_ids"], mask, entropy, grpo, per_token)
        self.stats[training].add(scored, self._across_processes)
        return advantages

    def _checked(self, batch: Responses) -> Tensor:
        """A shape that merely broadcasts, or a NaN, would train on in silence."""
        advantages, name = self._rule(batch), getattr(self._rule, "__name__", self._rule)
        if not torch.is_tensor(advantages) or advantages.shape not in (batch.mask.shape, batch.mask.shape[:1]):
            raise InputError(
                f"The advantage rule {name} returned {getattr(advantages, 'shape', type(advantages).__name__)}. It "
                f"must return a tensor of shape ({len(batch.mask)},) or {tuple(batch.mask.shape)}."
            )
        advantages = advantages.detach().to(batch.grpo)
        if advantages.ndim == 2:
            advantages = advantages.where(advantages.isfinite() | (batch.mask != 0), 0.0)
        if not advantages.isfinite().all():
            raise InputError(f"The advantage rule {name} returned NaN or infinity. A reward of None reaches it as NaN.")
        return advantages
