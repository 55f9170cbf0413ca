"""Every prompt in turn."""

import hashlib
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

import torch

from trl_zvp.errors import InputError
from trl_zvp.method.rollouts import Rollouts

NumberedRow = tuple[int, dict[str, Any]]  # a number that is the same in every epoch, and the example


class InTurn:
    """Rows of a data set or a stream, epoch after epoch, in TRL's order. It is the same on every process."""

    epoch: int
    position: int

    def __init__(self, data: Any, settings: Any) -> None:
        self._data, self.settings = data, settings
        self.size = len(data) if isinstance(data, Sized) else None
        self._generator, self._orders_drawn = torch.Generator().manual_seed(settings.seed), 0
        self._seek(0, 0)

    def next_row(self) -> NumberedRow:
        row, self.position = self._upcoming, self.position + 1
        self._advance()
        return row

    def round_size(self, missing: int, batch: int, tied_share: float) -> int:
        """Prompts for the next round, when a `batch` lacks `missing` groups and `tied_share` have tied so far."""
        return batch

    def note_round(self, rows: list[int], rollouts: Rollouts) -> None:
        """Take in a round's results."""

    def note_batch(self, rollouts: Rollouts) -> dict[str, float]:
        """Take in all rounds of a full batch, and return metrics."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"prompt_stream": {"size": self.size, "epoch": self.epoch, "position": self.position}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A trainer that kept no stream has used as many prompts as it has rolled out."""
        stream = state.get("prompt_stream")
        if stream is None:
            used = state["rollouts"] // self.settings.num_generations
            return self._seek(*divmod(used, self.size or used + 1))
        if stream["size"] != self.size:
            raise InputError(
                f"The checkpoint was trained on {stream['size']} prompts, and this data set has {self.size}. "
                "Resume with the same data, or start a new run from the checkpoint's weights."
            )
        self._seek(stream["epoch"], stream["position"])

    def _seek(self, epoch: int, position: int) -> None:
        self.epoch, self.position, self._rows = epoch, position, self._epoch_from(epoch, position)
        self._advance()

    def _advance(self) -> None:
        if upcoming := next(self._rows, None):
            self._upcoming: NumberedRow = upcoming
        elif self.position == 0:
            raise InputError("train_dataset has no rows. A stream must give them again in each epoch.")
        else:
            self._seek(self.epoch + 1, 0)

    def _epoch_from(self, epoch: int, position: int) -> Iterator[NumberedRow]:
        seed, shuffles = self.settings.seed, self.settings.shuffle_dataset
        if self.size is None:
            stream = self._data.shuffle(seed=seed) if shuffles else self._data.map()  # a copy, with its own epoch
            stream.set_epoch(epoch)
            # A shuffled stream doesn't tell a row's place, so a row is known by its content.
            digests = ((hashlib.sha256(repr(row).encode()), row) for row in islice(stream, position, None))
            return ((int(digest.hexdigest()[:13], 16), row) for digest, row in digests)
        order = self._order(epoch) if shuffles else torch.arange(self.size)
        return ((row, self._data[row]) for row in order[position:].tolist())

    def _order(self, epoch: int) -> torch.Tensor:
        """TRL's sampler draws the orders of all epochs from one generator, so a resumed run draws the earlier ones."""
        if self._orders_drawn > epoch:
            self._generator.manual_seed(self.settings.seed)
            self._orders_drawn = 0
        while self._orders_drawn <= epoch:
            order = torch.randperm(len(self._data), generator=self._generator)
            self._orders_drawn += 1
        return order
