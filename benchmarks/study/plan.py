"""The values of PROTOCOL.md."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.study import candidates, maze, spelling

Methods = dict[str, dict[str, Any]]  # as `compare` takes them

SMALL_TASKS = {"maze": maze, "spelling": spelling}
TASKS = (*SMALL_TASKS, "sums")
LONG = "maze-long"
GROUP, PROMPTS = 8, 4  # responses to a prompt, and prompts in an update
DEPTH = 8  # updates on a rollout batch of the maze

_RIGHT_ONLY: dict[str, Any] = {"advantage_rule": "right_only"}
CANDIDATES: Methods = {
    "right-only": _RIGHT_ONLY,
    "halfway": {"advantage_rule": candidates.halfway},
    "right-only+replay": _RIGHT_ONLY | {"prompt_selection": "replay"},
    "right-only+rest": _RIGHT_ONLY | {"prompt_selection": "rest"},
    "right-only+zvp": {"advantage_rule": candidates.shaped},
    "right-only+floor": _RIGHT_ONLY | {"use_adaptive_entropy": True, "entropy_target": 0.0},
    "halfway+replay": {"advantage_rule": candidates.halfway, "prompt_selection": "replay"},
    "right-only+replay+rest": _RIGHT_ONLY | {"prompt_selection": "replay-rest"},
}
FROZEN = "right-only"  # the candidate that goes on to the test
_PAPER: dict[str, Any] = {"method": "zvp", "zvp_entropy_peak": "response"}  # the paper's formula is not the default
METHODS: Methods = {"grpo": {}, "zvp": _PAPER, FROZEN: CANDIDATES[FROZEN]}
# What the test's short trials chose. All three methods got the same rate.
TUNED_RATES = {"maze": 1.3e-4, "spelling": 6e-5, "sums": 6e-4, LONG: 1.3e-4}
TUNED_ALPHAS = {"maze": 0.1, "spelling": 0.1, "sums": 0.1, LONG: 0.032}
RATE_FACTORS = (0.5, 2)  # of GRPO's tuned rate, as a check on the search

CURES: Methods = {
    "grpo": {"method": "grpo"},
    "zvp-running": {"method": "zvp", "zvp_entropy_peak": "running"},
    "zvp-guard": _PAPER | {"zvp_collapse_guard": True},
}
# How the page names a method whose key doesn't say what it ran.
TITLES = {
    "zvp": "zvp, paper's formula",
    "zvp-running": "zvp, running peak",
    "zvp-guard": "zvp, paper's formula with the guard",
    "right-only": "right_only",
}
COLLAPSED_LENGTH = 2


@dataclass(frozen=True)
class Sizes:
    """Tests shrink them."""

    supervised_steps: dict[str, int] = field(default_factory=lambda: {"maze": 190, "spelling": 400})
    middle_rate: dict[str, float] = field(default_factory=lambda: {"maze": 2e-4, "spelling": 3e-4, "sums": 3e-4})
    updates: int = 200
    train_problems: int = 256
    scored_problems: int = 512
    search_seeds: tuple[int, ...] = (100, 101)
    seeds: tuple[int, ...] = tuple(range(200, 210))
    later_seeds: tuple[int, ...] = tuple(range(300, 310))
    side_seeds: int = 5  # for the long maze, and the check on the search
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sums_updates: int = 24
    sums_problems: int = 96
    collapse_seeds: tuple[int, ...] = tuple(range(10, 26))
    collapse_updates: int = 16
