"""The one trainer: GRPO with an advantage rule, a choice of prompts and a treatment of ties."""

import functools
import inspect
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.trainer_utils import TrainOutput
from trl import GRPOConfig, GRPOTrainer

from trl_zvp import defaults
from trl_zvp.callbacks.budget import OPEN_ENDED, Budget
from trl_zvp.callbacks.checkpoints import CheckpointTimes
from trl_zvp.callbacks.console import shorten_output
from trl_zvp.choices import METHODS
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.templates import Template
from trl_zvp.errors import InputError
from trl_zvp.generation.local import without_adapter
from trl_zvp.heads.choice import choose_path
from trl_zvp.patching import patched
from trl_zvp.publishing import card, hub
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.loading import keep_4_bit_layout
from trl_zvp.task import Code, code_of
from trl_zvp.trainers import checks, master_weights
from trl_zvp.trainers.advantages import Advantages
from trl_zvp.trainers.dropout import drops_out, without_dropout
from trl_zvp.trainers.hooks.supervised import SupervisedHooks
from trl_zvp.trainers.tracker import RolloutTracker


def _leave_open(args: MonitoredGRPOConfig) -> None:
    if args.max_hours and args.max_steps <= 0:
        args.max_steps = OPEN_ENDED


def _given_code(given: dict[str, Any]) -> list[Code]:
    """To TRL, a reward that is a text names a reward model."""
    rewards = given.get("reward_funcs") or []
    code = [
        Code.of("reward_model_name_or_path" if isinstance(reward, str) else "reward_funcs", reward)
        for reward in (rewards if isinstance(rewards, list) else [rewards])
    ]
    if given.get("reward_processing_classes"):  # its name doesn't bring back a reward model's own tokenizer
        code = [each._replace(path=None) if isinstance(each.value, str) else each for each in code]
    return code + code_of(tools=given.get("tools"), environment_factory=given.get("environment_factory"))


class ComposedTrainer(SupervisedHooks):
    """Takes `GRPOTrainer`'s arguments. `advantage_rule`, `prompt_selection` and `tied_groups` in `args` compose it.

    Attributes:
        method: The name of the composed method.
        entropy_backend: The head in use, `"liger"` or `"trl"`.
        evaluated: The graded groups of the latest evaluation.
        alarms: `alarms.fired` maps each alarm that has fired to the number of updates before it.
    """

    method = "grpo"
    config_class = MonitoredGRPOConfig

    @functools.wraps(GRPOTrainer.__init__, assigned=())  # type: ignore[misc]  # the installed TRL's signature
    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: object = None,
        args: GRPOConfig | None = None,
        *rest: object,
        **kwargs: object,
    ) -> None:
        checks.warn_of_untested_versions()
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = self.config_class(f"{name.rstrip('/').split('/')[-1]}-{card.describe(METHODS[self.method])[0]}")
        self._given_args, self._given_values = args, dict(vars(args))
        args = self.config_class.adopt(args)
        defaults.settle(args)
        args.validate()
        args.apply_rollout_budget()
        _leave_open(args)
        self.choices = METHODS[self.method].with_settings(args)
        self.method, rule = self.choices.name, self.choices.rule
        given = inspect.signature(GRPOTrainer.__init__).bind(self, model, reward_funcs, args, *rest, **kwargs).arguments
        checks.require_usable_data(given.get("train_dataset"), args, self.choices)
        self.code = _given_code(given)
        if args.push_to_hub:
            hub.require_token(args.hub_token)
        self.name_method()
        self._adapter_as_given = master_weights.trained_weights(model)
        with patched(args, disable_dropout=False):  # TRL's way misses some, and `train` couldn't undo it
            super().__init__(model, reward_funcs, args, *rest, **kwargs)

        keep_4_bit_layout(self.model)
        reference = self.ref_model and self.accelerator.unwrap_model(self.ref_model)
        self.bare_model = without_adapter(self.model)
        self.path = choose_path(self, self.bare_model, reference)
        self.entropy_backend = "trl" if self.path.head is None else "liger"
        self.advantages = Advantages(rule, args, functools.partial(self.accelerator.reduce, reduction="sum"))
        self.tracker = RolloutTracker(self.choices, self.classifier, args, self.train_dataset)
        self.alarms = self.tracker.alarms
        self.add_callback(self.alarms)
        if self.alarms.shaping and self.is_world_process_zero():
            checks.warn_of_conflicts(args)
        self.budget = Budget(self.budget_spent)
        self.add_callback(self.budget)
        shorten_output(self)
        self.add_callback(CheckpointTimes(self.is_between_batches))

    @property
    def rollouts(self) -> int:
        """Responses sampled for training so far, on all processes."""
        return self.tracker.rollouts

    @property
    def generated_tokens(self) -> int:
        """The tokens of those responses."""
        return self.tracker.generated_tokens

    @property
    def prompt_template(self) -> Template | None:
        """What turns a problem into a training prompt. Assign it where it can't be worked out from the data."""
        return self.task.template

    @prompt_template.setter
    def prompt_template(self, template: Template | None) -> None:
        self.task = replace(self.task, template=template)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> TrainOutput:
        """Train. `resume_from_checkpoint=True` takes the last whole checkpoint, passing over one that a crash cut."""
        self._follow_given_args()
        if resume_from_checkpoint is True:
            found = last_whole_checkpoint(Path(self.args.output_dir), self.args.world_size, self.args.save_only_model)
            if found is None:
                raise InputError(f"There is no whole checkpoint in {self.args.output_dir} to resume from.")
            resume_from_checkpoint = str(found)
        checks.require_fitting_data(self, "train_dataset", self.train_dataset)
        if self.args.eval_strategy != "no":
            checks.require_fitting_data(self, "eval_dataset", self.eval_dataset)
        checks.require_trainable(self.model)
        self.begin_at(Path(resume_from_checkpoint) if isinstance(resume_from_checkpoint, str | Path) else None)
        self._settle(is_resumed=bool(resume_from_checkpoint))
        self.base = self.find_base()  # a script may have changed it since the trainer was built
        with ExitStack() as stack:
            if self.has_supervised_stage:
                stack.enter_context(patched(self.args, eval_on_start=False))  # the stage scores the start
                if resume_from_checkpoint:
                    self.stage = "sft"
                elif self.stage == "start":
                    self.run_supervised_stage()
            if self.args.disable_dropout:
                stack.enter_context(without_dropout(self.model))
            self.forget_preparation()
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        self.write_run_record()
        self.save_state()
        return output

    def _follow_given_args(self) -> None:
        """A script may change its plain `GRPOConfig` after the trainer has taken a copy."""
        if self._given_args is not self.args:
            now = dict(vars(self._given_args))
            self.args.__dict__.update({name: x for name, x in now.items() if x is not self._given_values.get(name)})
            self._given_values = now

    def _settle(self, is_resumed: bool) -> None:
        """Apply the defaults that depend on the checkpoint or change the model, and say what was chosen."""
        args = self.args
        defaults.settle(args)
        _leave_open(args)
        self.vllm_importance_sampling_mode = args.vllm_importance_sampling_mode
        defaults.settle_best_model(args, self.eval_dataset)
        args.eval_on_start |= args.keep_best and not is_resumed

        # These two keep float32 copies of their own.
        has_copies = self.is_deepspeed_enabled or (self.is_fsdp_enabled and self.accelerator.native_amp)
        widened = False
        if args.master_weights and not has_copies:
            widened = master_weights.widen(self.model, self.ref_model, self._adapter_as_given)
        self._adapter_as_given = {}

        if self.is_world_process_zero():
            correctness = self.classifier.correctness_names
            lines = defaults.describe(args, self.choices, correctness, widened, drops_out(self.model))
            print(*lines, sep="\n", file=sys.stderr, flush=True)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.record(self.advantages.stats[self.model.training].pop_metrics(), replace=True)
        logs.update(rollouts=self.rollouts, generated_tokens=self.generated_tokens)
        super().log(logs, start_time)
