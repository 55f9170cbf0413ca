"""The one trainer: GRPO with an advantage rule, a choice of prompts and a treatment of ties."""

import functools
import inspect
import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from trl import GRPOConfig, GRPOTrainer

from trl_zvp.callbacks.best import KeepBest
from trl_zvp.callbacks.budget import OPEN_ENDED, ScheduleFollowsBudget
from trl_zvp.choices import METHODS
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.templates import Template
from trl_zvp.errors import InputError
from trl_zvp.heads.choice import choose_path, sharing_obstacle
from trl_zvp.method.gains import Gain
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import mean_scores, tally
from trl_zvp.publishing import card, hub
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.files import read_json
from trl_zvp.store.loading import keep_4_bit_layout
from trl_zvp.task import Code, code_of
from trl_zvp.trainers import checks
from trl_zvp.trainers.advantages import Advantages
from trl_zvp.trainers.batches import InBatches, Limits, rows_that_fit
from trl_zvp.trainers.description import data_digest
from trl_zvp.trainers.generation import Generation, without_adapter
from trl_zvp.trainers.hooks.storing import StoringHooks
from trl_zvp.trainers.ledger import Ledger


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
        merges = args.merge_adapter_for_sampling and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        merges = merges and not self.use_vllm and checks.merging_is_lossless(self.model, args)
        self.generation = Generation(self.model, not sharing_obstacle(self), merges)
        self.advantages = Advantages(rule, args, functools.partial(self.accelerator.reduce, reduction="sum"))
        self.ledger = Ledger(self.choices, self.judge, args, self.train_dataset)
        self.alarms = self.ledger.alarms
        self.add_callback(self.alarms)
        if self.alarms.shaping and self.is_world_process_zero():
            checks.warn_of_conflicts(args)
        self.add_callback(self.ledger.deadline)
        self.add_callback(KeepBest)
        if self.choices.has_rounds:
            self.add_callback(ScheduleFollowsBudget(self.budget_spent))
        self.evaluated: Rollouts | None = None

    @property
    def rollouts(self) -> int:
        """Responses sampled for training so far, on all processes."""
        return self.ledger.rollouts

    @property
    def generated_tokens(self) -> int:
        """The tokens of those responses."""
        return self.ledger.generated_tokens

    @property
    def prompt_template(self) -> Template | None:
        """What turns a problem into a training prompt. Assign it where it can't be worked out from the data."""
        return self.task.template

    @prompt_template.setter
    def prompt_template(self, template: Template | None) -> None:
        self.task = replace(self.task, template=template)

    @property
    def planned_updates(self) -> int:
        """The length of a call of `train`."""
        if self.args.max_steps > 0:
            return self.args.max_steps
        batches = len(self.train_dataset) * self.num_generations // self.args.generation_batch_size
        micro_steps = batches * self.args.steps_per_generation * self.num_iterations
        return math.ceil(self.args.num_train_epochs * math.ceil(micro_steps / self.args.gradient_accumulation_steps))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train. `resume_from_checkpoint=True` takes the last whole checkpoint, passing over one that a crash cut."""
        if resume_from_checkpoint is True:
            found = last_whole_checkpoint(Path(self.args.output_dir), self.args.world_size, self.args.save_only_model)
            if found is None:
                raise InputError(f"There is no whole checkpoint in {self.args.output_dir} to resume from.")
            resume_from_checkpoint = str(found)
        checks.require_fitting_data(self, "train_dataset", self.train_dataset)
        if self.args.eval_strategy != "no":
            checks.require_fitting_data(self, "eval_dataset", self.eval_dataset)
        checks.require_trainable(self.model)
        _leave_open(self.args)
        if self.args.keep_best:
            KeepBest.prepare(self.args, self.eval_dataset)
        self.base = self.find_base()  # a script may have changed it since the trainer was built
        if self.is_world_process_zero():
            checks.warn_of_traps(self, self.base)
        self.ledger.start(self.train_dataset)
        self.forget_batch()
        if resume_from_checkpoint and (state := Path(resume_from_checkpoint, "trainer_state.json")).exists():
            self.ledger.epochs_done = int(read_json(state)["epoch"] or 0)
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self.write_run_record()
        self.save_state()
        return output

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        if not self.is_in_train:
            checks.require_fitting_data(self, "The data set", dataloader.dataset)
        self.state.max_steps = self.state.max_steps or max(self.planned_updates, 1)  # a reward may divide by it
        self.ledger.pop_evaluation()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if (rollouts := self.ledger.pop_evaluation(dataloader.dataset)) is not None:
            self.evaluated = rollouts
            self.record(rollouts.metrics(), replace=True)  # of all problems, and not a mean over uneven batches
            scores = mean_scores(rollouts, self.judge.is_right_or_wrong(rollouts))
            if self.args.keep_best:  # one measure for the whole run, whether or not the reward proves right-or-wrong
                by_reward = self.args.zvp_reward_threshold is None
                scores["score"] = fmean(tally(rollouts)["mean_rewards"] or [0]) if by_reward else rollouts.accuracy
            self.ledger.note_held_out(rollouts, data_digest(dataloader.dataset), self.state.global_step)
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in scores.items()})
        return output

    def gain_over_start(self) -> Gain | None:
        """The latest evaluation of `eval_dataset` beside one from before the first update, if there are both."""
        return self.ledger.scores.gain(data_digest(self.eval_dataset))

    def sample_groups(self, dataset: Any) -> Rollouts:
        """Sample and judge a group for each row, in order. It computes no loss, and logs nothing."""
        # With no batch, this only prepares the model for its device and puts it in evaluation mode.
        self.evaluation_loop(DataLoader(Dataset.from_list([])), "Sampling", prediction_loss_only=True)
        checks.require_fitting_data(self, "The data set", dataset)
        rows, args, own = list(dataset), self.args, self.generation
        processes = self.accelerator.num_processes
        responses = max(args.eval_batch_size, args.generation_batch_size // processes)
        if (
            processes == 1
            and self.processing_class is self.text_tokenizer
            and not (self.use_vllm or args.use_transformers_continuous_batching)
        ):
            limits = Limits(self.generation_config.max_new_tokens)
            # A token holds some three bytes. If that is too hopeful, the engine goes on with fewer rows.
            longest = max(len(str(row.get("prompt")).encode()) for row in rows) // 3
            responses = max(responses, rows_that_fit(self.model, longest, limits.tokens or 512))
            self.generation = replace(own, engine=InBatches(limits, responses, self.text_tokenizer))
        step = max(responses // self.group_size, 1) * processes
        try:
            for start in tqdm(range(0, len(rows), step), "Sampling", disable=args.disable_tqdm or not args.should_log):
                some = rows[start : start + step]
                some += some[:1] * (-len(some) % processes)  # every process must get as many
                self.ledger.observe(self.roll_out(self.responses_to(some)), training=False)
        finally:
            self.generation = own
            self.forget_evaluation()
        self.evaluated = self.ledger.pop_evaluation(rows)
        assert self.evaluated is not None
        return self.evaluated

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.record(self.advantages.stats[self.model.training].pop_metrics(), replace=True)
        logs.update(rollouts=self.rollouts, generated_tokens=self.generated_tokens)
        super().log(logs, start_time)
