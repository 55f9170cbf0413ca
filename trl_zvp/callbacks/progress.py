"""A short line for each step, in place of the Trainer's dictionary of every metric."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState


class StepLines(TrainerCallback):
    """Prints accuracy, the kinds of group and the response length."""

    @classmethod
    def replace_default(cls, trainer: Trainer) -> None:
        """Make this the trainer's only printer."""
        trainer.remove_callback(PrinterCallback)
        trainer.remove_callback(ProgressCallback)
        trainer.add_callback(cls)

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.is_world_process_zero and "loss" in logs and "accuracy" in logs:
            print(
                f"step {state.global_step:>3}/{state.max_steps}  accuracy {logs['accuracy']:4.0%}  "
                f"groups: {logs['groups/frac_all_right']:4.0%} all right, {logs['groups/frac_all_wrong']:4.0%} all "
                f"wrong, {logs['groups/frac_mixed']:4.0%} mixed  length {logs['completions/mean_length']:.1f}",
                flush=True,
            )
