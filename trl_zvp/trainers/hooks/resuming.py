"""What a checkpoint holds beside TRL's own state, and going on from one."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from datasets import IterableDataset
from torch import nn
from transformers import TrainerState

from trl_zvp import defaults
from trl_zvp.errors import InputError
from trl_zvp.patching import patched
from trl_zvp.store import upgrades
from trl_zvp.store.files import CLOCK, ROLLOUT_STATE
from trl_zvp.store.fingerprint import departure
from trl_zvp.store.record import trainer_record
from trl_zvp.store.saved_models import weights_folder
from trl_zvp.store.setup import read_setup
from trl_zvp.store.upgrades import EARLIER_DEFAULTS
from trl_zvp.trainers.hooks.held_out import HeldOutHooks


class ResumingHooks(HeldOutHooks):
    """Keeps the best model too."""

    _resumed: TrainerState | None = None  # as the checkpoint holds it, before the Trainer gives it a new length

    def begin_at(self, checkpoint: Path | None) -> None:
        """Forget an earlier call of `train`, and take from a checkpoint what must be known at the start."""
        self.tracker.start(self.train_dataset)
        self.budget.restart()
        self.forget_batch()
        self._resumed = None
        if checkpoint is None:
            return
        if (checkpoint / "trainer_state.json").exists():
            self._resumed = TrainerState.load_from_json(checkpoint / "trainer_state.json")
            self.tracker.epochs_done = int(self._resumed.epoch or 0)
        if ROLLOUT_STATE.exists(checkpoint):  # one from a stock GRPOTrainer has no settings of ours to keep
            record = trainer_record(checkpoint.parent)
            stored = (record.settings if record else {}) | ROLLOUT_STATE.read(checkpoint).get("settings", {})
            defaults.keep_stored_defaults(self.args, stored)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """PEFT turns an adapter that it loads into float32, and the run would go on in another precision."""
        dtypes = {name: weight.dtype for name, weight in self.model.named_parameters()}
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        for name, weight in self.model.named_parameters():
            if weight.dtype != dtypes.get(name, weight.dtype):
                weight.data = weight.data.to(dtypes[name])

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            state = self.tracker.state()
            state["micro_steps"] = self._step
            state["seconds"], state["update_seconds"] = self.budget.seconds, self.budget.update_seconds
            state["max_hours"] = self.args.max_hours
            state["settings"] = {name: getattr(self.args, name) for name in EARLIER_DEFAULTS}
            ROLLOUT_STATE.write(Path(output_dir), state)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        state = upgrades.with_clock(ROLLOUT_STATE.get(folder), CLOCK.get(folder))
        self.tracker.restore(state, self.state.global_step)
        self.budget.restart(state.get("seconds", 0.0), state["update_seconds"])
        more_hours = (self.args.max_hours or 0) > (state.get("max_hours") or math.inf)
        self.budget.resume(self.args, self.state, self.lr_scheduler, more_hours)
        if "micro_steps" in state:
            self._go_on_from(state["micro_steps"])
        self._find_best_checkpoint(folder.parent)
        self.weights_changed()

        stored = None if self.is_sharded else read_setup(checkpoint).get("fingerprint")
        with self.accelerator.autocast():
            how = departure(self.model, stored)
        if how:
            raise InputError(
                f"With {checkpoint} loaded, this is not the model that was trained: {how}. Resume on the same "
                "base model."
            )

    def _go_on_from(self, micro_steps: int) -> None:
        """TRL works this count out from the updates, which is wrong once an epoch has ended with a short update."""
        self._step = micro_steps
        if self.is_between_batches():
            self._buffered_inputs = []
        else:
            self.forget_batch()

    # A stream

    def _init_training_state(self, *args: object, **kwargs: object) -> tuple[int, int]:
        """The epoch to resume in, and the micro-batches to skip. The Trainer takes a stream's first pass for all."""
        place = super()._init_training_state(*args, **kwargs)
        stored = self._resumed
        if not (stored and stored.epoch and isinstance(self.train_dataset, IterableDataset)):
            return place
        # A stream's epoch is stored as the passes before this one, plus this one's updates as a share of `max_steps`.
        passes = math.ceil(stored.epoch) - 1
        length = self.args.max_steps if self.args.max_hours else stored.max_steps
        micro_batches = round((stored.epoch - passes) * length * self.args.gradient_accumulation_steps)
        return passes, 0 if self.args.ignore_data_skip else micro_batches

    def get_batch_samples(self, iterator: Iterator[object], count: int, device: torch.device) -> tuple[Any, ...]:
        """The Trainer would ask a stream that has ended again for each update up to `max_steps`."""
        samples = super().get_batch_samples(iterator, count, device)
        self.control.should_epoch_stop |= not samples[0]
        return samples

    # The best model

    def _evaluate(self, trial: object, *args: object, **kwargs: object) -> dict[str, float]:
        """The Trainer doesn't count the start among the candidates."""
        metrics = super()._evaluate(trial, *args, **kwargs)
        if self.args.load_best_model_at_end and self.state.global_step == 0 and self.state.best_metric is None:
            self.offer_the_start(metrics)
        return metrics

    def offer_the_start(self, metrics: dict[str, float]) -> None:
        """Make the weights from before the first update the best so far."""
        self._determine_best_metric(metrics, None)
        self.state.best_model_checkpoint = str(Path(self.args.output_dir, "checkpoint-0"))
        self._save_checkpoint(self.model_wrapped, trial=None)

    def _find_best_checkpoint(self, run: Path) -> None:
        """The stored path is of no use once the run has moved. If the checkpoint is gone, the choice starts anew."""
        if self.state.best_global_step is None or not self.args.load_best_model_at_end:
            return
        for folder in (Path(self.args.output_dir), run):
            if (best := folder / f"checkpoint-{self.state.best_global_step}").is_dir():
                self.state.best_model_checkpoint = str(best)
                return
        if self.state.best_model_checkpoint is None:
            self.state.best_metric = self.state.best_global_step = None

    def _load_best_model(self) -> None:
        """The Trainer doesn't look in the subfolder of a named adapter, and would keep the last weights."""
        checkpoint = self.state.best_model_checkpoint
        with patched(self.state, best_model_checkpoint=str(weights_folder(Path(checkpoint)))):
            super()._load_best_model()
        self.weights_changed()
