"""What a trainer refuses or warns of."""

import functools
import math
import warnings
from importlib.metadata import version
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from packaging.specifiers import SpecifierSet

from trl_zvp.choices import Method
from trl_zvp.data.context import context_size, require_fit
from trl_zvp.errors import InputError, ZVPWarning
from trl_zvp.grading.calls import require_columns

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


def require_usable_data(data: Any, args: Any, method: Method) -> None:
    if data is not None and not isinstance(data, Dataset | IterableDataset):
        raise InputError(
            f"train_dataset is a {type(data).__name__}, and TRL takes only the `datasets` library's Dataset or "
            "IterableDataset. Convert it with datasets.Dataset.from_list(list(data))."
        )
    unsupported = {
        "images in train_dataset": {"image", "images"} & set(getattr(data, "column_names", None) or ()),
        "remove_unused_columns=True": args.remove_unused_columns,
    }
    for what in filter(unsupported.get, unsupported) if method.has_rounds else ():
        raise InputError(f"The method {method.name} picks its own prompts, so it doesn't take {what}. ZVPTrainer does.")


def require_fitting_data(trainer: Any, source: str, data: Any) -> None:
    """Before the first rollout: the columns that the rewards need, and prompts that fit the model."""
    if isinstance(data, dict):
        for name, part in data.items():
            require_fitting_data(trainer, f"{source}[{name!r}]", part)
    if not isinstance(data, Dataset) or not len(data) or trainer.rollout_func:  # that adds columns of its own
        return
    for function, name in zip(trainer.reward_funcs, trainer.reward_func_names, strict=True):
        if not isinstance(function, torch.nn.Module):
            require_columns(function, name, list(data[0]))
    if data.format["type"] is None and "prompt" in data.column_names:
        size, tokenizer = context_size(trainer.model.config), trainer.text_tokenizer
        require_fit(source, enumerate(data["prompt"][:]), tokenizer, trainer.chat_template_kwargs, size)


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
