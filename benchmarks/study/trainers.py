"""The trainers that `compare` builds for the study's two tasks."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from benchmarks.study import maze
from benchmarks.study.plan import DEPTH, GROUP, PROMPTS, Plan
from trl_zvp import ZVPConfig, ZVPTrainer, arithmetic_problems, last_number_reward

_COMMON: dict[str, Any] = {
    "use_cpu": True,
    "num_generations": GROUP,
    "activation_checkpointing": False,
    "dataloader_pin_memory": False,
    "save_strategy": "no",
    "skip_zero_advantages": False,  # as in the recorded runs
}


class _Unsaved(ZVPTrainer):
    def save_model(self, *_: Any, **__: Any) -> None:
        """The weights of all runs would take tens of gigabytes."""


class _Quarters(TrainerCallback):
    """Asks for an evaluation once the rollout batch that passes a quarter of the budget has been trained on."""

    def __init__(self, trainer: ZVPTrainer) -> None:
        self._trainer, self._passed = trainer, 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        quarters = min(4 * self._trainer.rollouts // args.max_rollouts, 3)
        if quarters > self._passed and state.global_step % DEPTH == 0:
            self._passed, control.should_evaluate = quarters, True


class _WithCurve(_Unsaved):
    """Logs an evaluation on a quarter of the held-out problems at the start, at each quarter and at the end."""

    def evaluate(self, **options: Any) -> Any:
        return super().evaluate(self.eval_dataset.take(len(self.eval_dataset) // 4), **options)

    def train(self, *args: Any, **kwargs: Any) -> None:
        self.args.eval_on_start = True
        self.add_callback(_Quarters(self))
        super().train(*args, **kwargs)
        self.evaluate()
        self.save_state()


def on_maze(plan: Plan, model: Path, split: str, curve: bool, **settings: Any) -> ZVPTrainer:
    """The paper's off-policy regime, scored on `split`."""
    args = ZVPConfig(
        **_COMMON,
        bf16=False,
        per_device_train_batch_size=PROMPTS * GROUP,
        steps_per_generation=DEPTH,
        max_steps=plan.updates,
        epsilon=0.2,
        epsilon_high=0.28,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=DEPTH,
        max_completion_length=maze.MAX_MOVES + 1,
        per_device_eval_batch_size=512,
        logging_steps=DEPTH,
        **settings,
    )
    data = maze.dataset("train", plan.train_problems, args.seed), maze.dataset(split, plan.scored_problems)
    return (_WithCurve if curve else _Unsaved)(str(model), maze.route_correct, args, *data)


def on_sums(plan: Plan, **settings: Any) -> ZVPTrainer:
    """A pretrained model on "What is a+b?", without its chat template, where some responses end at once."""
    args = ZVPConfig(
        **_COMMON,
        bf16=True,
        per_device_train_batch_size=PROMPTS * GROUP,
        max_steps=plan.sums_updates,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        max_completion_length=12,
        num_generations_eval=1,
        per_device_eval_batch_size=64,
        logging_steps=1,
        **settings,
    )
    data = arithmetic_problems(0, plan.scored_problems // 4)
    return _Unsaved(plan.sums_model, last_number_reward, args, *data)
