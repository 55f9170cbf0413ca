"""A trainer's model card, and its uploads to the Hub."""

from collections.abc import Sized
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path

from huggingface_hub import CommitInfo, ModelCard
from transformers.utils import PushInProgress
from trl import GRPOTrainer

from trl_zvp.errors import warn
from trl_zvp.patching import patched
from trl_zvp.publishing import card, contents, hub, scores, usage
from trl_zvp.redaction import without_secrets
from trl_zvp.store.files import CARD
from trl_zvp.trainers.hooks.storing import StoringHooks


class PublishingHooks(StoringHooks):
    push_in_progress: PushInProgress | None

    def name_method(self) -> None:
        """Set what TRL's model card says of the method."""
        name, paper, self._tag_names = card.describe(self.choices)
        self._name, self._paper = name, paper or GRPOTrainer._paper

    def _logged_scores(self) -> list[scores.Score]:
        return scores.logged(self.state.log_history, self._update, str(self.args.sampling))

    @cached_property
    def _licence(self) -> dict[str, object]:
        name = self.model.config.name_or_path
        return card.licence_of(name, self.model_revision) if name else {}

    def _facts(self) -> dict[str, str]:
        task, data = self.trained_task.record()[0], self.train_dataset
        size = f"{len(data):,} problems" if isinstance(data, Sized) else None
        weights = zip(self.reward_func_names, task["settings"]["reward_weights"], strict=True)
        facts = {
            "data": ", ".join(part for part in (task["data"], size) if part),
            "rewards": ", ".join(name if weight == 1 else f"{name} (weight {weight:g})" for name, weight in weights),
            "learning rate": f"{self.args.learning_rate:g}, {self.args.to_dict()['lr_scheduler_type']}",
            "updates": f"{self._update:,}",
            "responses a batch": f"{self.args.generation_batch_size:,}, in groups of {self.num_generations}",
        }
        for log in self.state.log_history:
            if "sft_steps" in log and not log.get("sft_undone"):
                facts["supervised stage"] = f"{log['sft_steps']:,} updates on {log['sft_examples']:,} worked responses"
        return facts

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        run = Path(self.args.output_dir)
        if not self.is_world_process_zero():
            return
        if card.is_foreign(run):
            warn(f"{run / 'README.md'} is your own, so no model card replaces it.")
            return
        super().create_model_card(*args, **kwargs)
        model_card = ModelCard.load(run / "README.md")
        card.add_training(model_card, self._facts(), self._name, without_secrets(self.args.settings_of(self.choices)))
        vars(model_card.data).update(self._licence)
        usage.describe_use(model_card, self._setup(), self.text_tokenizer.bos_token)
        if self.base and self.base.in_memory:
            model_card.data["base_model"] = None
        card.address(model_card, self.hub_model_id or self.args.hub_model_id, model_card.data.model_name or run.name)
        # While training goes on, the model in memory isn't the one beside the card.
        scores.publish(model_card, run, [] if self.is_in_train else self._logged_scores() + scores.evaluated(run))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """With its card, each folder is ready for `trl-zvp push`. TRL has written the run's before a checkpoint."""
        folder, run = Path(output_dir or self.args.output_dir), Path(self.args.output_dir)
        super().save_model(output_dir, _internal_call)
        if not _internal_call:
            with patched(self.args, output_dir=str(folder)):  # TRL writes it nowhere else
                self.create_model_card(model_name=Path(self.args.hub_model_id or folder).name)
        elif self.args.should_save and folder != run and CARD.exists(run):
            scores.publish(ModelCard.load(run / "README.md"), folder, self._logged_scores())

    def save_without_pushing(self, **card_options: object) -> None:
        """Save the model and its card in `output_dir`."""
        self.save_model(_internal_call=True)
        name = Path(self.args.hub_model_id or self.args.output_dir).name
        self.create_model_card(**{"model_name": name} | card_options)

    def init_hf_repo(self, token: str | None = None, **kwargs: object) -> None:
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
        **kwargs: object,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save, then upload the model's own files. The Trainer's method would upload the whole folder."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_without_pushing(**kwargs)
        if not self.is_world_process_zero():
            return None
        token, revision = token or self.args.hub_token, revision or self.args.hub_revision
        hub.require_token(token)
        if self.hub_model_id is None or private or self.args.hub_private_repo:
            self.init_hf_repo(token=token, **{} if private is None else {"private": private})
        self._finish_current_push()
        files, message = self._files(Path(self.args.output_dir)), commit_message or "Upload the model"
        upload = hub.upload if blocking else hub.upload_in_background
        return upload(files, self.hub_model_id, token, message, revision)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Upload the checkpoint's model in the background, as `hub_strategy` says."""
        args, folder = self.args, Path(checkpoint_folder)
        if not self.is_world_process_zero() or args.hub_strategy == "end":
            return
        running = [job for job in self.push_in_progress.jobs if not job.done()] if self.push_in_progress else []
        if running and not args.hub_always_push:
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
        files = self._files(folder)
        if prefix := {"checkpoint": "last-checkpoint", "all_checkpoints": folder.name}.get(args.hub_strategy.value):
            files |= {f"{prefix}/{name}": source for name, source in contents.checkpoint_files(folder).items()}
        message = f"Update {self.state.global_step}"
        job = hub.upload_in_background(files, self.hub_model_id, args.hub_token, message, args.hub_revision)
        self.push_in_progress = PushInProgress([*running, job])

    def _files(self, folder: Path) -> contents.Files:
        readme = folder / "README.md"  # a checkpoint has none if the run's is the user's own
        model_card = ModelCard.load(readme) if readme.is_file() else card.blank()
        card.address(model_card, self.hub_model_id, model_card.data.get("model_name") or folder.name)
        return contents.model_files(folder, model_card) | {"training_args.bin": contents.pickled_arguments(self.args)}
