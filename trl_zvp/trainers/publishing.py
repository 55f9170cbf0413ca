"""What a trainer leaves for others: the run's record, the model card and the upload."""

from pathlib import Path
from typing import Any

from trl import GRPOTrainer

from trl_zvp import hub
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.templates import infer_template
from trl_zvp.records import RUN_FILE, TEMPLATE_FILE, write_record


class PublishingTrainer(GRPOTrainer):
    """Adds the method's settings and evaluation results to TRL's model card."""

    method: str  # the value of `trl-zvp train --method`
    config_class: type[MonitoredGRPOConfig]

    def token_samples(self) -> list[dict[str, Any]]:
        """Recently trained responses of each kind of group: their `kind`, `tokens`, `entropy` and `advantages`."""
        return self._token_stats["train"].samples(lambda ids: [self._tokenizer.decode([token]) for token in ids])

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        self._write_run_record()
        self.save_state()
        return output

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            run = Path(self.args.output_dir)
            hub.add_settings(run, self._name, self.config_class.own_settings(self.args))
            # While training goes on, the model in memory is no longer the one that was saved and evaluated.
            hub.add_results(run, self._final_evaluation(), with_stored=not self.is_in_train)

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

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        hub.keep_tokens_out_of_pickles(self.args)
        super()._save(output_dir, *args, **kwargs)
        if self.args.should_save and (template := infer_template(self.train_dataset)):
            record = {"template": template, "chat_template_kwargs": self.chat_template_kwargs}
            write_record(Path(output_dir or self.args.output_dir, TEMPLATE_FILE), record)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._write_run_record()
        super()._save_checkpoint(model, trial)

    def _write_run_record(self) -> None:
        # A finished run that is resumed trains on nothing, and keeps the record that it has.
        if self.args.should_save and (samples := self.token_samples()):
            record = {"method": self.method, "settings": self.config_class.own_settings(self.args), "samples": samples}
            write_record(Path(self.args.output_dir, RUN_FILE), record)

    def _final_evaluation(self) -> dict[str, Any]:
        """What was logged about the weights that the model has now."""
        step = self.state.global_step
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train:
            step = self.state.best_global_step
        return {name: value for log in self.state.log_history if log["step"] == step for name, value in log.items()}
