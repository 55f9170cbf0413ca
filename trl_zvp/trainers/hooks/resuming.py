"""What a checkpoint holds beside TRL's own state, and going on from one."""

from pathlib import Path
from typing import Any

from trl_zvp.errors import InputError
from trl_zvp.heads.choice import is_partitioned
from trl_zvp.patching import patched
from trl_zvp.store.files import ROLLOUT_STATE
from trl_zvp.store.fingerprint import departure
from trl_zvp.store.saved_models import weights_folder
from trl_zvp.store.setup import read_setup
from trl_zvp.trainers import checks
from trl_zvp.trainers.hooks.held_out import HeldOutHooks


class ResumingHooks(HeldOutHooks):
    @property
    def _is_sharded(self) -> bool:
        """One process can't run such a model by itself."""
        return self.is_fsdp_enabled or is_partitioned(self)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """PEFT turns an adapter that it loads into float32, and the run would go on in another precision."""
        dtypes = {name: weight.dtype for name, weight in self.model.named_parameters()}
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        for name, weight in self.model.named_parameters():
            if weight.dtype != dtypes.get(name, weight.dtype):
                weight.data = weight.data.to(dtypes[name])

    def _load_best_model(self) -> None:
        """The Trainer doesn't look in the subfolder of a named adapter, and would keep the last weights."""
        checkpoint = self.state.best_model_checkpoint
        with patched(self.state, best_model_checkpoint=str(weights_folder(Path(checkpoint)))):
            super()._load_best_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            ROLLOUT_STATE.write(Path(output_dir), self.tracker.state())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            state = ROLLOUT_STATE.read(Path(checkpoint)) if ROLLOUT_STATE.exists(Path(checkpoint)) else {}
            self.tracker.restore(state, self.state.global_step)
            self.tracker.deadline.resume(state, self.args, self.state, self.lr_scheduler)
            checks.warn_of_a_half_used_batch(self.args, self.state)
            checks.warn_of_a_rising_rate(self.lr_scheduler, self.state)
            stored = None if self._is_sharded else read_setup(checkpoint).get("behaviour")
            if how := departure(self.model, stored):
                raise InputError(
                    f"With {checkpoint} loaded, this is not the model that was trained: {how}. Resume on the same "
                    "base model. keep_base_model=True saves one that a script makes in memory."
                )
