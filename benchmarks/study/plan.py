"""The values of PROTOCOL.md."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.study import rules

Methods = dict[str, dict[str, Any]]  # as `compare` takes them

REGIMES = ("hard", "easy")
GROUP, PROMPTS, DEPTH = 8, 4, 8  # responses to a prompt, prompts in an update, updates on a rollout batch
METHODS: Methods = {
    "grpo": {"method": "grpo"},
    "zvp": {"method": "zvp"},
    "zvp-running": {"method": "zvp", "zvp_entropy_peak": "running"},
    "ngrpo": {"method": "ngrpo"},
    "maxrl": {"method": "maxrl"},
    "ds": {"method": "ds"},
    "zvp-greso": {"method": "zvp", "prompt_selection": "greso"},
    "zvp-fill": {"method": "zvp", "tied_groups": "fill"},
}
CANDIDATES: Methods = {
    rule.__name__.replace("_", "-"): {"advantage_rule": rule}
    for rule in (rules.maxrl_zvp, rules.right_only, rules.fork_credit, rules.confident_ties)
}
FROZEN = "right-only"  # the candidate that goes on to the test seeds

CURES: Methods = {name: METHODS[name] for name in ("grpo", "zvp-running")}
CURES["zvp-guard"] = {"method": "zvp", "zvp_collapse_guard": True}
COLLAPSED_LENGTH = 2


@dataclass(frozen=True)
class Plan:
    """The sizes. Tests shrink them."""

    supervised_steps: dict[str, int] = field(default_factory=lambda: {"hard": 190, "easy": 8000})
    middle_rate: dict[str, float] = field(default_factory=lambda: {"hard": 2e-4, "easy": 1e-4})
    updates: int = 200
    train_problems: int = 256
    scored_problems: int = 512
    search_seeds: tuple[int, ...] = (100, 101)
    seeds: int = 5
    main_seeds: int = 10  # for GRPO, RL-ZVP and the frozen candidate
    sums_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sums_seeds: tuple[int, ...] = tuple(range(10, 26))
    sums_updates: int = 16
