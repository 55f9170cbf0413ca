"""One run of each kind. A run returns the rows that it adds to each table."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback
from transformers.utils.logging import disable_progress_bar

import trl_zvp
from benchmarks.study import sums
from benchmarks.study.plan import (
    COLLAPSE_PROMPTS,
    COLLAPSE_TOKENS,
    COLLAPSED_LENGTH,
    GROUP,
    GUARDED,
    METHODS,
    REGIMES,
    Plan,
)
from benchmarks.study.tables import Rows

TRAINERS = {
    "grpo": (trl_zvp.MonitoredGRPOTrainer, trl_zvp.MonitoredGRPOConfig),
    "zvp": (trl_zvp.ZVPTrainer, trl_zvp.ZVPConfig),
    "ds": (trl_zvp.DynamicSamplingTrainer, trl_zvp.DynamicSamplingConfig),
    "greso": (trl_zvp.GRESOTrainer, trl_zvp.GRESOConfig),
}


def prepare_starts(plan: Plan, models: Path) -> None:
    """Save each regime's starting model in `models`."""
    validation = sums.dataset("validation", plan.scored_problems // 2)
    missing = [regime for regime in REGIMES if not (models / regime).is_dir()]
    for step, model in enumerate(sums.supervised_models() if missing else (), 1):
        if step % 10:
            continue
        p = sums.chances(model, validation)
        reached = {"hard": p.mean() >= plan.hard_accuracy, "easy": (p**GROUP).mean() >= plan.easy_all_right}
        for regime in [regime for regime in missing if reached[regime]]:
            model.save_pretrained(models / "unfinished")
            sums.tokenizer().save_pretrained(models / "unfinished")
            (models / "unfinished").rename(models / regime)
            missing.remove(regime)
        if not missing:
            return


@contextmanager
def _trainer(name: str, model: str, reward: Any, data: Any, **settings: Any) -> Iterator[Any]:
    method = (METHODS | GUARDED)[name]
    trainer_class, config_class = TRAINERS[method.trainer]
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", trl_zvp.ZVPWarning)  # `alarms.fired` goes into the tables
        args = config_class(
            scratch,
            use_cpu=True,
            num_generations=GROUP,
            activation_checkpointing=False,
            dataloader_pin_memory=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **settings | method.settings,
        )
        trainer = trainer_class(model, reward, args, data)
        trainer.remove_callback(PrinterCallback)
        yield trainer


def _sums_trainer(plan: Plan, model: Path, name: str, seed: int, learning_rate: float) -> Any:
    method = METHODS[name]
    budget = {"max_rollouts": plan.rollouts} if method.rollout_budget else {"max_steps": plan.steps}
    if method.trainer in ("ds", "greso"):
        budget["max_sampling_rounds"] = plan.max_sampling_rounds
    return _trainer(
        name,
        str(model),
        sums.grader(seed),
        sums.dataset("train", plan.train_problems, seed, method.flipped),
        seed=seed,
        bf16=False,
        learning_rate=learning_rate,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=4,
        per_device_train_batch_size=plan.prompts * GROUP,
        per_device_eval_batch_size=512,
        max_completion_length=sums.WIDTH,
        **budget,
    )


def _train(trainer: Any) -> str:
    try:
        trainer.train()
    except trl_zvp.SamplingLimitError:
        return "sampling limit"
    return "finished"


def _score(trainer: Any, plan: Plan) -> dict[str, float]:
    """The expected values of Acc@8 and Pass@8, which have no sampling noise."""
    p = sums.chances(trainer.model, sums.dataset("test", plan.scored_problems))
    return {"acc@8": p.mean().item(), "pass@8": 1 - ((1 - p) ** GROUP).mean().item()}


class _Curve(TrainerCallback):
    """The expected test accuracy at every quarter of GRPO's rollouts, and at the end."""

    def __init__(self, trainer: Any, plan: Plan) -> None:
        self._trainer, self._gap = trainer, plan.rollouts // 4
        self._test = sums.dataset("test", plan.scored_problems // 2)
        self.points: dict[int, float] = {}
        self.measure()

    def measure(self) -> None:
        self.points[self._trainer.rollouts] = sums.chances(self._trainer.model, self._test).mean().item()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._trainer.rollouts >= max(self.points) + self._gap:
            self.measure()


def start(plan: Plan, models: Path, regime: str) -> Rows:
    """A starting model's scores, and beside them what sampling gives."""
    with _sums_trainer(plan, models / regime, "grpo", 0, 0.0) as trainer:
        metrics = trainer.evaluate(sums.dataset("test", plan.scored_problems))
    names = ("acc@8", "pass@8", "groups/frac_all_right", "groups/frac_all_wrong")
    sampled = {f"sampled_{name.rpartition('/')[2]}": metrics[f"eval_{name}"] for name in names}
    return {"starts": [_score(trainer, plan) | sampled]}


def search(plan: Plan, models: Path, regime: str, method: str, seed: int, learning_rate: float) -> Rows:
    """A trial of a learning rate."""
    with _sums_trainer(plan, models / regime, method, seed, learning_rate) as trainer:
        status = _train(trainer)
    accuracy = sums.chances(trainer.model, sums.dataset("validation", plan.scored_problems)).mean().item()
    return {"search": [{"validation_accuracy": accuracy, "status": status}]}


def result(plan: Plan, models: Path, regime: str, method: str, seed: int, learning_rate: float) -> Rows:
    """A reported run on the small task."""
    with _sums_trainer(plan, models / regime, method, seed, learning_rate) as trainer:
        trainer.add_callback(curve := _Curve(trainer, plan))
        status = _train(trainer)
        curve.measure()
        row = {"rollouts": trainer.rollouts, "steps": trainer.state.global_step, **_score(trainer, plan)}
    for name in ("groups/frac_all_right", "groups/frac_all_wrong", "completions/mean_length"):
        logged = [log[name] for log in trainer.state.log_history if name in log]
        row[name.rpartition("/")[2]] = fmean(logged) if logged else None  # a run can fail before its first update
    return {
        "curves": [{"rollouts": rollouts, "accuracy": accuracy} for rollouts, accuracy in curve.points.items()],
        "results": [row | {"status": status, "warned_at": trainer.alarms.fired.get("collapse")}],
    }


def collapse(plan: Plan, models: Path, prompts: str, method: str, seed: int) -> Rows:
    """A run of the collapse experiment. `warned_at` and `collapsed_at` count the updates before that batch."""
    data, _ = trl_zvp.arithmetic_problems(seed, held_out=1, chat=prompts == "chat")
    with _trainer(
        method,
        plan.collapse_model,
        trl_zvp.last_number_reward,
        data,
        seed=seed,
        bf16=False,
        max_steps=plan.collapse_steps,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=COLLAPSE_PROMPTS[prompts] * GROUP,
        max_completion_length=COLLAPSE_TOKENS[prompts],
    ) as trainer:
        trainer.train()
    names = ("reward", "completions/mean_length", "completions/min_length", "groups/frac_all_wrong", "entropy")
    logs = [log for log in trainer.state.log_history if "loss" in log]
    trace = [{"step": log["step"]} | {name.rpartition("/")[2]: log[name] for name in names} for log in logs]
    last = {name: fmean(step[name] for step in trace[-4:]) for name in ("reward", "mean_length")}
    row = last | {
        "collapsed": last["mean_length"] <= COLLAPSED_LENGTH,
        "collapsed_at": next((step["step"] - 1 for step in trace if step["mean_length"] <= COLLAPSED_LENGTH), None),
        "warned_at": trainer.alarms.fired.get("collapse"),
    }
    return {"collapse_steps": trace, "collapse": [row]}


def use_one_core() -> None:
    """Runs are independent, so a process for each core is faster than threads, and its sums have a fixed order."""
    torch.set_num_threads(1)
