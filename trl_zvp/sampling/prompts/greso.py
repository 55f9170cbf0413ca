"""GRESO (arXiv 2506.02177): skip the prompts that keep tying, before they cost a rollout."""

import math
import random
from typing import Any

from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.sampling.prompts.in_turn import InTurn, NumberedRow

LEAST_EXPLORATION = 0.01
P_RANGE = (0.05, 0.95)
OVERSAMPLING = 1.25


class Skipping(InTurn):
    """Remembers each prompt's run of ties, and skips it the more often the longer that run is."""

    def __init__(self, data: Any, settings: Any) -> None:
        super().__init__(data, settings)
        self.p_easy, self.p_hard, self.skipped = settings.greso_p_easy, settings.greso_p_hard, 0
        self.runs: dict[int, int] = {}  # row: +n after n all-right groups, -n after n all-wrong
        self._past_first_epoch = False

    def skip_probability(self, row: int) -> float:
        """`1 - max(p ** z, 0.01)` for a run of z ties, so 0 for an unseen prompt."""
        run = self.runs.get(row, 0)
        return 1 - max((self.p_easy if run > 0 else self.p_hard) ** abs(run), LEAST_EXPLORATION)

    def next_row(self) -> NumberedRow:
        # Ends, because no prompt is skipped more than 99 times in 100.
        while True:
            epoch, (row, example) = self.epoch, super().next_row()
            # The draw depends on nothing else, so all processes and a resumed run agree.
            if random.Random(f"{self.settings.seed}/{epoch}/{row}").random() >= self.skip_probability(row):
                self._past_first_epoch = epoch > 0
                return row, example
            self.skipped += 1

    def round_size(self, missing: int, batch: int, tied_share: float) -> int:
        wanted = math.inf if tied_share >= 1 else OVERSAMPLING * missing / (1 - tied_share)
        # Rounding first keeps float noise from adding a prompt.
        return max(self.settings.greso_min_round_size or min(64, batch), math.ceil(round(min(batch, wanted), 9)))

    def note_round(self, rows: list[int], rollouts: Rollouts) -> None:
        """A tie on the other side starts a new run."""
        for row, kind in zip(rows, rollouts.kinds.tolist(), strict=True):
            if kind == GroupKind.ALL_RIGHT:
                self.runs[row] = max(self.runs.get(row, 0), 0) + 1
            elif kind == GroupKind.ALL_WRONG:
                self.runs[row] = min(self.runs.get(row, 0), 0) - 1
            elif kind == GroupKind.MIXED:
                self.runs.pop(row, None)

    def note_batch(self, rollouts: Rollouts) -> dict[str, float]:
        """Move each probability one step, so that a batch's share of such groups nears its target."""
        if self._past_first_epoch:
            self.p_easy = self._moved(self.p_easy, rollouts.share(GroupKind.ALL_RIGHT), self.settings.greso_target_easy)
            self.p_hard = self._moved(self.p_hard, rollouts.share(GroupKind.ALL_WRONG), self.settings.greso_target_hard)
        return {"greso/p_easy": self.p_easy, "greso/p_hard": self.p_hard, "greso/skipped_prompts": self.skipped}

    def state_dict(self) -> dict[str, Any]:
        own = {"p_easy": self.p_easy, "p_hard": self.p_hard, "runs": sorted(self.runs.items()), "skipped": self.skipped}
        return super().state_dict() | {"greso": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if own := state.get("greso"):
            self.p_easy, self.p_hard, self.skipped = own["p_easy"], own["p_hard"], own["skipped"]
            self.runs = dict(own["runs"])

    def _moved(self, p: float, share: float, target: float) -> float:
        p += self.settings.greso_p_step * ((share < target) - (share > target))
        return min(max(p, P_RANGE[0]), P_RANGE[1])
