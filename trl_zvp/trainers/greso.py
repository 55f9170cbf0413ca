"""GRESO (arXiv 2506.02177): dynamic sampling that skips prompts which keep tying, before they cost a rollout."""

from typing import Any

from trl_zvp.config import GRESOConfig
from trl_zvp.groups import GroupKind
from trl_zvp.rollouts import Rollouts
from trl_zvp.skipping import PromptSkipper, round_size
from trl_zvp.trainers.dynamic_sampling import DynamicSamplingTrainer


class GRESOTrainer(DynamicSamplingTrainer):
    """A drop-in for `GRPOTrainer` that trains on mixed groups only, and learns which prompts not to try."""

    method = "greso"
    config_class = GRESOConfig
    _name = "GRESO"
    _tag_names = ["trl", "grpo", "greso"]
    _paper = {
        "title": "Act Only When It Pays: Efficient Reinforcement Learning for LLM Reasoning via Selective Rollouts",
        "id": "2506.02177",
    }

    def _round_size(self, missing: int, so_far: list[Rollouts]) -> int:
        tied_share = Rollouts.join(so_far).tied_share if so_far else 0.0
        floor = self.args.greso_min_round_size or min(64, self._batch_prompts)
        return round_size(missing, tied_share, self._batch_prompts, floor)

    def _next_prompt(self) -> int:
        # Ends, because no prompt is skipped more than 99 times in 100.
        while True:
            epoch, row = self._stream.epoch, next(self._stream)
            if not self._skipper.skips(row, epoch):
                self._past_first_epoch = epoch > 0
                return row
            self._skipped += 1

    def _note_round(self, rows: list[int], rollouts: Rollouts) -> None:
        for row, kind in zip(rows, rollouts.kinds.tolist(), strict=True):
            self._skipper.record(row, GroupKind(kind))

    def _note_batch(self, rollouts: Rollouts) -> None:
        if self._past_first_epoch:
            self._skipper.adapt(rollouts.share(GroupKind.ALL_RIGHT), rollouts.share(GroupKind.ALL_WRONG))
        metrics = self._metrics["train"]
        metrics["greso/p_easy"].append(self._skipper.p_easy)
        metrics["greso/p_hard"].append(self._skipper.p_hard)
        metrics["greso/skipped_prompts"] = [self._skipped]

    def _reset_rollout_state(self) -> None:
        super()._reset_rollout_state()
        args = self.args
        self._skipped = 0
        self._skipper = PromptSkipper(
            args.greso_p_easy,
            args.greso_p_hard,
            args.greso_p_step,
            args.greso_target_easy,
            args.greso_target_hard,
            args.seed,
        )

    def _rollout_state(self) -> dict[str, Any]:
        return {**super()._rollout_state(), "greso": {**self._skipper.state_dict(), "skipped": self._skipped}}

    def _restore_rollout_state(self, state: dict[str, Any]) -> None:
        super()._restore_rollout_state(state)
        if "greso" in state:
            self._skipper.load_state_dict(state["greso"])
            self._skipped = state["greso"]["skipped"]
