"""What a trainer refuses or warns of."""

import functools
from importlib.metadata import version

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from packaging.specifiers import SpecifierSet
from transformers import PreTrainedModel
from trl import GRPOTrainer

from trl_zvp.choices import Method
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.context import context_size, require_fit
from trl_zvp.data.images import has_images
from trl_zvp.errors import InputError, warn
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
        warn(
            f"trl-zvp overrides private methods, and isn't tested with {' or '.join(others)}. Install a tested version."
        )


def require_usable_data(data: object, args: MonitoredGRPOConfig, method: Method) -> None:
    if data is not None and not isinstance(data, Dataset | IterableDataset):
        raise InputError(
            f"train_dataset is a {type(data).__name__}, and TRL takes only the `datasets` library's Dataset or "
            "IterableDataset. Convert it with datasets.Dataset.from_list(list(data))."
        )
    if not method.has_rounds:
        return
    refusal = f"The method {method.name} picks its own prompts, so it doesn't take {{}}. ZVPTrainer does."
    if data is not None and has_images(data):
        raise InputError(refusal.format("images in train_dataset"))
    if args.remove_unused_columns:
        raise InputError(refusal.format("remove_unused_columns=True"))


def require_fitting_data(trainer: GRPOTrainer, source: str, data: object) -> None:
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
        if trainer.use_vllm and trainer.vllm_mode == "colocate":
            engine_size = trainer.vllm_generation.llm.llm_engine.model_config.max_model_len
            if engine_size < (size or engine_size + 1):
                size, source = engine_size, f"With vllm_max_model_length={engine_size}, {source}"
        require_fit(source, enumerate(data["prompt"][:]), tokenizer, trainer.chat_template_kwargs, size)


def require_trainable(model: PreTrainedModel) -> None:
    """With a KL term, TRL's copy of a frozen adapter would let the run end normally, and change nothing."""
    active = set(model.active_adapters) if is_peft_model(model) else None
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    if not any(active is None or active & set(name.split(".")) for name in trained):
        hint = " Load it with PeftModel.from_pretrained(..., is_trainable=True)." if active else ""
        raise InputError(f"The {'adapter' if active else 'model'} has no trainable weight, so it can't train.{hint}")


def warn_of_conflicts(args: MonitoredGRPOConfig) -> None:
    """TRL's options that defeat RL-ZVP's shaping. None of them is a default."""
    if args.top_entropy_quantile < 1:
        warn(
            f"top_entropy_quantile={args.top_entropy_quantile} masks the low-entropy tokens, the very ones that RL-ZVP "
            "penalises most in all-wrong groups. Set it to 1.0."
        )
    if args.importance_sampling_level == "sequence":
        warn(
            "importance_sampling_level='sequence' gives all tokens of a response one ratio, which averages RL-ZVP's "
            "token-level shaping away. Set it to 'token'."
        )
