"""GRESO's rules (arXiv 2506.02177): which prompts to skip before a rollout, and how many to take."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

from trl_zvp.groups import GroupKind

LEAST_EXPLORATION = 0.01
P_RANGE = (0.05, 0.95)
OVERSAMPLING = 1.25


def round_size(missing: int, tied_share: float, batch: int, floor: int) -> int:
    """Prompts to roll out next, when the batch lacks `missing` mixed groups and `tied_share` have tied so far."""
    wanted = math.inf if tied_share >= 1 else OVERSAMPLING * missing / (1 - tied_share)
    # Rounding first keeps float noise from adding a prompt.
    return max(floor, math.ceil(round(min(batch, wanted), 9)))


@dataclass
class PromptSkipper:
    """Remembers each prompt's run of ties, and skips it the more often the longer that run is."""

    p_easy: float = 0.5
    p_hard: float = 0.5
    p_step: float = 0.01
    target_easy: float = 1 / 12
    target_hard: float = 1 / 6
    seed: int = 0
    runs: dict[int, int] = field(default_factory=dict)  # row: +n after n all-right groups, -n after n all-wrong

    def skip_probability(self, row: int) -> float:
        """`1 - max(p ** z, 0.01)` for a run of z ties, so 0 for an unseen prompt."""
        run = self.runs.get(row, 0)
        return 1 - max((self.p_easy if run > 0 else self.p_hard) ** abs(run), LEAST_EXPLORATION)

    def skips(self, row: int, epoch: int) -> bool:
        """Draw whether to skip. The draw depends on nothing else, so all processes and a resumed run agree."""
        return random.Random(f"{self.seed}/{epoch}/{row}").random() < self.skip_probability(row)

    def record(self, row: int, kind: GroupKind) -> None:
        """Note a prompt's latest result. A tie on the other side starts a new run."""
        run = self.runs.get(row, 0)
        if kind == GroupKind.ALL_RIGHT:
            self.runs[row] = max(run, 0) + 1
        elif kind == GroupKind.ALL_WRONG:
            self.runs[row] = min(run, 0) - 1
        elif kind == GroupKind.MIXED:
            self.runs.pop(row, None)

    def adapt(self, easy_share: float, hard_share: float) -> None:
        """Move each probability one step, so that a batch's share of such groups nears its target."""
        self.p_easy = self._moved(self.p_easy, easy_share, self.target_easy)
        self.p_hard = self._moved(self.p_hard, hard_share, self.target_hard)

    def state_dict(self) -> dict[str, Any]:
        """What training has changed, as plain data."""
        return {"p_easy": self.p_easy, "p_hard": self.p_hard, "runs": sorted(self.runs.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        self.p_easy, self.p_hard, self.runs = state["p_easy"], state["p_hard"], dict(state["runs"])

    def _moved(self, p: float, share: float, target: float) -> float:
        p += self.p_step * ((share < target) - (share > target))
        return min(max(p, P_RANGE[0]), P_RANGE[1])
