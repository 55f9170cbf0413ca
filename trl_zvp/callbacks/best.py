"""`keep_best`: end training with the weights that scored best on the held-out data."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from trl_zvp.errors import InputError


class KeepBest(TrainerCallback):
    """Asks for a checkpoint with every evaluation, and for ten evaluations unless `eval_strategy` sets its own."""

    def __init__(self) -> None:
        self._tenths = 0

    @staticmethod
    def prepare(args: Any, held_out: Any) -> None:
        """The Trainer's own `load_best_model_at_end` does the rest."""
        if held_out is None:
            raise InputError("keep_best needs held-out data. Give an eval_dataset, or set eval_dataset_name.")
        if str(args.metric_for_best_model or "loss").endswith("loss"):
            first = f"{next(iter(held_out))}_" if isinstance(held_out, dict) else ""
            args.metric_for_best_model, args.greater_is_better = f"{first}score", True
        args.load_best_model_at_end, args.save_total_limit = True, args.save_total_limit or 2
        if args.save_strategy == "no":
            args.save_strategy = type(args.save_strategy)("steps")

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._tenths = 0

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        tenths = 10 * state.global_step // state.max_steps
        if args.keep_best and args.eval_strategy == "no" and (tenths > self._tenths or control.should_training_stop):
            control.should_evaluate, self._tenths = True, tenths

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save |= args.keep_best and state.global_step > 0 and args.load_best_model_at_end
