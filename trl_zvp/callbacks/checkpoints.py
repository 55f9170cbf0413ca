"""When a run evaluates for `keep_best`, and when it saves."""

from collections.abc import Callable

from transformers import TrainerCallback, TrainerControl, TrainerState

from trl_zvp.config import MonitoredGRPOConfig


class CheckpointTimes(TrainerCallback):
    """Holds a checkpoint back until its rollout batch is used up, since TRL doesn't save a half-used one.

    Where the best model is kept, every evaluation is saved. `keep_best` asks for ten, unless `eval_strategy` sets its
    own. A `save_steps` or the like below 1 is a share of the run, whose length keeps changing if it is timed.
    """

    def __init__(self, is_between_batches: Callable[[], bool]) -> None:
        self._is_between_batches = is_between_batches

    def on_train_begin(self, args: MonitoredGRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        self._done = state.global_step / state.max_steps
        self._save_is_due = self._evaluation_is_due = False

    def on_step_end(self, args: MonitoredGRPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        before, self._done = self._done, max(self._done, state.global_step / state.max_steps)

        def has_passed(share: float | None) -> bool:
            return share is not None and 0 < share < 1 and (self._done + 1e-9) // share > (before + 1e-9) // share

        if state.max_steps < args.max_steps:
            control.should_log |= args.logging_strategy == "steps" and has_passed(args.logging_steps)
            control.should_evaluate |= args.eval_strategy == "steps" and has_passed(args.eval_steps)
            control.should_save |= args.save_strategy == "steps" and has_passed(args.save_steps)
        if args.keep_best and args.eval_strategy == "no":
            control.should_evaluate |= has_passed(0.1) or control.should_training_stop

        may_save = self._is_between_batches() or control.should_training_stop
        wants_save = control.should_save or self._save_is_due
        control.should_save, self._save_is_due = wants_save and may_save, wants_save and not may_save
        if args.load_best_model_at_end or args.save_strategy == "best":  # the weights that are scored must be saved
            wants_score = control.should_evaluate or self._evaluation_is_due
            control.should_evaluate, self._evaluation_is_due = wants_score and may_save, wants_score and not may_save

    def on_evaluate(self, args: MonitoredGRPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= args.load_best_model_at_end and state.global_step > 0
