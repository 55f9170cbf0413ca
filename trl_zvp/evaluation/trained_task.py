"""The task and the sampling of an evaluation: the run's own, with what the caller gives in their place."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_zvp.errors import InputError, ZVPWarning
from trl_zvp.store.files import EVAL_SETTINGS, Record
from trl_zvp.store.sample_log import EARLIER_SETTINGS
from trl_zvp.store.sampling import Sampling
from trl_zvp.task import JUDGING, REWARDS, ROLES, Task, code_of

logger = logging.getLogger(__name__)

_STOPS = {"eos_token_id", "stop_token_ids", "stop"}  # these belong to the task


def task_for(model: str, task: Task, given: Record, on_mathematics: bool, folder: Path) -> Task:
    """`given` has the caller's code and settings, with `None` for those that it leaves to the run."""
    rewards = code_of(**{role: given[role] for role in REWARDS})
    if not rewards and not given["environment_factory"]:
        lost = [code.name for code in task.of_role(*REWARDS) if not code.path]
        stored = EARLIER_SETTINGS | EVAL_SETTINGS.read(folder)["settings"] if EVAL_SETTINGS.exists(folder) else {}
        if goes_on := lost and stored.get("rewards") == ["math_reward"]:
            message = f"{folder} holds an evaluation by math_reward, which goes on. The run trained with {lost}."
            warnings.warn(message, ZVPWarning, stacklevel=3)
        rewards = code_of(reward_funcs="math_reward") if goes_on or on_mathematics else []
    if rewards or given["reward_funcs"] == []:
        # The same rewards again, such as a notebook's own, keep the weights and the threshold of their training.
        is_same = task.end_tokens is not None and [code.name for code in rewards] == task.reward_names
        task = task.with_code(REWARDS, rewards)
        task = task if is_same else replace(task, settings=task.settings | dict.fromkeys(JUDGING), rewards_seen={})
    for role in [role for role in ROLES if role not in REWARDS and given[role] is not None]:
        task = task.with_code([role], code_of(**{role: given[role]}))

    settings = {name: value for name, value in given.items() if name not in ROLES and value is not None}
    if len(weights := settings.get("reward_weights", task.reward_names)) != len(task.reward_names):
        raise InputError(f"There are {len(weights)} reward_weights for the reward_funcs {task.reward_names}.")
    seen = {} if "reward_weights" in settings or "zvp_correctness_reward" in settings else task.rewards_seen
    return replace(task, settings=task.settings | settings, rewards_seen=seen).imported(model)


def training_sampling(model: str, setup: Record, use_vllm: bool) -> Sampling:
    if "temperature" not in (stored := setup.get("sampling") or {}):
        raise InputError(f"{model} doesn't say how its training sampled. Give --temperature and --top_p instead.")
    own: dict[str, Any] = {k: v for k, v in (stored.get("generation_kwargs") or {}).items() if k not in _STOPS}
    if own and stored.get("use_vllm", False) != use_vllm:
        raise InputError(f"{model} sampled with {own}, which needs --use_vllm {str(not use_vllm).lower()}.")
    return Sampling.of(stored | {"generation_kwargs": own or None})
