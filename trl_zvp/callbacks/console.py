"""A short line for each log entry, in place of the Trainer's dictionary of every metric."""

from collections.abc import Mapping

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

from trl_zvp.callbacks.budget import OPEN_ENDED


def shorten_output(trainer: Trainer) -> None:
    """The logs and `trainer_state.json` keep every metric. A notebook keeps its own table."""
    for theirs, ours in ((ProgressCallback, _BarAndLines), (PrinterCallback, _Lines)):
        if trainer.pop_callback(theirs):
            trainer.add_callback(ours)


def _line(logs: Mapping[str, float], state: TrainerState) -> str | None:
    if "eval_accuracy" in logs:
        return f"held out at step {state.global_step}: {_scores(logs, 'eval_')}"
    if "loss" not in logs:
        return None
    step = f"step {state.global_step}"
    if state.max_steps < OPEN_ENDED:
        step += f"/{state.max_steps}"
    if "accuracy" not in logs:  # a supervised update, or one on a batch that was sampled earlier
        return f"{step}: loss {logs['loss']:.3f}"
    return f"{step}: {_scores(logs, '')}"


def _scores(logs: Mapping[str, float], prefix: str) -> str:
    shown = {
        "reward": "reward {:.3f}",
        "accuracy": "accuracy {:.0%}",
        "groups/frac_mixed": "mixed groups {:.0%}",
        "groups/frac_all_wrong": "all wrong {:.0%}",
        "completions/mean_length": "length {:.0f}",
    }
    found = (name for name in shown if logs.get(prefix + name) is not None)
    return ", ".join(shown[name].format(logs[prefix + name]) for name in found)


class _Lines(PrinterCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: dict[str, float], **__: object
    ) -> None:
        if state.is_world_process_zero and (line := _line(logs, state)):
            tqdm.write(line)


class _BarAndLines(ProgressCallback):
    on_log = _Lines.on_log

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **rest: object
    ) -> None:
        if self.training_bar is not None:
            self.training_bar.total = state.max_steps  # a budget of hours keeps changing it
        super().on_step_end(args, state, control, **rest)
