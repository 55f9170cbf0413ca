"""Cut TRL's micro-batches anew, without the rows that are skipped, where no gradient changes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from trl.trainer.utils import pad

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.heads.micro_batches import Cut, ResponseSize, chunks, cut_by_tokens
from trl_zvp.trainers.skipping import BY_ROWS, PADDING, Batch, has_other_inputs, mixes_rows


class Share(NamedTuple):
    """What the loss must know of a micro-batch that TRL didn't cut."""

    rows: list[int]  # on each process. One that has none holds a masked row instead
    weight: float  # brings TRL's loss back to the normaliser of the micro-batch that it did cut

    def collectives(self, accelerator: Accelerator) -> dict[str, Callable[..., Tensor]]:
        """`gather` and `reduce` for TRL's metrics, which expect the same number of rows, all real, on each process."""
        if len(self.rows) == 1:
            return {}
        gather, reduce = accelerator.gather, accelerator.reduce

        def gather_real(values: Tensor) -> Tensor:
            counts = self.rows if values.ndim else [min(count, 1) for count in self.rows]
            values = torch.atleast_1d(values)
            padded = torch.cat([values, values.new_zeros(max(counts) - len(values), *values.shape[1:])])
            return torch.cat([part[:n] for part, n in zip(gather(padded).chunk(len(counts)), counts, strict=True)])

        def reduce_real(values: Tensor, *args: object, **kwargs: object) -> Tensor:
            return reduce(values if self.rows[accelerator.process_index] else torch.zeros_like(values), *args, **kwargs)

        return {"gather": gather_real, "reduce": reduce_real}


def rebatch(batches: list[Batch], args: MonitoredGRPOConfig, packed: bool, by_tokens: bool) -> list[Batch]:
    """The micro-batches of a rollout batch. Every process must call this. Each optimiser step keeps its rows.

    Packed rows are cut `by_tokens`, or else keep their number and come in the order of their groups.
    """
    if mixes_rows(args) or any(gather_object([has_other_inputs(batches[0])])):
        return batches
    # So many micro-batches in a row fall into one optimiser step, on every pass over the rollout batch.
    spans = chunks(batches, math.gcd(args.gradient_accumulation_steps, len(batches)))
    return [batch for span in spans for batch in _rebatch(span, args, packed, by_tokens)]


def _rebatch(batches: list[Batch], args: MonitoredGRPOConfig, packed: bool, by_tokens: bool) -> list[Batch]:
    own, size, rank = _describe(batches), len(batches[0]["row"]), args.process_index
    as_cut: Cut = [list(turn) for turn in zip(*gather_object([own]), strict=True)]
    rows = [row for turn in as_cut for part in turn for row in part]
    # In "bnpo" a row's weight depends on the others in its micro-batch.
    movable = packed and args.loss_type != "bnpo"
    if movable and by_tokens:
        cut = cut_by_tokens(rows, size, len(as_cut[0]))
    elif movable and len(as_cut[0]) == 1 and len(batches) > 1:  # on several processes this order would be slower
        cut = [[part] for part in chunks(sorted(rows), size)]
    elif all(row.runs for row in rows):
        return batches
    else:
        cut = [[[row for row in part if row.runs] for part in turn] for turn in as_cut]

    held = {row.place: values for pair in zip(batches, own, strict=True) for row, values in _split(*pair, packed)}
    if movable and by_tokens and len(as_cut[0]) > 1:
        wanted = {row.place for turn in cut for row in turn[rank]}
        for part in own:  # a micro-batch at a time, so that no process ever holds all rows
            leaving = [(r.place, _copied(held[r.place])) for r in part if r.runs and r.place not in wanted]
            arriving = {place: values for place, values in gather_object(leaving) if place in wanted}
            held |= send_to_device(arriving, batches[0]["advantages"].device)

    rebatched = []
    for batch, turn in zip(batches, cut, strict=True):
        places = sorted(row.place for row in turn[rank])
        new = _joined([held[place] for place in places]) if places else _masked_row(batch)
        weight: Any = len(places) / size if args.loss_type in BY_ROWS else 1.0
        if args.loss_type == "bnpo":
            weight = _trained_tokens(new) / _trained_tokens(batch)
        places = places or batch["row"][:1]
        lists = {"row": places, "runs": [True] * len(places), "rollouts": batch["rollouts"][:1] * len(places)}
        rebatched.append(batch | new | lists | {"share": Share([len(part) for part in turn], weight)})
    return rebatched


def _describe(batches: list[Batch]) -> list[list[ResponseSize]]:
    size = batches[0]["rollouts"][0].total.size(1)
    extents = [torch.stack([_extent(b["prompt_mask"].flip(1)), _extent(b["completion_mask"])], 1) for b in batches]
    return [
        [
            ResponseSize(place, place // size, prompt, response, runs)
            for place, (prompt, response), runs in zip(batch["row"], lengths, batch["runs"], strict=True)
        ]
        for batch, lengths in zip(batches, torch.stack(extents).tolist(), strict=True)
    ]


def _extent(mask: Tensor) -> Tensor:
    """Each row's length as far as its last real token, and 1 if it has none."""
    return ((mask != 0) * torch.arange(mask.size(1), device=mask.device)).amax(dim=1) + 1


def _split(batch: Batch, rows: list[ResponseSize], trim: bool) -> Iterator[tuple[ResponseSize, dict[str, Tensor]]]:
    """Padded rows keep their width, on which some models' positions depend."""
    for index, row in enumerate(rows):
        values = {key: batch[key][index] for key in PADDING if key in batch}
        yield row, _trimmed(values, row.prompt, row.response) if trim else values


def _trimmed(values: dict[str, Tensor], prompt: int, response: int) -> dict[str, Tensor]:
    return {
        key: x if x.ndim == 0 else x[-prompt:] if key.startswith("prompt") else x[:response]
        for key, x in values.items()
    }


def _copied(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """A pickled view would take its whole batch along."""
    return {key: x.to("cpu", copy=True) for key, x in values.items()}


def _joined(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return {
        key: pad(xs, PADDING[key], "left" if key.startswith("prompt") else "right") if xs[0].ndim else torch.stack(xs)
        for key, xs in columns.items()
    }


def _masked_row(batch: Batch) -> dict[str, Tensor]:
    """The least that takes a process through the same collective calls as the others. Its gradient is 0."""
    row = _joined([_trimmed({key: batch[key][0] for key in PADDING if key in batch}, 1, 1)])
    return row | {"completion_mask": torch.zeros_like(row["completion_mask"])}


def _trained_tokens(batch: Batch) -> Tensor:
    return (batch["completion_mask"] * batch.get("tool_mask", 1)).sum().clamp(min=1)
