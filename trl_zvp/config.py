"""The trainers' settings."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from trl import GRPOConfig
from trl.trainer.utils import get_callable_name

from trl_zvp import defaults
from trl_zvp.choices import CHOICES, Method
from trl_zvp.errors import InputError, require_choice, require_count, require_number
from trl_zvp.method.rules.zvp import ENTROPY_PEAKS, SHAPINGS
from trl_zvp.sampling.prompts.greso import P_RANGE
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.upgrades import EARLIER_DEFAULTS

LENGTH = ("max_steps", "num_train_epochs", "max_rollouts", "max_hours")
# The limits of each number, the least value of each count, and the values of each choice.
_RANGES: dict[str, tuple[float, ...]] = {"zvp_reward_threshold": (), "max_hours": (1e-6,), "sft_learning_rate": (0,)}
_RANGES |= dict.fromkeys(["zvp_alpha", "zvp_positive_weight", "zvp_negative_weight"], (0,))
_RANGES |= dict.fromkeys(["greso_p_step", "greso_target_easy", "greso_target_hard"], (0, 1))
_RANGES |= dict.fromkeys(["greso_p_easy", "greso_p_hard"], P_RANGE)
_COUNTS = {
    "sft_steps": 0,
    "max_sampling_rounds": 1,
    "fill_after_rounds": 1,
    "max_rollouts": 1,
    "greso_min_round_size": 1,
}
_VALUES = {"entropy_backend": ("auto", "liger", "trl"), "zvp_shaping": SHAPINGS, "zvp_entropy_peak": ENTROPY_PEAKS}
# The beginnings of the settings that concern a run's length, logs, evaluation, files or hardware.
_HARMLESS = (
    "max_steps|num_train_epochs|max_rollouts|max_hours|max_sampling_rounds|resume_from|output_dir|save_|enable_jit|do_|run_name|"
    "log|report_to|project|trackio_|disable_tqdm|num_completions_to_print|skip_memory|include_|debug|hub_|push_to_hub|"
    "eval_|.*_eval|metric_for_best|greater_is_better|per_device_|gradient_accumulation|steps_per_generation|local_rank|"
    "use_cpu|dataloader_|ddp_|fsdp|deepspeed|accelerator_config|parallelism|.*_checkpointing|torch_|pad_to_multiple|"
    "entropy_backend|pack_tokens|vllm_(server|group_port|gpu_memory|enable_sleep|tensor_parallel)|trust_remote_code|"
    "skip_zero_advantages|merge_adapter|keep_|_"
)


def setting(default: Any, help: str, **options: Any) -> Any:
    """A dataclass field with the help text that the command line shows."""
    return field(default=default, metadata={"help": help, **options})


class _RuleName(str):
    """Stands for a user's function in the config, which the Trainer pickles and logs. It is pickled as plain text."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> Self:
        name = super().__new__(cls, f"{function.__module__}:{get_callable_name(function)}")
        name.function = function
        return name

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass
class MonitoredGRPOConfig(GRPOConfig):
    """`GRPOConfig` with this package's settings. Each trainer's config has them all, so that methods combine."""

    advantage_rule: Callable[..., Any] | str | None = setting(
        None, f"{', '.join(CHOICES['advantage_rule'])}, a function, or 'file.py:function'. Unset: the method's."
    )
    prompt_selection: str | None = setting(None, f"{', '.join(CHOICES['prompt_selection'])}. Unset: the method's.")
    tied_groups: str | None = setting(None, f"{', '.join(CHOICES['tied_groups'])}. Unset: the method's.")

    zvp_correctness_reward: list[str] | str | None = setting(
        None,
        "Name of the reward function that says right or wrong, or of one for each task. Unset: the only function, or "
        "the only one that is known or named as such, or else the weighted total.",
        nargs="+",
    )
    zvp_reward_threshold: float | None = setting(
        None, "A correctness reward above it is right. Unset: a tie is shaped only where its side is beyond doubt."
    )
    zvp_shape_one_sided: bool = setting(
        False, "Count a group that is wholly right or wholly wrong as tied, even where its graded rewards differ."
    )
    entropy_backend: str = setting(
        "auto", "'liger', 'trl', or 'auto' for the faster one that is correct for this model and device."
    )
    max_rollouts: int | None = setting(
        None,
        "Stop after this many sampled responses, with the learning-rate schedule spread over them. Overrides "
        "num_train_epochs.",
    )
    pack_tokens: bool = setting(True, "Run real tokens only, and each prompt once for its group, where that is exact.")
    skip_zero_advantages: bool = setting(True, "Leave out of the update the responses that give it no gradient.")
    merge_adapter_for_sampling: bool = setting(
        False, "Sample for training with LoRA merged in. It is faster, but a seed gives other samples."
    )
    zvp_alpha: float = setting(0.1, "Scale of the shaped term. 0 is GRPO.")
    zvp_positive_weight: float = setting(1.0, "Multiplies alpha in all-right groups. 0 turns that side off.")
    zvp_negative_weight: float = setting(1.0, "Multiplies alpha in all-wrong groups. 0 turns that side off.")
    zvp_shaping: str = setting(
        "asymmetric", "'asymmetric': +H and -(max H - H). 'symmetric': +H and -H. 'constant': +1 and -1."
    )
    zvp_entropy_peak: str | None = setting(
        None,
        "The maximum in the all-wrong formula. Unset: the 'running' one up to each token. 'response' is the paper's, "
        "which can teach a weak model to give up.",
    )
    zvp_collapse_guard: bool | None = setting(
        None, "Leave an all-wrong group unshaped if it holds a response that ends at once beside a longer one."
    )
    max_sampling_rounds: int = setting(
        100, "Rounds of rollouts allowed for one batch. Past it, training saves a checkpoint and stops with an error."
    )
    fill_after_rounds: int = setting(
        2, "With tied_groups='fill': rounds of rollouts before tied groups fill the batch."
    )
    greso_p_easy: float = setting(0.5, "First chance of rolling out a prompt again after one all-right group.")
    greso_p_hard: float = setting(0.5, "First chance of rolling out a prompt again after one all-wrong group.")
    greso_p_step: float = setting(0.01, "How far both chances move with each batch after the first epoch.")
    greso_target_easy: float = setting(1 / 12, "Share of all-right groups that the adaptation aims at.")
    greso_target_hard: float = setting(1 / 6, "Share of all-wrong groups that the adaptation aims at.")
    greso_min_round_size: int | None = setting(
        None, "Fewest prompts in a round. Unset: 64, or the prompts in a rollout batch if that is fewer."
    )

    max_hours: float | None = setting(
        None,
        "End training within this time, with the learning-rate schedule spread over it. Overrides num_train_epochs.",
    )
    keep_best: bool = setting(False, "End with the model that scored best on the held-out data, be it the start.")
    eval_with_loss: bool = setting(True, "Run held-out responses through the model, for eval_loss and eval_entropy.")
    keep_base_model: bool = setting(True, "Save an adapter's base model in the run, if it exists only in memory.")
    vllm_engine_kwargs: dict | str | None = setting(None, "More arguments for vLLM's engine, in colocate mode.")

    sft_column: str | None = setting(None, "A column of worked responses, which are trained on before RL begins.")
    sft_steps: int | None = setting(None, "Updates on the worked responses. 0 turns that stage off.")
    sft_learning_rate: float | None = setting(None, "Of that stage. Unset: one that suits an adapter or all weights.")

    # `defaults.settle` gives these their values, as it does for zvp_entropy_peak and zvp_collapse_guard.
    master_weights: bool | None = setting(None, "Hold the trained weights in float32. Unset: true.")
    mask_ungraded: bool | None = setting(
        None, "Give no advantage to a response whose correctness reward is None. Unset: true."
    )
    use_model_generation_config: bool | None = setting(
        None, "Sample by the model's generation_config.json too. Unset: only its end tokens count."
    )
    disable_dropout: bool | None = setting(None, "Unset: true where the loss compares two passes of the model.")
    vllm_importance_sampling_mode: str | None = setting(None, "As in TRL. Unset: 'token_truncate'.")

    _VALID_DICT_FIELDS = [*GRPOConfig._VALID_DICT_FIELDS, "vllm_engine_kwargs"]

    def __post_init__(self) -> None:
        self.validate()
        if self.bf16 is None and not self.use_cpu and not torch.accelerator.is_available():
            self.bf16: bool | None = False  # GRPOConfig's default would raise here
        if self.metric_for_best_model == "loss":  # so that it can be told from the Trainer's own default
            self.metric_for_best_model: str | None = "eval_loss"
        super().__post_init__()
        defaults.settle(self)
        self.apply_rollout_budget()

    @classmethod
    def adopt(cls, args: GRPOConfig) -> "MonitoredGRPOConfig":
        """A plain `GRPOConfig` is copied into this class. There, a value that is TRL's default counts as unset."""
        if isinstance(args, MonitoredGRPOConfig):
            return args
        adopted: MonitoredGRPOConfig = object.__new__(cls)  # TRL's __post_init__ can't run twice
        adopted.__dict__.update(vars(args))
        for name in EARLIER_DEFAULTS.keys() & GRPOConfig.__dataclass_fields__.keys():
            if getattr(args, name) == getattr(GRPOConfig, name):
                setattr(adopted, name, None)
        defaults.settle(adopted)
        return adopted

    @property
    def is_adopted(self) -> bool:
        """Whether the user made a plain `GRPOConfig`, which takes none of these settings."""
        return "zvp_alpha" not in vars(self)

    @property
    def sampling(self) -> Sampling:
        """That of held-out scores during training."""
        return Sampling.of(vars(self))

    def validate(self) -> None:
        """Raise `InputError` for a setting outside its valid values."""
        if isinstance(self.zvp_correctness_reward, list) and len(self.zvp_correctness_reward) == 1:
            self.zvp_correctness_reward = self.zvp_correctness_reward[0]
        if callable(self.advantage_rule):
            self.advantage_rule = _RuleName(self.advantage_rule)
        for name, value in vars(self).items():
            if value is None and getattr(type(self), name, None) is None:  # it is unset
                continue
            if name in _RANGES:
                require_number(name, value, *_RANGES[name])
            elif name in _COUNTS:
                require_count(name, value, _COUNTS[name])
            elif name in _VALUES:
                require_choice(name, value, _VALUES[name])
            elif name in CHOICES and (name != "advantage_rule" or str(value).isidentifier()):  # or it is a path
                require_choice(name, value, CHOICES[name])

    def apply_rollout_budget(self) -> None:
        """Lower `max_steps` to the number of updates that `max_rollouts` pays for when no group is dropped."""
        if self.max_rollouts is None:
            return
        batches = self.max_rollouts // self.generation_batch_size
        steps = batches * self.steps_per_generation * self.num_iterations // self.gradient_accumulation_steps
        if steps == 0:
            raise InputError(
                f"max_rollouts={self.max_rollouts} doesn't pay for one update: a rollout batch has "
                f"{self.generation_batch_size} responses."
            )
        self.max_steps: int = min(steps, self.max_steps) if self.max_steps > 0 else steps

    def rollouts_in(self, updates: int) -> int:
        """The responses that so many updates take when no group is dropped."""
        micro_steps = updates * self.gradient_accumulation_steps
        return -(-micro_steps // (self.steps_per_generation * self.num_iterations)) * self.generation_batch_size

    @classmethod
    def own_settings(cls, args: Self) -> dict[str, Any]:
        """The values in `args` of the settings that this class adds to `GRPOConfig`."""
        return {f.name: getattr(args, f.name) for f in fields(cls) if f.name not in GRPOConfig.__dataclass_fields__}

    def settings_of(self, method: Method) -> dict[str, Any]:
        """`own_settings` without those of the parts that `method` lacks."""
        parts = [part for table in CHOICES.values() for part in table.values() if part not in method.parts]
        unused = tuple(prefix for part in parts for prefix in part.prefixes)
        settings = MonitoredGRPOConfig.own_settings(self) | method._asdict()
        return {name: value for name, value in settings.items() if not name.startswith(unused)}

    def defining_settings(self, method: Method) -> dict[str, Any]:
        """Every setting that changes what an update does, as plain data. One that TRL adds later is among them."""
        used, own = self.settings_of(method), MonitoredGRPOConfig.own_settings(self)
        settings = {name: value for name, value in self.to_dict().items() if name not in own} | used
        # The micro-batch and the number of processes may change where their product doesn't.
        settings["responses_per_update"] = self.train_batch_size * self.gradient_accumulation_steps * self.world_size
        settings["model_init_kwargs"] = {k: v for k, v in (settings["model_init_kwargs"] or {}).items() if k != "token"}
        kept = {name: value for name, value in settings.items() if not re.match(_HARMLESS, name)}
        return json.loads(json.dumps(kept, default=str))


class ZVPConfig(MonitoredGRPOConfig):
    """Settings of `ZVPTrainer`."""


class DynamicSamplingConfig(MonitoredGRPOConfig):
    """Settings of `DynamicSamplingTrainer`."""


class GRESOConfig(DynamicSamplingConfig):
    """Settings of `GRESOTrainer`."""
