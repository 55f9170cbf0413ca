"""Put a saved model on the trainers' own path from rows to judged groups."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, TrainerState

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.generation.limits import Limits
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.store.files import Record
from trl_zvp.store.sampling import Sampling
from trl_zvp.task import Task
from trl_zvp.trainers.hooks.sampling import SamplingHooks


def build_scorer(
    task: Task, sampling: Sampling, limits: Limits, model: Any, engine: Any, tokenizer: Any, folder: Path
) -> SamplingHooks:
    """`model` is `None` where the engine needs none."""
    greedy = {"do_sample": False, "temperature": 1.0, "top_p": 1.0} if sampling.temperature == 0 else {}
    settings: Record = task.settings | asdict(sampling)
    settings |= {"reward_weights": None, "temperature": sampling.temperature or 1.0}
    settings["generation_kwargs"] = (sampling.generation_kwargs or {}) | greedy
    settings |= {"num_generations_eval": settings.pop("num_samples"), "output_dir": str(folder), "report_to": []}
    args = MonitoredGRPOConfig(**settings, bf16=False)
    shape = dict.fromkeys(["hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"], 2)
    stand_in = LlamaForCausalLM(LlamaConfig(**shape, num_hidden_layers=0, head_dim=2, bos_token_id=0, eos_token_id=0))
    stand_in.config.max_position_embeddings = limits.context or 2**30
    stand_in.generation_config = GenerationConfig(eos_token_id=limits.end_tokens)
    data = Dataset.from_dict({"prompt": [""]})
    arguments = task.arguments() | {"args": args, "train_dataset": data, "processing_class": tokenizer}
    scorer = SamplingHooks.for_scoring(stand_in, model, **arguments)
    weights = task.settings.get("reward_weights") or []
    scorer.reward_weights[: len(weights)] = torch.tensor(weights)
    scorer.classifier.weigh_by(scorer.reward_weights)
    scorer.classifier.restart(task.rewards_seen)
    scorer.task, scorer.context, scorer.engine = task, limits.context, engine
    return scorer


def state_of(model: str, setup: Record) -> TrainerState:
    """The `trainer_state` that rewards are given: the run's own, or that of a model before its first update."""
    path = Path(model, "trainer_state.json")
    state = TrainerState.load_from_json(path) if path.is_file() else None
    if state is None or state.global_step != setup.get("update", state.global_step):
        state = TrainerState(global_step=setup.get("update", 0), **setup.get("state", {}))
    state.max_steps = state.max_steps or max(state.global_step, 1)
    return state


def _columns(names: list[str]) -> list[str]:
    """Two lambdas have one name."""
    return [name + f" ({names[:i].count(name) + 1})" * (name in names[:i]) for i, name in enumerate(names)]


def as_samples(scorer: SamplingHooks, rollouts: Rollouts, is_only_math: bool) -> list[list[Record]]:
    """For each group, its responses as lines of `samples.jsonl`."""
    groups: list[list[Record]] = [[] for _ in rollouts.episodes]
    for place, group in enumerate(groups):
        for index, episode in enumerate(rollouts.episodes[place]):
            text = (
                episode.completion if isinstance(episode.completion, str) else scorer.reasoning.text(episode.token_ids)
            )
            sample = {"sample": index, "completion": text}
            sample |= {"length": episode.length, "truncated": bool(rollouts.cut_off[place, index])}
            if is_only_math:
                sample["extracted_answer"] = episode.logged["extracted_answer"] or None
            else:
                values = map(_number, rollouts.rewards[place, index].tolist())
                sample["rewards"] = dict(zip(_columns(scorer.reward_func_names), values, strict=True))
            if scorer.tools or scorer.environment_factories:
                sample |= {"tool_calls": episode.tool_calls, "messages": episode.completion}
            group.append(sample)
    _note_verdicts(groups, rollouts)
    return groups


def judged_again(scorer: SamplingHooks, groups: list[list[Record]]) -> Rollouts:
    """Stored samples, judged as a whole as the trainer's own evaluation is. Their verdicts are brought up to date."""

    def rewards(sample: Record) -> list[float]:
        own = sample.get("rewards", {"math_reward": sample["correct"]})
        values = (own.get(name) for name in _columns(scorer.reward_func_names))
        return [math.nan if value is None else float(value) for value in values]

    parts = (rewards, lambda sample: sample["length"], lambda sample: sample["truncated"])
    values, lengths, cut_off = (torch.tensor([list(map(part, group)) for group in groups]) for part in parts)
    rollouts = scorer.classifier(values, lengths, cut_off, remember=False)
    _note_verdicts(groups, rollouts)
    return rollouts


def _note_verdicts(groups: list[list[Record]], rollouts: Rollouts) -> None:
    for group, rewards, verdicts in zip(groups, rollouts.correctness.tolist(), rollouts.verdicts.tolist(), strict=True):
        for sample, reward, verdict in zip(group, rewards, verdicts, strict=True):
            sample |= {"reward": _number(reward)} if "rewards" in sample else {}
            sample["correct"] = verdict > 0 if verdict else None


def _number(value: float) -> float | None:
    """With the fewest digits that give TRL's float32 back."""
    return float(str(np.float32(value))) if math.isfinite(value) else None
