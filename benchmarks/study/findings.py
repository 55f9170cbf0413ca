"""From the study's tables to paired differences, and to verdicts on the paper's claims."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.study import tables
from trl_zvp.method.scores import Estimate, estimate_difference

BASELINES = {"zvp-noisy": "grpo-noisy"}
# The paper's claim, then the regime, and the method that it puts ahead of the other.
CLAIMS = [
    *(
        (claim, regime, "zvp", other)
        for claim, other in [
            ("RL-ZVP beats GRPO", "grpo"),
            ("It beats dynamic sampling at equal rollouts", "ds-r"),
            ("It beats GRESO at equal rollouts", "greso-r"),
            ("It beats dynamic sampling at equal updates", "ds-g"),
            ("It beats GRESO at equal updates", "greso-g"),
        ]
        for regime in ("hard", "easy")
    ),
    ("The all-wrong groups contribute", "hard", "zvp", "zvp-no-wrong"),
    ("The all-right groups contribute", "hard", "zvp", "zvp-no-right"),
    ("Entropy beats a constant advantage", "hard", "zvp", "zvp-constant"),
    ("The asymmetric form beats the symmetric one", "hard", "zvp", "zvp-symmetric"),
    *((f"Alpha 0.1 beats {alpha}", "hard", "zvp", f"zvp-alpha-{alpha}") for alpha in (0.05, 0.2, 1.0)),
]


def verdict(difference: Estimate, above: str = "better", below: str = "worse") -> str:
    if difference.low == difference.high == 0:
        return "identical"
    return above if difference.low > 0 else below if difference.high < 0 else "within noise"


@dataclass
class Results:
    """The rows of results.csv."""

    rows: list[dict[str, str]]

    @classmethod
    def read(cls, folder: Path) -> "Results":
        return cls(tables.read(folder, "results"))

    def by_seed(self, regime: str, method: str, column: str = "acc@8") -> dict[str, float]:
        key = {"regime": regime, "method": method}
        return {row["seed"]: float(row[column]) for row in self.rows if tables.matches(row, key)}

    def mean(self, regime: str, method: str, column: str = "acc@8") -> float:
        return fmean(self.by_seed(regime, method, column).values())

    def difference(self, regime: str, method: str, other: str | None = None, column: str = "acc@8") -> Estimate:
        """`method` minus `other`, or minus its GRPO, paired by seed."""
        ours = self.by_seed(regime, method, column)
        theirs = self.by_seed(regime, other or BASELINES.get(method, "grpo"), column)
        return estimate_difference([[ours[seed] - theirs[seed] for seed in ours]])
