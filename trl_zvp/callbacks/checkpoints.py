"""When a run evaluates for `keep_best`, and when it saves."""

from collections.abc import Callable

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_utils import SaveStrategy

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.errors import InputError


def prepare_keep_best(args: MonitoredGRPOConfig, held_out: object) -> None:
    """The Trainer's own `load_best_model_at_end` does the rest."""
    if held_out is None:
        raise InputError("keep_best needs held-out data. Give an eval_dataset, or set eval_dataset_name.")
    args.load_best_model_at_end = True
    args.save_total_limit = args.save_total_limit or 2
    if args.save_strategy == "no":
        args.save_strategy = SaveStrategy.STEPS


class CheckpointTimes(TrainerCallback):
    """Holds a checkpoint back until its rollout batch is used up, since TRL doesn't save a half-used one.

    For `keep_best` it also asks for a checkpoint with every evaluation, and for ten evaluations unless `eval_strategy`
    sets its own.
    """

    def __init__(self, is_between_batches: Callable[[], bool]) -> None:
        self._is_between_batches = is_between_batches

    def on_train_begin(self, args: MonitoredGRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        self._tenths = _tenths(state)
        self._save_is_due = self._evaluation_is_due = False

    def on_step_end(self, args: MonitoredGRPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.keep_best and args.eval_strategy == "no":
            control.should_evaluate |= _tenths(state) > self._tenths or control.should_training_stop
            self._tenths = max(self._tenths, _tenths(state))

        may_save = self._is_between_batches() or control.should_training_stop
        wants_save = control.should_save or self._save_is_due
        control.should_save, self._save_is_due = wants_save and may_save, wants_save and not may_save
        if args.load_best_model_at_end or args.save_strategy == "best":  # the weights that are scored must be saved
            wants_score = control.should_evaluate or self._evaluation_is_due
            control.should_evaluate, self._evaluation_is_due = wants_score and may_save, wants_score and not may_save

    def on_evaluate(self, args: MonitoredGRPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= args.keep_best and state.global_step > 0 and args.load_best_model_at_end


def _tenths(state: TrainerState) -> int:
    return 10 * state.global_step // state.max_steps
