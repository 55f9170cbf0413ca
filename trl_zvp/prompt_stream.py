"""An endless, resumable order of prompts that is the same on every process."""

import torch

from trl_zvp.errors import InputError


class PromptStream:
    """Row numbers of a data set, epoch after epoch, shuffled as TRL's sampler shuffles them for the same seed."""

    epoch: int
    position: int
    _order: list[int]

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self.size, self.seed, self.shuffle = size, seed, shuffle
        self._seek(0, 0)

    def __iter__(self) -> "PromptStream":
        return self

    def __next__(self) -> int:
        row = self._order[self.position]
        self.position += 1
        if self.position == self.size:
            self.epoch, self.position, self._order = self.epoch + 1, 0, self._next_order()
        return row

    def state_dict(self) -> dict[str, int]:
        """The place in the stream, as plain data."""
        return {"size": self.size, "epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go to the place that `state_dict` gave."""
        if state["size"] != self.size:
            raise InputError(
                f"The checkpoint was trained on {state['size']} prompts, and this data set has {self.size}. "
                "Resume with the same data, or start a new run from the checkpoint's weights."
            )
        self._seek(state["epoch"], state["position"])

    def _seek(self, epoch: int, position: int) -> None:
        self.epoch, self.position = epoch, position
        self._generator = torch.Generator().manual_seed(self.seed)
        for _ in range(epoch + 1):
            self._order = self._next_order()

    def _next_order(self) -> list[int]:
        if self.shuffle:
            return torch.randperm(self.size, generator=self._generator).tolist()
        return list(range(self.size))
