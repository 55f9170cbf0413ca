"""What a trainer refuses or warns of."""

import functools
import math
import warnings
from importlib.metadata import version
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from packaging.specifiers import SpecifierSet

from trl_zvp.callbacks.budget import unwrapped
from trl_zvp.callbacks.reward_alarms import how_to_set
from trl_zvp.choices import Method
from trl_zvp.errors import InputError, ZVPWarning
from trl_zvp.trainers.base_model import Base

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


def require_trainable(model: Any) -> None:
    """With a KL term, TRL's copy of a frozen adapter would let the run end normally, and change nothing."""
    active = set(model.active_adapters) if is_peft_model(model) else None
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    if not any(active is None or active & set(name.split(".")) for name in trained):
        hint = " Load it with PeftModel.from_pretrained(..., is_trainable=True)." if active else ""
        raise InputError(f"The {'adapter' if active else 'model'} has no trainable weight, so it can't train.{hint}")


def warn_of_traps(trainer: Any, base: Base | None) -> None:
    """Set-ups that `GRPOTrainer` trains without a word, and that give another model than the user expects."""
    args, prompt = trainer.args, next(iter(trainer.train_dataset)).get("prompt")
    if base and base.in_memory and not args.keep_base_model:
        where = f"differs from the files of {base.name}" if base.name else "comes from no files"
        _warn(
            f"The adapter's base model exists only in memory: it {where}. An adapter is saved without its base, so "
            "`eval` and `export` could not rebuild what you train. To save the base in the run: "
            + how_to_set("keep_base_model=True", args)
        )
    if args.load_best_model_at_end and str(args.metric_for_best_model).endswith("loss"):
        _warn(
            "load_best_model_at_end will choose by the evaluation's loss, which in GRPO says nothing of how good a "
            f"model is. Set metric_for_best_model='acc@{trainer.num_generations_eval}' or 'reward'."
        )
    if isinstance(prompt, list) and prompt[-1].get("role") == "assistant" and not trainer.rollout_func:
        _warn(
            "The prompt ends with an assistant's message. TRL closes that turn and opens another, so the response will "
            "NOT go on from its words. To have it go on, make the prompt plain text that ends with them, such as the "
            "result of tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)."
        )
    if trainer.use_vllm and is_peft_model(trainer.model):
        drifts = trainer.model.dtype != torch.float32 and SpecifierSet("<1.18").contains(version("trl"))
        _warn(
            "TRL merges the adapter into the weights that it sends to vLLM, and half precision rounds away much of a "
            "small adapter. The responses then come from a model that lags behind the trained one, and so do held-out "
            "scores during training. Keep vllm_importance_sampling_correction on, and score with `trl-zvp eval`."
            + " This TRL also merges in place, so the base weights drift with each update. Use TRL 1.20."
            * drifts
        )


def warn_of_a_rising_rate(scheduler: Any, state: Any) -> None:
    """A schedule is spread over the whole run, so a longer run is at an earlier point of it."""
    scheduler = unwrapped(scheduler)
    if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR) and state.is_world_process_zero:
        before, now = scheduler.get_last_lr()[0], scheduler.base_lrs[0] * scheduler.lr_lambdas[0](scheduler.last_epoch)
        if now > 1.01 * before:
            _warn(
                f"The run is now longer than planned, so its learning rate jumps back up from {before:.2g} to "
                f"{now:.2g}. That can undo what it has learned, and isn't the run that this length would have given "
                "from the start. To go on at a rate that you choose, start a new run from these weights."
            )


def _warn(message: str) -> None:
    warnings.warn(message, ZVPWarning, stacklevel=4)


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
