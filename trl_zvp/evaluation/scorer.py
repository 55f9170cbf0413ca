"""Put a saved model on the trainers' own path from rows to judged groups."""

import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainerState,
)

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.context import context_size
from trl_zvp.generation.local import without_adapter
from trl_zvp.grading.reward import math_reward
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.store.files import Record
from trl_zvp.store.loading import SavedModel
from trl_zvp.store.sampling import Sampling
from trl_zvp.task import Task
from trl_zvp.trainers.hooks.sampling import SamplingHooks


class _ScoringConfig(MonitoredGRPOConfig):
    place_model_on_device = False


def build_scorer(
    saved: SavedModel,
    model: torch.nn.Module | None,
    processor: PreTrainedTokenizerBase | ProcessorMixin,
    task: Task,
    sampling: Sampling,
    end_tokens: list[int],
    folder: Path,
) -> SamplingHooks:
    """Where vLLM samples, or nothing is left to sample, the `model` isn't loaded, and TRL gets it without weights."""
    config = saved.config()
    if model is None:
        has_eyes = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        with torch.device("meta"):
            kind = AutoModelForImageTextToText if has_eyes else AutoModelForCausalLM
            model = kind.from_config(config, trust_remote_code=saved.trust_remote_code)
    without_adapter(model).generation_config.eos_token_id = end_tokens
    greedy = {"do_sample": False, "temperature": 1.0, "top_p": 1.0} if sampling.temperature == 0 else {}
    settings: Record = task.settings | asdict(sampling)
    settings |= {"reward_weights": None, "temperature": sampling.temperature or 1.0}
    settings["generation_kwargs"] = (sampling.generation_kwargs or {}) | greedy
    settings |= {"num_generations_eval": settings.pop("num_samples"), "output_dir": str(folder), "report_to": []}
    args, data = _ScoringConfig(**settings, bf16=False), Dataset.from_dict({"prompt": [""]})
    scorer = SamplingHooks.for_scoring(model, args, train_dataset=data, processing_class=processor, **task.arguments())
    weights = task.settings.get("reward_weights") or []
    scorer.reward_weights[: len(weights)] = torch.tensor(weights)
    scorer.classifier.weigh_by(scorer.reward_weights)
    scorer.classifier.restart(task.rewards_seen)
    scorer.task, scorer.context, scorer.state = task, context_size(config), _state_of(saved)
    return scorer


def _state_of(saved: SavedModel) -> TrainerState:
    """The `trainer_state` that rewards are given: the run's own, or that of a model before its first update."""
    path, setup = Path(saved.name, "trainer_state.json"), saved.setup
    state = TrainerState.load_from_json(path) if path.is_file() else None
    if state is None or state.global_step != setup.get("update", state.global_step):
        state = TrainerState(global_step=setup.get("update", 0), **setup.get("state", {}))
    state.max_steps = state.max_steps or max(state.global_step, 1)
    return state


def _columns(names: list[str]) -> list[str]:
    """Two lambdas have one name."""
    return [f"{name} ({names[:i].count(name) + 1})" if name in names[:i] else name for i, name in enumerate(names)]


def named_rewards(names: list[str], values: torch.Tensor) -> dict[str, float | None]:
    return dict(zip(_columns(names), map(_number, values.tolist()), strict=True))


def as_samples(scorer: SamplingHooks, rollouts: Rollouts) -> list[list[Record]]:
    """For each group, its responses as lines of `samples.jsonl`."""
    code = [each.value for each in scorer.task.code]
    is_only_math = code == [math_reward] and scorer.args.zvp_reward_threshold is None
    groups: list[list[Record]] = [[] for _ in rollouts.episodes]
    for place, group in enumerate(groups):
        for index, episode in enumerate(rollouts.episodes[place]):
            sample: Record = {"sample": index, "completion": scorer.response_text(episode)}
            sample |= {"length": episode.length, "truncated": bool(rollouts.cut_off[place, index])}
            if is_only_math:
                sample["extracted_answer"] = episode.logged["extracted_answer"] or None
            else:
                sample["rewards"] = named_rewards(scorer.reward_func_names, rollouts.rewards[place, index])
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
