"""What a trainer leaves for others: the run's records, the model card and the upload."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset
from huggingface_hub import ModelCard
from transformers.utils import PushInProgress

from trl_zvp.config import LENGTH
from trl_zvp.data.templates import Template, infer_template
from trl_zvp.publishing import card, contents, hub
from trl_zvp.store.files import CARD, RUN, SETUP, TEMPLATE
from trl_zvp.store.saved_models import fingerprint
from trl_zvp.store.task import write_task
from trl_zvp.trainers.hooks import Hooks
from trl_zvp.user_code import import_path


def data_digest(data: Any) -> str | None:
    """Of every cell of a data set. `None` for a stream, or for images, which would all have to be decoded."""
    if not isinstance(data, Dataset) or {"image", "images"} & set(data.column_names):
        return None
    digest = hashlib.sha256()
    for rows in data.with_format(None).iter(1000):
        digest.update(json.dumps(rows, sort_keys=True, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()[:16]


class Saving(Hooks):
    """The part of `ComposedTrainer` that writes and publishes. Its cached properties may be assigned."""

    push_in_progress: Any

    @cached_property
    def prompt_template(self) -> Template | None:
        """What turns a problem into a training prompt, for `eval`."""
        return infer_template(self.train_dataset)

    @cached_property
    def task(self) -> dict[str, Any]:
        """The arguments under which `evaluate_model` scores as this trainer does."""
        options = {
            name: getattr(self.args, name)
            for name in ("reward_weights", "zvp_correctness_reward", "zvp_reward_threshold")
        }
        options["reward_funcs"] = [import_path(function) for function in self.reward_funcs]
        return {"rewards": options, "folder": os.getcwd(), "from_recipe": False, "data": {}}

    @cached_property
    def setup(self) -> dict[str, Any]:
        """All that decides what an update does."""
        adapter = getattr(self.model, "active_peft_config", None)
        return {
            "model": self.model.config.name_or_path,
            "data": data_digest(self.train_dataset),
            "rewards": self.reward_func_names,
            "adapter": adapter and {name: getattr(adapter, name, None) for name in ("r", "lora_alpha", "lora_dropout")},
            "trained_parameters": self.get_num_trainable_parameters(),
            **self.args.defining_settings(self.choices),
        }

    @cached_property
    def _held_out_digests(self) -> list[str | None]:
        return [
            data_digest(data)
            for data in (self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset])
        ]

    def prepare_folder(self, folder: Path) -> None:
        """Called before a model is saved in `folder`."""
        hub.keep_tokens_out_of_pickles(self.args)
        if not self.args.should_save:
            return
        (folder / TEMPLATE.name).unlink(missing_ok=True)
        if self.prompt_template:
            TEMPLATE.write(
                folder, {"template": self.prompt_template, "chat_template_kwargs": self.chat_template_kwargs}
            )
        is_quantised = getattr(self.model, "quantization_method", None) == "bitsandbytes"
        quantization = self.model.config.to_dict()["quantization_config"] if is_quantised else None
        SETUP.write(folder, {"rewards": self.reward_func_names, "quantization": quantization, "update": self._update})
        write_task(folder, self.task)

    def write_run_record(self) -> None:
        # A finished run that is resumed trains on nothing, and keeps the record that it has.
        run, samples = Path(self.args.output_dir), self.token_samples()
        if self.args.should_save and (samples or not RUN.exists(run)):
            earlier = RUN.read(run).get("alarms", {}) if self.is_resumed and RUN.exists(run) else {}
            length = {name: getattr(self.args, name) for name in LENGTH}
            record = {"method": self.method, "settings": self.args.settings_of(self.choices), "samples": samples}
            record["held_out"] = self._held_out_digests
            RUN.write(run, record | {"setup": self.setup | length, "alarms": self.alarms.fired | earlier})

    @property
    def _update(self) -> int:
        """The number of updates behind the weights that the model has now."""
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train:
            return self.state.best_global_step
        return self.state.global_step

    def _logged_scores(self) -> card.Scores:
        logs = (log for log in self.state.log_history if log["step"] == self._update)
        return card.logged_scores({name: value for log in logs for name, value in log.items()})

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            run = Path(self.args.output_dir)
            model_card = ModelCard.load(run / "README.md")
            card.add_settings(model_card, card.describe(self.choices)[0], self.args.settings_of(self.choices))
            # While training goes on, the model in memory isn't the one beside the card.
            scores = {} if self.is_in_train else self._logged_scores() | card.stored_scores(run)
            card.address(
                model_card, self.hub_model_id or self.args.hub_model_id, model_card.data.model_name or run.name
            )
            card.set_scores(model_card, scores)
            model_card.save(run / "README.md")
            CARD.write(run, {"weights": fingerprint(str(run)) if scores else None})

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        # With its card, the folder is ready for `trl-zvp push`.
        if not _internal_call and Path(output_dir or self.args.output_dir) == Path(self.args.output_dir):
            self.create_model_card(model_name=Path(self.args.hub_model_id or self.args.output_dir).name)

    def init_hf_repo(self, token: str | None = None, **kwargs: Any) -> None:
        super().init_hf_repo(token=token, **kwargs)
        if self.is_world_process_zero() and kwargs.get("private", self.args.hub_private_repo):
            hub.require_private(self.hub_model_id, token or self.args.hub_token)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save, then upload the model's own files. The Trainer's method would upload the whole folder."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        kwargs.setdefault("model_name", Path(self.args.hub_model_id or self.args.output_dir).name)
        self.create_model_card(**kwargs)
        if not self.is_world_process_zero():
            return None
        token = token or self.args.hub_token
        hub.require_token(token)
        if self.hub_model_id is None or private or self.args.hub_private_repo:
            self.init_hf_repo(token=token, **{} if private is None else {"private": private})
        self.finish_uploads()
        files = self._files(Path(self.args.output_dir), None)
        options = {
            "commit_message": commit_message or "Upload the model",
            "revision": revision or self.args.hub_revision,
        }
        return hub.upload(files, self.hub_model_id, token, blocking, **options)

    def push_checkpoint(self, folder: Path) -> None:
        """Upload the checkpoint's model in the background, as `hub_strategy` says."""
        args, busy = (
            self.args,
            self.is_world_process_zero() and self.push_in_progress and not self.push_in_progress.is_done(),
        )
        if not self.is_world_process_zero() or args.hub_strategy == "end" or (busy and not args.hub_always_push):
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
        files = self._files(folder, self._logged_scores())
        if prefix := {"checkpoint": "last-checkpoint", "all_checkpoints": folder.name}.get(args.hub_strategy.value):
            files |= {f"{prefix}/{name}": source for name, source in contents.checkpoint_files(folder).items()}
        options = {"commit_message": f"Update {self.state.global_step}", "revision": args.hub_revision}
        job = hub.upload(files, self.hub_model_id, args.hub_token, False, **options)
        self.push_in_progress = PushInProgress([*(self.push_in_progress.jobs if busy else ()), job])

    def _files(self, folder: Path, scores: card.Scores | None) -> contents.Files:
        model_card = ModelCard.load(Path(self.args.output_dir, "README.md"))
        card.address(model_card, self.hub_model_id, model_card.data.model_name)
        if scores is not None:
            card.set_scores(model_card, scores)
        return contents.model_files(folder, model_card) | {"training_args.bin": contents.pickled_arguments(self.args)}
