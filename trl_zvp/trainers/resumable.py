"""Counters, the rollout budget, and a resume that continues the same run."""

from pathlib import Path
from typing import Any

from torch.utils.data import Sampler
from trl import GRPOTrainer

from trl_zvp.checkpoints import last_whole_checkpoint
from trl_zvp.errors import InputError
from trl_zvp.records import ROLLOUT_STATE_FILE, read_record, write_record


class BudgetSpent(Exception):
    """Ends training from inside a step, when the rollout budget can't fill another batch."""


class ResumableTrainer(GRPOTrainer):
    """Stores what `_rollout_state` gives with each checkpoint."""

    rollouts = 0  # responses sampled for training, on all processes
    generated_tokens = 0

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train. `resume_from_checkpoint=True` takes the last whole checkpoint, passing over one that a crash cut."""
        if resume_from_checkpoint is True:
            run = Path(self.args.output_dir)
            found = last_whole_checkpoint(run, self.args.world_size, self.args.save_only_model)
            if found is None:
                raise InputError(f"There is no whole checkpoint in {run} to resume from.")
            resume_from_checkpoint = str(found)
        self._reset_rollout_state()
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _reset_rollout_state(self) -> None:
        self.rollouts = self.generated_tokens = 0
        # TRL keeps these from an earlier call, and would train on the rest of that call's last batch.
        self._step, self._buffered_inputs = 0, None

    def _rollout_state(self) -> dict[str, Any]:
        return {"rollouts": self.rollouts, "generated_tokens": self.generated_tokens}

    def _restore_rollout_state(self, state: dict[str, Any]) -> None:
        """`state` lacks the keys of other trainers. From a stock `GRPOTrainer` it is empty."""
        args = self.args
        micro_steps = self.state.global_step * args.gradient_accumulation_steps
        batches = -(-micro_steps // (args.steps_per_generation * args.num_iterations))
        self.rollouts = state.get("rollouts", batches * args.generation_batch_size)
        self.generated_tokens = state.get("generated_tokens", 0)

    def _get_train_sampler(self, dataset: Any = None) -> Sampler[int]:
        self._sampler = super()._get_train_sampler(dataset)
        if len(self._sampler) == 0:
            raise InputError(
                f"The training set has {len(self.train_dataset)} prompts, but one rollout batch takes "
                f"{self.args.generation_batch_size // self.num_generations}. Add data, or lower the batch size."
            )
        return self._sampler

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            write_record(Path(output_dir, ROLLOUT_STATE_FILE), self._rollout_state())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        path = Path(checkpoint, ROLLOUT_STATE_FILE)
        self._restore_rollout_state(read_record(path) if path.exists() else {})
        # TRL's sampler draws one order an epoch and has no set_epoch: it would repeat the first epoch's order.
        if hasattr(self, "_sampler"):
            for _ in range(int(self.state.epoch or 0)):
                next(iter(self._sampler))

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed at its last step, the Trainer would take one more.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        try:
            super()._run_epoch(*args, **kwargs)
        except BudgetSpent:
            self.model.zero_grad()
            self.control.should_training_stop = True
            if self.args.save_strategy != "no":
                self._save_checkpoint(self.model_wrapped, trial=None)
