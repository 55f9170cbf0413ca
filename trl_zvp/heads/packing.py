"""Lay a padded batch out as one row of real tokens, with each prompt once.

A response's part starts with its prompt's last token and ends before its own last one. So every position predicts at
most one label, and any head can score the row as it is.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
# Attention pads a row to the longest of its bucket. A row shorter than this share of that starts the next bucket.
_BUCKET_FILL = 0.7


@dataclass(frozen=True)
class Rows:
    """How attention finds the sequences in the packed row: as buckets of causal rows, padded at the right."""

    # The sizes are those of tensors, and not numbers, so that a compiled graph serves them all.
    buckets: list[Tensor]  # each is `(rows, width)`, and gives every cell's packed token
    restore: Tensor  # for each packed token, a cell that holds it, counted through the buckets in turn

    def split(self, values: Tensor) -> list[Tensor]:
        """From `(tokens, ...)` to `(rows, width, ...)` for each bucket."""
        cells = torch.cat([bucket.flatten() for bucket in self.buckets]).to(values.device)
        # index_select sums the gradients of a shared prompt, and on a CPU in a fixed order.
        parts = values.index_select(0, cells).split([bucket.numel() for bucket in self.buckets])
        return [part.unflatten(0, bucket.shape) for part, bucket in zip(parts, self.buckets, strict=True)]

    def join(self, buckets: list[Tensor]) -> Tensor:
        """The reverse of `split`."""
        cells = torch.cat([bucket.flatten(0, 1) for bucket in buckets])
        return cells.index_select(0, self.restore.to(cells.device))


@dataclass(frozen=True)
class Packed:
    """Each tensor is `(tokens,)`."""

    source: Tensor  # where the token lies in the flattened batch
    positions: Tensor
    predicts: Tensor  # whether the token after it has a label
    rows: Rows

    def inputs(self, input_ids: Tensor) -> dict[str, Tensor | Rows]:
        """The backbone's arguments, from the batch that was packed."""
        return {
            "input_ids": input_ids.take(self.source[None]),
            "position_ids": self.positions[None],
            "packed_rows": self.rows,
            # transformers takes a mask of four dimensions as finished, and so builds none of tokens x tokens.
            "attention_mask": input_ids.new_ones(1, 1, 1, 1, dtype=torch.bool),
        }


def pack(input_ids: Tensor, attention_mask: Tensor, labels: Tensor, one_bucket: bool = False) -> Packed | None:
    """Pack a `(B, S)` batch. `None` if a row has a gap in its mask, or a response without a prompt."""
    device, width = input_ids.device, input_ids.size(1)
    input_ids, attention_mask, labelled = input_ids.cpu(), attention_mask.cpu().bool(), labels.cpu() != IGNORED
    sources, positions, own, sequences = [], [], [], []
    prompts: dict[bytes, Tensor] = {}
    size = 0

    def append(row: int, origin: int, start: int, end: int, is_own: bool) -> Tensor:
        nonlocal size
        columns = torch.arange(start, end)
        sources.append(row * width + columns)
        positions.append(columns - origin)
        own.append(labelled[row, start + 1 : end + 1] & is_own)
        size += len(columns)
        return torch.arange(size - len(columns), size)

    for row in labelled.any(dim=1).nonzero()[:, 0].tolist():
        origin = int(attention_mask[row].nonzero()[0])
        first, last = labelled[row].nonzero()[[0, -1], 0].tolist()
        if first <= origin or not attention_mask[row, origin:last].all():
            return None
        prompt = input_ids[row, origin : first - 1].numpy().tobytes()
        if prompt not in prompts:
            prompts[prompt] = append(row, origin, origin, first - 1, False)
        sequences.append(torch.cat([prompts[prompt], append(row, origin, first - 1, last, True)]))
    if not sequences:  # one token keeps the loss a function of the weights, which other processes count on
        sequences.append(append(0, 0, 0, 1, False))
    source, position, predicts = (torch.cat(parts).to(device) for parts in (sources, positions, own))
    return Packed(source, position, predicts, _bucket(sequences, size, 0 if one_bucket else _BUCKET_FILL, device))


def _bucket(sequences: list[Tensor], tokens: int, fill: float, device: torch.device) -> Rows:
    buckets: list[list[Tensor]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        if not buckets or len(sequence) < fill * len(buckets[-1][0]):
            buckets.append([])
        buckets[-1].append(sequence)
    tables = [pad_sequence(bucket, batch_first=True, padding_value=tokens) for bucket in buckets]
    cells = torch.cat([table.flatten() for table in tables])
    restore = cells.new_zeros(tokens + 1).scatter_reduce(0, cells, torch.arange(len(cells)), "amax")[:tokens]
    # Padding may hold any token: nothing before it in a causal row sees it, and its own output is dropped.
    return Rows([table.clamp(max=tokens - 1).to(device) for table in tables], restore.to(device))
