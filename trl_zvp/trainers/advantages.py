"""Apply an advantage rule to TRL's micro-batches."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.errors import InputError
from trl_zvp.method.responses import Responses
from trl_zvp.trainers.skipping import Batch
from trl_zvp.trainers.token_stats import ScoredBatch, TokenStats


class Advantages:
    """`stats` has what the loss saw, by whether the model was training."""

    def __init__(
        self,
        rule: Callable[[Responses], Tensor],
        args: MonitoredGRPOConfig,
        across_processes: Callable[[Tensor], Tensor],
    ) -> None:
        self._rule, self._args, self._across_processes = rule, args, across_processes
        self._title = getattr(rule, "__name__", rule)
        self.stats: dict[bool, TokenStats] = defaultdict(TokenStats)

    @property
    def row_wise(self) -> bool:
        """Whether the rule has made the promise of `rules.row_wise`."""
        return getattr(self._rule, "row_wise", False) is True

    def __call__(self, inputs: Batch, entropy: Tensor, training: bool) -> Tensor:
        """For one micro-batch, whose `row` indexes its flattened `rollouts`."""
        batch, kinds = self._responses(inputs, entropy)
        advantages, tokens = self._checked(batch), (inputs["prompt_ids"], inputs["completion_ids"])
        per_token = advantages.view(len(entropy), -1) * batch.mask
        scored = ScoredBatch(kinds, *tokens, batch.mask, entropy, batch.grpo, per_token)
        self.stats[training].add(scored, self._across_processes)
        return advantages

    def may_be_nonzero(self, inputs: Batch) -> list[bool]:
        """For each row, before any forward pass. What depends on the entropy comes out as NaN, and so counts.

        TRL's own advantage is used as it is: where float noise leaves a tie a little, `GRPOTrainer` trains on that.
        """
        unknown = torch.full_like(inputs["completion_mask"], torch.nan, dtype=torch.float32)
        batch, _ = self._responses(inputs, unknown)
        return ((self._shaped(batch).view(len(unknown), -1) != 0) & (batch.mask != 0)).any(dim=1).tolist()

    def _responses(self, inputs: Batch, entropy: Tensor) -> tuple[Responses, Tensor]:
        """The rule's argument, and the kind of each row's group."""
        rollouts, rows, grpo = inputs["rollouts"][0], inputs["row"], inputs["advantages"]
        mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        groups = torch.tensor(rows) // rollouts.total.size(1)
        judged = rollouts.total.flatten()[rows], rollouts.total[groups], rollouts.right[groups]
        total, group_total, right, signs, kinds = (
            x.to(mask.device) for x in (*judged, rollouts.signs.flatten()[rows], rollouts.kinds[groups])
        )
        return Responses(total, group_total, right, signs, grpo, entropy, mask, self._args), kinds

    def _shaped(self, batch: Responses) -> Tensor:
        """A shape that merely broadcasts would train on in silence."""
        advantages = self._rule(batch)
        if not torch.is_tensor(advantages) or advantages.shape not in (batch.mask.shape, batch.mask.shape[:1]):
            raise InputError(
                f"The advantage rule {self._title} returned {getattr(advantages, 'shape', type(advantages).__name__)}. "
                f"It must return a tensor of shape ({len(batch.mask)},) or {tuple(batch.mask.shape)}."
            )
        return advantages.detach().to(batch.grpo)

    def _checked(self, batch: Responses) -> Tensor:
        """So would a NaN."""
        advantages = self._shaped(batch)
        if advantages.ndim == 2:
            advantages = advantages.where(advantages.isfinite() | (batch.mask != 0), 0.0)
        if not advantages.isfinite().all():
            raise InputError(
                f"The advantage rule {self._title} returned NaN or infinity. A reward of None reaches it as NaN."
            )
        return advantages
