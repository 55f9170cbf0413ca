"""The one trainer: GRPO with an advantage rule, a choice of prompts and a treatment of ties."""

import functools
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from trl_zvp.callbacks.best import KeepBest
from trl_zvp.callbacks.budget import OPEN_ENDED, ScheduleFollowsBudget
from trl_zvp.choices import METHODS
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.templates import Template
from trl_zvp.errors import InputError
from trl_zvp.generation.local import without_adapter
from trl_zvp.heads.choice import choose_path
from trl_zvp.publishing import card, hub
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.files import read_json
from trl_zvp.store.loading import keep_4_bit_layout
from trl_zvp.task import Code, code_of
from trl_zvp.trainers import checks
from trl_zvp.trainers.advantages import Advantages
from trl_zvp.trainers.data_checks import require_fitting_data
from trl_zvp.trainers.hooks.storing import StoringHooks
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


class ComposedTrainer(StoringHooks):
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
        self, model: Any, reward_funcs: Any = None, args: GRPOConfig | None = None, *rest: Any, **kwargs: Any
    ) -> None:
        checks.warn_of_untested_versions()
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = self.config_class(f"{name.rstrip('/').split('/')[-1]}-{card.describe(METHODS[self.method])[0]}")
        args = self.config_class.adopt(args)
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
        self.add_callback(self.tracker.deadline)
        self.add_callback(KeepBest)
        if self.choices.has_rounds:
            self.add_callback(ScheduleFollowsBudget(self.budget_spent))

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

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train. `resume_from_checkpoint=True` takes the last whole checkpoint, passing over one that a crash cut."""
        if resume_from_checkpoint is True:
            found = last_whole_checkpoint(Path(self.args.output_dir), self.args.world_size, self.args.save_only_model)
            if found is None:
                raise InputError(f"There is no whole checkpoint in {self.args.output_dir} to resume from.")
            resume_from_checkpoint = str(found)
        require_fitting_data(self, "train_dataset", self.train_dataset)
        if self.args.eval_strategy != "no":
            require_fitting_data(self, "eval_dataset", self.eval_dataset)
        checks.require_trainable(self.model)
        _leave_open(self.args)
        if self.args.keep_best:
            KeepBest.prepare(self.args, self.eval_dataset)
        self.base = self.find_base()  # a script may have changed it since the trainer was built
        if self.is_world_process_zero():
            checks.warn_of_traps(self, self.base)
        self.tracker.start(self.train_dataset)
        self.forget_batch()
        if resume_from_checkpoint and (state := Path(resume_from_checkpoint, "trainer_state.json")).exists():
            self.tracker.epochs_done = int(read_json(state)["epoch"] or 0)
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self.write_run_record()
        self.save_state()
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.record(self.advantages.stats[self.model.training].pop_metrics(), replace=True)
        logs.update(rollouts=self.rollouts, generated_tokens=self.generated_tokens)
        super().log(logs, start_time)
