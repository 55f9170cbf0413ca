"""Bring a group's responses back together after TRL has shuffled them, so that they can share their prompt."""

import math
from typing import Any

import torch
from trl.trainer.utils import pad

Batch = dict[str, Any]
# In these a response's weight doesn't depend on the others in its micro-batch, as it does in "bnpo".
_ROW_WISE_LOSSES = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


def regroup(batches: list[Batch], args: Any) -> list[Batch]:
    """The micro-batches of a rollout batch, with rows in the order of their `row` wherever no gradient changes."""
    # So many micro-batches in a row fall into one optimiser step, on every pass over the rollout batch.
    span = math.gcd(args.gradient_accumulation_steps, len(batches))
    if (
        span == 1
        or args.loss_type not in _ROW_WISE_LOSSES
        or args.top_entropy_quantile < 1  # these three are taken over a micro-batch
        or args.entropy_coef
        or args.use_adaptive_entropy
        or "pixel_values" in batches[0]
    ):
        return batches
    return [batch for start in range(0, len(batches), span) for batch in _sorted(batches[start : start + span])]


def _sorted(batches: list[Batch]) -> list[Batch]:
    rows = torch.tensor([batch["row"] for batch in batches]).flatten()
    # TRL has trimmed each micro-batch to its own longest response.
    joined = {
        key: pad([batch[key] for batch in batches]).flatten(0, 1)
        for key, value in batches[0].items()
        if torch.is_tensor(value) and value.ndim
    }
    return [
        batches[0] | {key: value[part] for key, value in joined.items()} | {"row": rows[part].tolist()}
        for part in rows.argsort().view(len(batches), -1)
    ]
