"""What a trainer leaves for others: the run's record, the prompt template, the model card and the upload."""

from functools import cached_property
from pathlib import Path
from typing import Any

from trl_zvp.data.templates import Template, infer_template
from trl_zvp.publishing import card, hub
from trl_zvp.store.files import RUN, TEMPLATE
from trl_zvp.trainers.hooks import Hooks


class Saving(Hooks):
    """The part of `ComposedTrainer` that writes and publishes."""

    @cached_property
    def prompt_template(self) -> Template | None:
        """What turns a problem into a training prompt. It is saved for `eval`, and may be assigned."""
        return infer_template(self.train_dataset)

    def prepare_folder(self, folder: Path) -> None:
        """Called before a model is saved in `folder`."""
        hub.keep_tokens_out_of_pickles(self.args)
        if self.args.should_save and self.prompt_template:
            TEMPLATE.write(
                folder, {"template": self.prompt_template, "chat_template_kwargs": self.chat_template_kwargs}
            )

    def write_run_record(self) -> None:
        # A finished run that is resumed trains on nothing, and keeps the record that it has.
        if self.args.should_save and (samples := self.token_samples()):
            record = {"method": self.method, "settings": self.args.settings_of(self.choices), "samples": samples}
            RUN.write(Path(self.args.output_dir), record)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            run = Path(self.args.output_dir)
            card.add_settings(run, card.describe(self.choices)[0], self.args.settings_of(self.choices))
            # While training goes on, the model in memory is no longer the one that was saved and evaluated.
            card.add_results(run, self._final_evaluation(), with_stored=not self.is_in_train)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        # With its card, the folder is ready for `trl-zvp push`.
        if not _internal_call and Path(output_dir or self.args.output_dir) == Path(self.args.output_dir):
            self.create_model_card(model_name=Path(self.args.hub_model_id or self.args.output_dir).name)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if not self.args.push_to_hub:
            # The Trainer creates the repository before it saves, so a failure there would lose the model.
            self.save_model()
            hub.require_token(kwargs.get("token") or self.args.hub_token or next(iter(args[2:]), None))
        return super().push_to_hub(*args, **kwargs)

    def _final_evaluation(self) -> dict[str, Any]:
        """What was logged about the weights that the model has now."""
        step = self.state.global_step
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train:
            step = self.state.best_global_step
        return {name: value for log in self.state.log_history if log["step"] == step for name, value in log.items()}
