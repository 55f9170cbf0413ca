"""The values of PROTOCOL.md."""

from dataclasses import dataclass, field
from typing import Any

REGIMES = ("hard", "easy")
GROUP = 8


@dataclass(frozen=True)
class Method:
    trainer: str  # as in `trl-zvp train --method`
    settings: dict[str, Any] = field(default_factory=dict)
    rollout_budget: bool = False
    flipped: float = 0.0  # share of the training grader's verdicts


MAIN = {
    "grpo": Method("grpo"),
    "zvp": Method("zvp"),
    "zvp-running": Method("zvp", {"zvp_entropy_peak": "running"}),
    "ds-r": Method("ds", rollout_budget=True),
    "ds-g": Method("ds"),
    "greso-r": Method("greso", {"greso_min_round_size": 4}, rollout_budget=True),
    "greso-g": Method("greso", {"greso_min_round_size": 4}),
}
VARIANTS = {
    "zvp-no-wrong": Method("zvp", {"zvp_negative_weight": 0.0}),
    "zvp-no-right": Method("zvp", {"zvp_positive_weight": 0.0}),
    "zvp-constant": Method("zvp", {"zvp_shaping": "constant"}),
    "zvp-symmetric": Method("zvp", {"zvp_shaping": "symmetric"}),
    **{f"zvp-alpha-{alpha}": Method("zvp", {"zvp_alpha": alpha}) for alpha in (0.05, 0.2, 1.0)},
    "grpo-noisy": Method("grpo", flipped=0.05),
    "zvp-noisy": Method("zvp", flipped=0.05),
}
METHODS = MAIN | VARIANTS
GUARDED = {"zvp-guard": Method("zvp", {"zvp_collapse_guard": True})}
COLLAPSE_METHODS = {"plain": ("grpo", "zvp", "zvp-running", *GUARDED), "chat": ("grpo", "zvp", "zvp-running")}
COLLAPSE_TOKENS = {"plain": 12, "chat": 32}
COLLAPSE_PROMPTS = {"plain": 4, "chat": 2}
COLLAPSED_LENGTH = 2


@dataclass(frozen=True)
class Plan:
    """The sizes. Tests shrink them."""

    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)
    search_seeds: tuple[int, ...] = (100, 101)
    learning_rates: tuple[float, ...] = (2e-5, 6e-5, 2e-4)
    hard_accuracy: float = 0.03
    easy_all_right: float = 0.65
    steps: int = 32
    prompts: int = 16
    train_problems: int = 256
    scored_problems: int = 512
    max_sampling_rounds: int = 100
    collapse_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    collapse_seeds: tuple[int, ...] = (0, 1, 2, 3)
    collapse_steps: int = 16

    @property
    def rollouts(self) -> int:
        return self.steps * self.prompts * GROUP
