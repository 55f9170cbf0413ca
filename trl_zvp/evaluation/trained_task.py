"""The task, the data and the sampling of an evaluation: the run's own, with what the caller gives in their place."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_zvp.data.sources import hub_source
from trl_zvp.errors import InputError, warn
from trl_zvp.evaluation.config import LAYOUT, PAPER_BENCHMARKS, READING, EvalConfig, PathOrName
from trl_zvp.store.files import Record
from trl_zvp.store.loading import SavedModel
from trl_zvp.store.sample_log import START_FOLDER, evaluation_record
from trl_zvp.store.sampling import Sampling
from trl_zvp.task import JUDGING, REWARDS, ROLES, SETTINGS, Task, code_of

_STOPS = {"eos_token_id", "stop_token_ids", "stop"}  # these belong to the task


def sources_for(config: EvalConfig, task: Task) -> tuple[list[PathOrName], Record]:
    """The benchmarks, and how to read them. A run may bring its own held-out data and the names of its columns."""
    own = dict(task.held_out)
    held_out, benchmarks = own.pop("benchmarks", None), config.benchmarks
    if benchmarks is None and (own or (task.is_agent and not task.is_math)):
        if held_out is None:
            raise InputError(
                f"{config.model} was trained on a task without held-out data. Give that with --benchmarks."
            )
        benchmarks = held_out
    else:
        own = {name: value for name, value in own.items() if name in LAYOUT}
    if benchmarks is None:
        benchmarks = PAPER_BENCHMARKS
    sources: list[Any] = list(benchmarks) if isinstance(benchmarks, list | tuple) else [benchmarks]
    if not sources or not all(isinstance(source, str | os.PathLike) for source in sources):
        raise InputError("Name at least one benchmark. Each is a file, a folder or a name, not a data set in memory.")
    reading = own | config.given(*READING)
    if stored := evaluation_record(config.folder):  # it goes on with the problems as it first read them
        reading["recipe_version"] = stored.settings.get("recipe_version")
    return sources, reading


def task_for(config: EvalConfig, task: Task, sources: list[PathOrName]) -> Task:
    rewards = code_of(**config.given(*REWARDS))
    if not rewards and not config.environment_factory:
        lost = [code.name for code in task.of_role(*REWARDS) if not code.path]
        stored = evaluation_record(config.folder)
        if goes_on := lost and stored and stored.settings["rewards"] == ["math_reward"]:
            warn(f"{config.folder} holds an evaluation by math_reward, which goes on. The run trained with {lost}.")
        if goes_on or all(hub_source(os.fspath(source)) for source in sources):
            rewards = code_of(reward_funcs="math_reward")
    if rewards or config.reward_funcs == []:
        # The same rewards again, such as a notebook's own, keep the weights and the threshold of their training.
        if task.end_tokens is None or [code.name for code in rewards] != task.reward_names:
            task = replace(task, settings=task.settings | dict.fromkeys(JUDGING), rewards_seen={})
        task = task.with_code(REWARDS, rewards)
    for role, given in config.given(*ROLES).items():
        if role not in REWARDS:
            task = task.with_code([role], code_of(**{role: given}))

    settings = config.given(*SETTINGS)
    if len(weights := settings.get("reward_weights", task.reward_names)) != len(task.reward_names):
        raise InputError(f"There are {len(weights)} reward_weights for the reward_funcs {task.reward_names}.")
    seen = {} if "reward_weights" in settings or "zvp_correctness_reward" in settings else task.rewards_seen
    return replace(task, settings=task.settings | settings, rewards_seen=seen).imported(config.model)


def sampling_for(config: EvalConfig, saved: SavedModel) -> Sampling:
    if isinstance(config.sampling, Sampling):
        sampling = config.sampling
    elif config.sampling == "training":
        sampling = _training_sampling(saved, config.use_vllm)
    elif config.sampling == "paper":
        sampling = Sampling()
    else:
        sampling = paired_sampling(config.folder) or Sampling()
    return replace(sampling, **config.given("num_samples", "temperature", "top_p", "max_completion_length"))


def paired_sampling(folder: Path) -> Sampling | None:
    """A run and its starting model can be compared only if they are sampled alike, so the second follows the first."""
    other = {"eval": START_FOLDER, START_FOLDER: "eval"}.get(folder.name)
    if other is None or (first := evaluation_record(folder.with_name(other))) is None:
        return None
    own, sampling = evaluation_record(folder), Sampling.of(first.settings)
    return sampling if own is None or Sampling.of(own.settings) == sampling else None


def _training_sampling(saved: SavedModel, use_vllm: bool) -> Sampling:
    if "temperature" not in (stored := saved.setup.get("sampling") or {}):
        raise InputError(f"{saved.name} doesn't say how its training sampled. Give --temperature and --top_p instead.")
    own = {name: value for name, value in (stored.get("generation_kwargs") or {}).items() if name not in _STOPS}
    if own and stored.get("use_vllm", False) != use_vllm:
        raise InputError(f"{saved.name} sampled with {own}, which needs --use_vllm {str(not use_vllm).lower()}.")
    return Sampling.of(stored | {"generation_kwargs": own or None})
