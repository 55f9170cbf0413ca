"""What a trainer leaves for others: the model, and the records of its task and its training."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl import is_conversational

from trl_zvp.choices import Method
from trl_zvp.config import LENGTH
from trl_zvp.data.overlap import data_digest
from trl_zvp.data.templates import infer_template
from trl_zvp.errors import warn
from trl_zvp.patching import patched
from trl_zvp.publishing import contents
from trl_zvp.redaction import without_secrets
from trl_zvp.store import upgrades
from trl_zvp.store.files import RUN
from trl_zvp.store.fingerprint import Fingerprint, fingerprint_of
from trl_zvp.store.folders import drafting, naming_a_full_disk
from trl_zvp.store.loading import architecture_name
from trl_zvp.store.record import RunRecord
from trl_zvp.store.saved_models import weights_digest
from trl_zvp.store.setup import Setup, write_setup
from trl_zvp.task import SETTINGS, Code, Task
from trl_zvp.trainers.base_model import AdapterBase
from trl_zvp.trainers.hooks.resuming import ResumingHooks


class StoringHooks(ResumingHooks):
    """Whoever builds it hands it the method, and the rewards, tools and environments as the user gave them."""

    model: PreTrainedModel
    choices: Method
    code: list[Code]

    @cached_property
    def task(self) -> Task:  # type: ignore[override]  # a cached_property can be assigned
        """A script's task, worked out from the trainer's arguments. A recipe assigns its own."""
        settings = {name: getattr(self.args, name) for name in SETTINGS}
        data = self.train_dataset
        name = data.info.dataset_name if data.info.dataset_name != data.info.builder_name else None
        is_chat = is_conversational(next(iter(data)))
        return Task(self.code, settings, infer_template(data), data=name, is_chat=is_chat, columns=data.column_names)

    @cached_property
    def base(self) -> AdapterBase | None:
        return self.find_base()

    def find_base(self) -> AdapterBase | None:
        """Where an adapter's base model can be loaded from."""
        if not is_peft_model(self.model) or not self.args.should_save:
            return None
        return AdapterBase.of(self.model, self.model_revision)

    @property
    def trained_task(self) -> Task:
        """With what only the trainer knows: the end tokens, the rewards seen, and weights that a callback changed."""
        weights = [float(f"{weight:.7g}") for weight in self.reward_weights.tolist()]
        return replace(
            self.task,
            settings=self.task.settings | {"reward_weights": weights},
            end_tokens=self.end_tokens,
            stop_strings=self.stop_strings or None,
            rewards_seen=self.classifier.seen,
        )

    @cached_property
    def run_record(self) -> RunRecord:
        """All that decides what an update does."""
        name, adapter = self.model.config.name_or_path, getattr(self.model, "active_peft_config", None)
        settings = {
            "model": name,
            "rewards": self.reward_func_names,
            "tools": [tool.__name__ for tool in self.tools] or None,
            "adapter": adapter and {name: getattr(adapter, name, None) for name in ("r", "lora_alpha", "lora_dropout")},
            "trained_parameters": self.get_num_trainable_parameters(),
            **self.args.defining_settings(self.choices),
        }
        weights = (name and weights_digest(name)) or name
        return self.task.training_record(settings, self.choices, self.train_dataset, weights)

    @property
    def _update(self) -> int:
        """The number of updates behind the weights that the model has now."""
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train:
            return self.state.best_global_step
        return self.state.global_step

    def token_samples(self) -> list[dict[str, Any]]:
        """Recent responses of each kind of group: their `kind`, `prompt`, `tokens`, `entropy` and `advantages`."""
        return self.advantages.stats[True].samples(self.text_tokenizer)

    def write_run_record(self) -> None:
        run = Path(self.args.output_dir)
        # A finished run that is resumed trains on nothing, and keeps the record that it has.
        if not self.args.should_save or (RUN.exists(run) and not self.tracker.has_sampled):
            return
        earlier = RUN.get(run).get("alarms", {}) if self.tracker.is_resumed else {}
        length = {name: getattr(self.args, name) for name in LENGTH}
        content = {
            "method": self.choices.name,
            "settings": without_secrets(self.args.settings_of(self.choices)),
            "record": (self.run_record | RunRecord(length)).as_json(),
            "held_out": [data_digest(data) for data in self.held_out_sets],
            "sampling": asdict(self.args.sampling),
            "alarms": self.tracker.alarms.fired | earlier,
            "samples": self.token_samples(),
        }
        RUN.write(run, content)

    def _setup(self) -> Setup:
        is_quantised = getattr(self.model, "quantization_method", None) == "bitsandbytes"
        task, local = self.trained_task.record()
        adapter = self.model.active_adapter if self.base else None
        return Setup(
            update=self._update,
            state={name: getattr(self.state, name) for name in ("max_steps", "epoch", "num_train_epochs")},
            architecture=architecture_name(self.model.get_base_model() if self.base else self.model),
            dtype=str(self._frozen_dtype).removeprefix("torch."),
            quantization=self.model.config.to_dict()["quantization_config"] if is_quantised else None,
            adapter=None if adapter == "default" else adapter,
            base=self.base.record(self.model) if self.base else None,
            sampling=asdict(self.args.sampling) | {"use_vllm": self.use_vllm},
            task=task,
            local=local,
        )

    @property
    def _frozen_dtype(self) -> torch.dtype:
        """Embeddings that are trained beside an adapter may be wider than the rest of its base."""
        embeddings = self.model.get_input_embeddings()
        return getattr(embeddings, "original_module", embeddings).weight.dtype

    def _fingerprint(self) -> Fingerprint | None:
        if self.is_sharded:
            return None
        try:
            with self.accelerator.autocast():
                return fingerprint_of(self.model, self.text_tokenizer)
        except Exception as error:  # the weights matter more than this check on them
            warn(f"The model is saved without a fingerprint, so loading it can't be checked: {error!r:.200}")
            return None

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if not self.args.should_save:  # this process may still have shards to send
            return super()._save(output_dir, state_dict)
        folder, run = Path(output_dir or self.args.output_dir), Path(self.args.output_dir)
        setup = self._setup()
        if self.base:
            place = run if folder.parent == run else folder  # checkpoints share one base
            keep_in = place if self.args.keep_base_model else None
            setup["base"], setup["local"]["base"] = self.base.pin(self.model, keep_in)
        setup["fingerprint"] = self._fingerprint()
        with drafting(folder) as draft, patched(self, args=contents.storable_arguments(self.args)):
            write_setup(draft, setup)
            super()._save(str(draft), state_dict)
            if (folder / "README.md").exists():  # PEFT writes a blank card
                (draft / "README.md").unlink(missing_ok=True)
        upgrades.remove_replaced_files(folder)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        with naming_a_full_disk(Path(self.args.output_dir)):
            self.write_run_record()
            super()._save_checkpoint(model, trial)
