"""RL-ZVP: GRPO, plus an entropy-shaped advantage for the groups whose rewards tie."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from trl_zvp.advantages import zvp_advantages
from trl_zvp.callbacks.alarms import Alarms
from trl_zvp.config import ZVPConfig
from trl_zvp.errors import ZVPWarning
from trl_zvp.trainers.monitored import MonitoredGRPOTrainer, same_arguments_as_grpo

_TITLE = (
    "No Prompt Left Behind: Exploiting Zero-Variance Prompts in LLM Reinforcement Learning via Entropy-Guided "
    "Advantage Shaping"
)


class ZVPTrainer(MonitoredGRPOTrainer):
    """A drop-in for `GRPOTrainer` that also learns from groups that are all right or all wrong.

    Takes `GRPOTrainer`'s arguments. `args` may be a `ZVPConfig`, or a `GRPOConfig` or `None` for the paper's defaults.
    """

    method = "zvp"
    config_class = ZVPConfig
    _name = "RL-ZVP"
    _tag_names = ["trl", "grpo", "rl-zvp"]
    _paper = {
        "title": _TITLE,
        "id": "2509.21880",
        "citation": (
            "@article{le2025noprompt,\n"
            f"    title  = {{{{{_TITLE}}}}},\n"
            "    author = {Thanh-Long V. Le and Myeongho Jeon and Kim Vu and Viet Lai and Eunho Yang},\n"
            "    year   = 2025,\n"
            "    eprint = {arXiv:2509.21880},\n"
            "}"
        ),
    }

    @same_arguments_as_grpo
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._shapes and self.is_world_process_zero():
            for conflict in _conflicts(self.args):
                warnings.warn(conflict, ZVPWarning, stacklevel=2)

    @property
    def _shapes(self) -> bool:
        return self.args.zvp_alpha * (self.args.zvp_positive_weight + self.args.zvp_negative_weight) > 0

    def _shaped_term(self, entropy: torch.Tensor, mask: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
        return zvp_advantages(
            entropy,
            mask,
            signs,
            alpha=self.args.zvp_alpha,
            positive_weight=self.args.zvp_positive_weight,
            negative_weight=self.args.zvp_negative_weight,
            shaping=self.args.zvp_shaping,
            entropy_peak=self.args.zvp_entropy_peak,
        )

    def _make_alarms(self) -> Alarms:
        args = self.args
        penalises = args.zvp_alpha * args.zvp_negative_weight > 0
        papers_formula = args.zvp_shaping == "asymmetric" and args.zvp_entropy_peak == "response"
        return Alarms(shaping=self._shapes, rewards_stopping=penalises and papers_formula)


def _conflicts(args: ZVPConfig) -> Iterator[str]:
    if args.top_entropy_quantile < 1:
        yield (
            f"top_entropy_quantile={args.top_entropy_quantile} masks the low-entropy tokens, the very ones that RL-ZVP "
            "penalises most in all-wrong groups. Set it to 1.0."
        )
    if args.importance_sampling_level == "sequence":
        yield (
            "importance_sampling_level='sequence' gives all tokens of a response one ratio, which averages RL-ZVP's "
            "token-level shaping away. Set it to 'token'."
        )
    if (
        args.use_vllm
        and args.vllm_importance_sampling_correction
        and args.vllm_importance_sampling_mode == "sequence_mask"
    ):
        yield (
            "vllm_importance_sampling_mode='sequence_mask' can drop whole long responses, and RL-ZVP's shaping with "
            "them. Set it to 'token_truncate'."
        )
