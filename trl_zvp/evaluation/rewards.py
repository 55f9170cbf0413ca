"""The rewards that an evaluation scores with: those given, or else those that the run trained with."""

import asyncio
import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl.trainer.utils import get_callable_name, is_async_callable

from trl_zvp.errors import InputError, ZVPWarning
from trl_zvp.grading.calls import checked, missing_columns
from trl_zvp.grading.reward import math_reward
from trl_zvp.method.judge import KNOWN_CORRECTNESS_REWARDS, correctness_columns
from trl_zvp.store.files import COMMAND, SETUP
from trl_zvp.store.saved_models import model_record
from trl_zvp.store.task import local_task
from trl_zvp.user_code import code_digest, import_function

logger = logging.getLogger(__name__)


class RewardModel:
    """A sequence classifier as a reward function. It loads on first use, and so after vLLM has started."""

    def __init__(self, name: str) -> None:
        self.name, self.__name__ = name, name.rstrip("/").rpartition("/")[2]

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        model = AutoModelForSequenceClassification.from_pretrained(self.name, num_labels=1, device_map="auto")
        return model, AutoTokenizer.from_pretrained(self.name)

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        model, tokenizer = self._parts
        texts = (prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        texts = (t if isinstance(t, str) else tokenizer.apply_chat_template(t, tokenize=False) for t in texts)
        inputs = (tokenizer(text, add_special_tokens=False, return_tensors="pt").to(model.device) for text in texts)
        return [model(**each).logits[0, 0].item() for each in inputs]


@dataclass
class Rewards:
    """Reward functions, and how they make one score."""

    functions: list[Callable[..., Any]]
    weights: list[float]
    correctness: str | list[str] | None = None
    threshold: float | None = None
    paths: Sequence[str] = ()  # those that called a factory, whose arguments matter

    @classmethod
    def load(
        cls,
        reward_funcs: Any = None,
        reward_model_name_or_path: str | None = None,
        reward_weights: Sequence[float] | None = None,
        zvp_correctness_reward: str | list[str] | None = None,
        zvp_reward_threshold: float | None = None,
    ) -> "Rewards":
        """From functions or their import paths. A reward model comes last."""
        given = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs] * bool(reward_funcs)
        functions = [import_function(each, "reward function") if isinstance(each, str) else each for each in given]
        functions += [RewardModel(reward_model_name_or_path)] if reward_model_name_or_path else []
        weights = list(reward_weights or [1.0] * len(functions))
        paths = [each[each.index("(") :] for each in given if isinstance(each, str) and each.endswith(")")]
        rewards = cls(functions, weights, zvp_correctness_reward, zvp_reward_threshold, paths)
        if not functions or len(weights) != len(functions):
            raise InputError(f"There are {len(weights)} reward_weights for the reward_funcs {rewards.names}.")
        correctness_columns(rewards.names, zvp_correctness_reward)
        return rewards

    @property
    def names(self) -> list[str]:
        return [get_callable_name(function) for function in self.functions]

    @property
    def is_math(self) -> bool:
        """Whether the data needs mathematical gold answers."""
        return any(name in KNOWN_CORRECTNESS_REWARDS for name in self.names)

    @property
    def is_only_math(self) -> bool:
        return self.functions == [math_reward] and self.threshold is None

    def describe(self) -> dict[str, Any]:
        """What an evaluation's scores depend on."""
        if self.is_only_math:
            return {"rewards": ["math_reward"], "reward_details": None}
        details = [[code_digest(function) for function in self.functions], list(self.paths), self.weights]
        return {"rewards": self.names, "reward_details": [*details, self.correctness, self.threshold]}

    def __call__(self, **arguments: Any) -> list[dict[str, Any]]:
        """For each completion its `rewards` by name, the one `reward` that scores it, and whether it is `correct`."""
        columns = []
        for function, name in zip(self.functions, self.names, strict=True):
            values = checked(function, name, is_async_callable(function))(**arguments)
            if is_async_callable(function):
                with ThreadPoolExecutor(1) as thread:  # a notebook's own event loop is running in this one
                    values = thread.submit(asyncio.run, values).result()
            columns.append([None if value is None or not math.isfinite(value) else float(value) for value in values])
        chosen = correctness_columns(self.names, self.correctness)
        weights = dict.fromkeys(chosen, 1.0) or dict(enumerate(self.weights))
        scored = []
        for row in zip(*columns, strict=True):
            parts = [weight * row[column] for column, weight in weights.items() if row[column] is not None]
            reward = sum(parts) if parts else None
            correct = None
            if reward is not None and self.threshold is not None:
                correct = reward > self.threshold
            elif reward is not None and not 0 < reward < 1:
                correct = reward >= 1
            scored.append({"reward": reward, "rewards": dict(zip(self.names, row, strict=True)), "correct": correct})
        return scored


def trained_rewards(model: str, columns: Callable[[], list[str]]) -> Rewards:
    """The rewards that `model` trained with. Code is imported only on the word of a run that was trained here."""
    names, task = model_record(model, SETUP).get("rewards"), local_task(model)
    if names is None and COMMAND.exists(Path(model)):  # from format version 1
        names = COMMAND.read(Path(model))["settings"]["reward_funcs"]
    elif names not in (None, ["math_reward"]):
        if task is None:
            raise InputError(
                f"{model} was trained elsewhere, with the rewards {names}, and no code is imported from its files. "
                "Give them with --reward_funcs, or give --reward_funcs math_reward for mathematics."
            )
        if all(task["rewards"]["reward_funcs"]):
            with contextlib.chdir(task["folder"] if Path(task["folder"]).is_dir() else "."):
                rewards = Rewards.load(**task["rewards"])
            if task["from_recipe"] or not any(missing_columns(f, columns()) for f in rewards.functions):
                logger.info("Scoring with the rewards of the run: %s.", ", ".join(rewards.names))
                return rewards
    if names in (None, ["math_reward"]):
        logger.info("Scoring with math_reward. For another task, give --reward_funcs or --config.")
    else:
        warnings.warn(
            f"Scoring with the maths grader, math_reward, and NOT with {names}, which the run trained with but which "
            "can't be used from here. Unless the task is mathematics, give them with --reward_funcs.",
            ZVPWarning,
            stacklevel=3,
        )
    return Rewards.load(math_reward)
