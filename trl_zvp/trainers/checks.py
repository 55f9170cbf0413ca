"""What a trainer refuses or warns of."""

import functools
import math
import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from datasets import Dataset
from packaging.specifiers import SpecifierSet

from trl_zvp.data.context import context_size, require_fit
from trl_zvp.errors import InputError, ZVPWarning
from trl_zvp.grading.calls import require_columns
from trl_zvp.method.responses import Responses

TESTED = {"trl": ">=1.16,<1.21", "transformers": ">=5.23,<5.28"}


@functools.cache
def warn_of_untested_versions() -> None:
    others = [
        f"{name} {version(name)} (tested: {name}{tested})"
        for name, tested in TESTED.items()
        if not SpecifierSet(tested).contains(version(name), prereleases=True)
    ]
    if others:
        message = (
            f"trl-zvp overrides private methods, and isn't tested with {' or '.join(others)}. Install a tested version."
        )
        warnings.warn(message, ZVPWarning, stacklevel=3)


def refuse_what_rounds_cant_replay(method: str, arguments: dict[str, Any]) -> None:
    dataset = arguments.get("train_dataset")
    unsupported = {
        "tools": arguments.get("tools"),
        "environment_factory": arguments.get("environment_factory"),
        "an IterableDataset, or no train_dataset": not isinstance(dataset, Dataset),
        "images in train_dataset": {"image", "images"} & set(getattr(dataset, "column_names", None) or ()),
        "remove_unused_columns=True": arguments["args"].remove_unused_columns,
    }
    for what in filter(unsupported.get, unsupported):
        raise InputError(f"The method {method} chooses its own prompts, so it doesn't support {what}. ZVPTrainer does.")


def require_fitting_data(trainer: Any) -> None:
    """Before the first rollout: the columns that the rewards need, and prompts that fit the model."""
    data = trainer.train_dataset
    if not isinstance(data, Dataset) or trainer.rollout_func or trainer.environment_factories:
        return  # those add columns and prompts of their own
    for function, name in zip(trainer.reward_funcs, trainer.reward_func_names, strict=True):
        if not isinstance(function, torch.nn.Module):
            require_columns(function, name, list(data[0]))
    if data.format["type"] is None and "prompt" in data.column_names:
        size, tokenizer = context_size(trainer.model.config), trainer.text_tokenizer
        require_fit("train_dataset", enumerate(data["prompt"][:]), tokenizer, trainer.chat_template_kwargs, size)


def warn_of_a_half_used_batch(args: Any, state: Any) -> None:
    """TRL doesn't save its rollout batch."""
    period = math.lcm(args.steps_per_generation * args.num_iterations, args.gradient_accumulation_steps)
    updates = period // args.gradient_accumulation_steps
    if state.global_step % updates and state.global_step < state.max_steps and args.process_index == 0:
        warnings.warn(
            f"checkpoint-{state.global_step} was taken inside a rollout batch. Its responses are sampled anew, so this "
            f"run won't end with the weights of an unbroken one. Make save_steps a multiple of {updates}.",
            ZVPWarning,
            stacklevel=2,
        )


def checked_advantages(rule: Callable[[Responses], torch.Tensor], batch: Responses) -> torch.Tensor:
    """A shape that merely broadcasts, or a NaN, would train on in silence."""
    advantages, name = rule(batch), getattr(rule, "__name__", rule)
    if not torch.is_tensor(advantages) or advantages.shape not in (batch.mask.shape, batch.mask.shape[:1]):
        raise InputError(
            f"The advantage rule {name} returned {getattr(advantages, 'shape', type(advantages).__name__)}. It must "
            f"return a tensor of shape ({len(batch.mask)},) or {tuple(batch.mask.shape)}."
        )
    advantages = advantages.detach().to(batch.grpo)
    if advantages.ndim == 2:
        advantages = advantages.where(advantages.isfinite() | (batch.mask != 0), 0.0)
    if not advantages.isfinite().all():
        raise InputError(f"The advantage rule {name} returned NaN or infinity. A reward of None reaches it as NaN.")
    return advantages


def warn_of_conflicts(args: Any) -> None:
    """TRL's options that defeat RL-ZVP's shaping."""
    corrects = args.use_vllm and args.vllm_importance_sampling_correction
    conflicts = {
        f"top_entropy_quantile={args.top_entropy_quantile} masks the low-entropy tokens, the very ones that RL-ZVP "
        "penalises most in all-wrong groups. Set it to 1.0.": args.top_entropy_quantile < 1,
        "importance_sampling_level='sequence' gives all tokens of a response one ratio, which averages RL-ZVP's "
        "token-level shaping away. Set it to 'token'.": args.importance_sampling_level == "sequence",
        "vllm_importance_sampling_mode='sequence_mask' can drop whole long responses, and RL-ZVP's shaping with them. "
        "Set it to 'token_truncate'.": corrects and args.vllm_importance_sampling_mode == "sequence_mask",
    }
    for message in filter(conflicts.get, conflicts):
        warnings.warn(message, ZVPWarning, stacklevel=3)
