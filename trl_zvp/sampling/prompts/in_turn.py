"""Every prompt in turn."""

from typing import Any

import torch

from trl_zvp.errors import InputError
from trl_zvp.method.rollouts import Rollouts


class InTurn:
    """Rows of a data set, epoch after epoch, in the order of TRL's sampler. It is the same on every process."""

    epoch: int
    position: int
    _order: list[int]

    def __init__(self, size: int, settings: Any) -> None:
        self.size, self.settings = size, settings
        self._seek(0, 0)

    def next_row(self) -> int:
        row = self._order[self.position]
        self.position += 1
        if self.position == self.size:
            self.epoch, self.position, self._order = self.epoch + 1, 0, self._next_order()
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
            return self._seek(*divmod(state["rollouts"] // self.settings.num_generations, self.size))
        if stream["size"] != self.size:
            raise InputError(
                f"The checkpoint was trained on {stream['size']} prompts, and this data set has {self.size}. "
                "Resume with the same data, or start a new run from the checkpoint's weights."
            )
        self._seek(stream["epoch"], stream["position"])

    def _seek(self, epoch: int, position: int) -> None:
        self.epoch, self.position = epoch, position
        self._generator = torch.Generator().manual_seed(self.settings.seed)
        for _ in range(epoch + 1):
            self._order = self._next_order()

    def _next_order(self) -> list[int]:
        if self.settings.shuffle_dataset:
            return torch.randperm(self.size, generator=self._generator).tolist()
        return list(range(self.size))
