"""The one place where settings that the user left unset get their values.

Several of TRL's defaults, and of our earlier releases, train a worse model in silence. The table in docs/settings.md
says where we differ from `GRPOTrainer`, and why.
"""

from collections.abc import Mapping

from transformers.trainer_utils import SaveStrategy
from trl import GRPOConfig

from trl_zvp.choices import Method
from trl_zvp.errors import InputError
from trl_zvp.store.upgrades import EARLIER_DEFAULTS


def safe_defaults(args: GRPOConfig) -> dict[str, object]:
    return {
        "zvp_entropy_peak": "running",
        "zvp_collapse_guard": False,
        "vllm_importance_sampling_mode": "token_truncate",
        "disable_dropout": compares_two_passes(args),
        "master_weights": True,
        "mask_ungraded": True,
        "use_model_generation_config": False,
    }


def is_off_policy(args: GRPOConfig) -> bool:
    """Whether some responses are trained on after the weights that sampled them have changed."""
    return args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations) != 0


def compares_two_passes(args: GRPOConfig) -> bool:
    """Whether the loss sets the policy's log-probabilities against the reference's, the old policy's or vLLM's."""
    return args.beta != 0 or is_off_policy(args) or args.use_vllm


def unset(args: GRPOConfig) -> list[str]:
    """The settings that have no value, or still the one that `settle` gave them."""
    settled = vars(args).get("_settled", {})
    return [name for name in EARLIER_DEFAULTS if getattr(args, name) in (None, settled.get(name))]


def settle(args: GRPOConfig) -> None:
    """Give each unset setting its safe value. Called again, it follows what has changed in the other settings."""
    safe = safe_defaults(args)
    args._settled = {name: safe[name] for name in unset(args)}
    vars(args).update(args._settled)


def stored_defaults(args: GRPOConfig, stored: Mapping[str, object]) -> dict[str, object]:
    """For each unset setting, the value with which a stored run began."""
    return {name: stored.get(name, EARLIER_DEFAULTS[name]) for name in unset(args)}


def keep_stored_defaults(args: GRPOConfig, stored: Mapping[str, object]) -> None:
    """From then on these count as set."""
    vars(args).update(stored_defaults(args, stored), _settled={})


def settle_best_model(args: GRPOConfig, held_out: object) -> None:
    """`keep_best` is the Trainer's `load_best_model_at_end`. In GRPO its measure, the loss, says nothing of a model."""
    if args.keep_best:
        if held_out is None:
            raise InputError("keep_best needs held-out data. Give an eval_dataset, or set eval_dataset_name.")
        args.load_best_model_at_end = True
        args.save_total_limit = args.save_total_limit or 2
        if args.save_strategy == "no":
            args.save_strategy = SaveStrategy.STEPS
    if (args.load_best_model_at_end or args.save_strategy == "best") and args.metric_for_best_model in (None, "loss"):
        first = f"{next(iter(held_out))}_" if isinstance(held_out, dict) else ""
        args.metric_for_best_model, args.greater_is_better = f"{first}score", True


def describe(args: GRPOConfig, method: Method, correctness: list[str], widened: bool, has_dropout: bool) -> list[str]:
    """What a run goes by, for the user to read at its start. A choice that has no effect here is left out."""
    reward = " or ".join(correctness) or "the weighted total of the rewards"
    lines = [f"Method: {method.name}. Correctness is judged by {reward}."]
    if method.advantage_rule == "zvp" and args.zvp_shaping == "asymmetric":
        peak = "its running peak" if args.zvp_entropy_peak == "running" else "the response's peak, as in the paper"
        lines.append(f"In all-wrong groups, entropy is measured from {peak} (zvp_entropy_peak).")
    if widened:
        lines.append("The trained weights are held in float32, so that small updates are kept (master_weights).")
    if has_dropout and args.disable_dropout:
        lines.append("Dropout is off (disable_dropout).")
    if args.use_vllm and args.vllm_importance_sampling_correction:
        lines.append(f"vLLM's samples are corrected by {args.vllm_importance_sampling_mode}.")
    if args.load_best_model_at_end:
        lines.append(f"The model with the best held-out {args.metric_for_best_model} is kept (metric_for_best_model).")
    return lines
