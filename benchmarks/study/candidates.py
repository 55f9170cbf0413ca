"""The parts of the eight candidates for a method of our own. They are for rewards of 0 and 1, on one process."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from trl_zvp import ZVPTrainer
from trl_zvp.choices import CHOICES, Part
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.responses import Responses
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.rules import row_wise
from trl_zvp.method.rules.maxrl import maxrl
from trl_zvp.method.rules.right_only import right_only
from trl_zvp.method.rules.zvp import zvp_advantages
from trl_zvp.sampling.prompts.in_turn import InTurn, NumberedRow

FLOOR = 0.8  # of the first entropy that is logged


@row_wise
def halfway(batch: Responses) -> Tensor:
    """The mean of `right_only` and MaxRL."""
    return (right_only(batch) + maxrl(batch)) / 2


@row_wise
def shaped(batch: Responses) -> Tensor:
    """With RL-ZVP's term on top, in the form that doesn't reward stopping early."""
    return right_only(batch)[:, None] + zvp_advantages(batch.entropy, batch.mask, batch.signs, entropy_peak="running")


class Resting(InTurn):
    """A prompt with at most one wrong response sits out its next turn."""

    def __init__(self, data: Any, settings: Any) -> None:
        super().__init__(data, settings)
        self._solved: set[int] = set()

    def next_row(self) -> NumberedRow:
        while (row := super().next_row())[0] in self._solved:
            self._solved.remove(row[0])
        return row

    def note_round(self, rows: list[int], rollouts: Rollouts) -> None:
        self._solved |= {row for row, right in zip(rows, rollouts.right, strict=True) if (~right).sum() <= 1}


class _Floor(TrainerCallback):
    """Sets the target of TRL's adaptive entropy bonus, so that it needs no tuning."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not args.entropy_target and "entropy" in logs:
            args.entropy_target = FLOOR * logs["entropy"]


class CandidateTrainer(ZVPTrainer):
    """Takes three more values of `prompt_selection`: `"rest"`, `"replay"` and `"replay-rest"`.

    With replay, a prompt's latest right response takes the last place of its all-wrong group. It counts as just
    sampled, so its importance ratio starts at 1.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stored: dict[str, Any] = {}
        if self.args.use_adaptive_entropy:
            self.add_callback(_Floor)

    def roll_out(self, examples: list[dict[str, Any]]) -> Rollouts:
        sampled = super().roll_out(examples)
        if not (self.model.training and "replay" in self.choices.prompt_selection):
            return sampled
        groups = [list(group) for group in sampled.episodes]
        rewards, lengths, cut_off = (x.clone() for x in (sampled.rewards, sampled.lengths, sampled.cut_off))
        for index, group in enumerate(groups):
            prompt = str(group[0].prompt)
            if sampled.right[index].any():
                place = int(torch.nonzero(sampled.right[index])[-1])
                self._stored[prompt] = group[place], *(x[index, place] for x in (rewards, lengths, cut_off))
            elif sampled.kinds[index] == GroupKind.ALL_WRONG and prompt in self._stored:
                group[-1], rewards[index, -1], lengths[index, -1], cut_off[index, -1] = self._stored[prompt]
        return replace(self.classifier(rewards, lengths, cut_off), episodes=groups)


def register() -> None:
    """Let a config name the three selections."""
    CHOICES["prompt_selection"] |= {"rest": Part(Resting), "replay": Part(InTurn), "replay-rest": Part(Resting)}
