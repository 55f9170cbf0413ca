"""The trainers that `compare` builds for the study's tasks."""

import json
import re
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.study import candidates
from benchmarks.study.plan import DEPTH, GROUP, PROMPTS, SMALL_TASKS, Sizes
from trl_zvp import ZVPConfig, last_number_reward
from trl_zvp.commands.compare.factory import halves
from trl_zvp.data.arithmetic import arithmetic_problems

CURVE = "curve.json"
_COMMON: dict[str, Any] = {
    "use_cpu": True,
    "num_generations": GROUP,
    "per_device_train_batch_size": PROMPTS * GROUP,
    "activation_checkpointing": False,
    "dataloader_pin_memory": False,
    "save_strategy": "no",
}
_OFF_POLICY: dict[str, Any] = {
    "steps_per_generation": DEPTH,
    "epsilon": 0.2,
    "epsilon_high": 0.28,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": DEPTH,
}


class _Unsaved(candidates.CandidateTrainer):
    def save_model(self, *_: Any, **__: Any) -> None:
        """The weights of all runs would take tens of gigabytes."""


class _Curve(TrainerCallback):
    """Notes a point at the end of each of the run's `parts`, with the processor's seconds for the updates so far.

    A point holds the scores of `problems`. Without those it holds the accuracy of the part's own rollouts.
    """

    def __init__(self, trainer: Any, parts: int, problems: Dataset | None = None) -> None:
        self._trainer, self._parts, self._problems = trainer, parts, problems
        self._points: list[dict[str, float]] = []
        self._seconds = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._problems:
            self._note(state)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._seconds -= time.process_time()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._seconds += time.process_time()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs and state.global_step % max(state.max_steps // self._parts, 1) == 0:
            self._note(state)
            Path(args.output_dir, CURVE).write_text(json.dumps(self._points))

    def _note(self, state: Any) -> None:
        point = {"updates": state.global_step, "seconds": self._seconds}
        if self._problems:
            scores = self._trainer.evaluate(self._problems)
            point |= {name: scores[f"eval_{name}"] for name in ("acc@8", "pass@8", "entropy")}
        else:
            point["acc@8"] = state.log_history[-1]["accuracy"]
        self._points.append({name: round(value, 4) for name, value in point.items()})


def on_small_task(sizes: Sizes, name: str, model: Path, split: str, length: int = 1, **settings: Any) -> Any:
    """The maze is trained off-policy as in the paper, and spelling with TRL's defaults."""
    candidates.register()
    task, updates = SMALL_TASKS[name], length * sizes.updates
    own = dict(_OFF_POLICY) if name == "maze" else {}
    own |= {"learning_rate": sizes.middle_rate[name], "max_completion_length": task.MAX_TOKENS, "bf16": False}
    own |= {"max_steps": updates, "logging_steps": DEPTH, "per_device_eval_batch_size": 512}
    args = ZVPConfig(**_COMMON | own | settings)
    if split == "validation":
        held_out = task.dataset(split, sizes.scored_problems)
    else:
        for_curve, held_out = halves(name, task.dataset("test", 2 * sizes.scored_problems))
    trainer = _Unsaved(str(model), task.correct, args, task.dataset("train", sizes.train_problems, args.seed), held_out)
    if split == "test" and args.seed in sizes.seeds:
        trainer.add_callback(_Curve(trainer, 5, for_curve.take(sizes.scored_problems // 2)))
    return trainer


def on_sums(sizes: Sizes, split: str, **settings: Any) -> Any:
    """LoRA on a pretrained model with its chat template. The answer's turn is begun, to keep it to a few tokens."""
    tokenizer = AutoTokenizer.from_pretrained(sizes.model)

    def begun(row: dict[str, Any]) -> dict[str, str]:
        answer = "{} + {} =".format(*re.findall(r"\d+", row["prompt"][0]["content"]))
        chat = [{"role": "system", "content": ""}, *row["prompt"], {"role": "assistant", "content": answer}]
        return {"prompt": tokenizer.apply_chat_template(chat, tokenize=False, continue_final_message=True)}

    own: dict[str, Any] = {"learning_rate": sizes.middle_rate["sums"], "max_completion_length": 5, "bf16": False}
    own |= {"max_steps": sizes.sums_updates, "logging_steps": max(sizes.sums_updates // 4, 1)}
    own |= {"per_device_eval_batch_size": 128, "merge_adapter_for_sampling": True}
    args = ZVPConfig(**_COMMON | own | settings)
    train, held_out = arithmetic_problems(1, 2 * sizes.sums_problems, chat=True)
    _, held_out = halves("sums", held_out.map(begun))
    train = train.shuffle(args.seed).take(PROMPTS * sizes.sums_updates)
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = _Unsaved(sizes.model, last_number_reward, args, train.map(begun), held_out, peft_config=adapter)
    if split == "test" and args.seed in sizes.seeds:
        trainer.add_callback(_Curve(trainer, 4))
    return trainer


def on_plain_sums(sizes: Sizes, **settings: Any) -> Any:
    """All weights of that model, without its chat template, where some responses end at once."""
    args = ZVPConfig(
        **_COMMON,
        bf16=True,
        skip_zero_advantages=False,  # as in the recorded runs
        max_steps=sizes.collapse_updates,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        max_completion_length=12,
        num_generations_eval=1,
        per_device_eval_batch_size=64,
        logging_steps=1,
        **settings,
    )
    return _Unsaved(sizes.model, last_number_reward, args, *arithmetic_problems(0, sizes.scored_problems // 4))
