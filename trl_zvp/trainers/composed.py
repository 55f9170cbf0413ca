"""The one trainer: GRPO with an advantage rule, a choice of prompts and a treatment of ties."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Sequence, Sized
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from trl_zvp.callbacks.alarms import Alarms
from trl_zvp.callbacks.budget import ScheduleFollowsBudget
from trl_zvp.choices import CHOICES, METHODS
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.errors import InputError
from trl_zvp.heads.choice import choose_path
from trl_zvp.method.judge import Judge
from trl_zvp.method.responses import Responses
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import problem_scores
from trl_zvp.publishing import card, hub
from trl_zvp.sampling.rounds import Rounds
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.files import read_json
from trl_zvp.store.loading import keep_4_bit_layout
from trl_zvp.trainers import checks
from trl_zvp.trainers.saving import Saving
from trl_zvp.trainers.token_stats import ScoredBatch, TokenStats


class ComposedTrainer(Saving):
    """Takes `GRPOTrainer`'s arguments. `advantage_rule`, `prompt_selection` and `tied_groups` in `args` compose it.

    Attributes:
        method: The name of the composed method.
        entropy_backend: The head in use, `"liger"` or `"trl"`.
        evaluated: The graded groups of the latest evaluation.
        rollouts: Responses sampled for training so far, on all processes.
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
        self.choices = METHODS[self.method].with_settings(args)
        self.method, self.rule = self.choices.name, self.choices.rule
        if self.choices.has_rounds:
            given = inspect.signature(GRPOTrainer.__init__).bind(self, model, reward_funcs, args, *rest, **kwargs)
            checks.refuse_what_rounds_cant_replay(self.method, given.arguments)
        if args.push_to_hub:
            hub.require_token(args.hub_token)
        self.name_method(*card.describe(self.choices))
        super().__init__(model, reward_funcs, args, *rest, **kwargs)

        keep_4_bit_layout(self.model)
        self.bare_model = self.model.get_base_model() if is_peft_model(self.model) else self.model
        self.path = choose_path(self, self.bare_model, self.ref_model and self.accelerator.unwrap_model(self.ref_model))
        self.entropy_backend = "trl" if self.path.head is None else "liger"
        self.judge = Judge(self.reward_func_names, self.reward_weights, args)
        self.alarms = Alarms(self.choices, self.judge, args)
        self.add_callback(self.alarms)
        if self.alarms.shaping and self.is_world_process_zero():
            checks.warn_of_conflicts(args)
        if self.choices.has_rounds:
            self.add_callback(ScheduleFollowsBudget(self._budget_spent))
        self.evaluated: Rollouts | None = None
        self._eval_batches: list[Rollouts] = []
        self._token_stats: dict[bool, TokenStats] = defaultdict(TokenStats)  # by whether the model is training
        self._start()

    def _start(self) -> None:
        self.rollouts = self.generated_tokens = self.epochs_done = self._batch_cost = 0
        self.rounds, self.is_resumed, self.judge.seen = None, False, {}
        if self.choices.has_rounds:
            prompts = CHOICES["prompt_selection"][self.choices.prompt_selection].code(
                len(self.train_dataset), self.args
            )
            self.rounds = Rounds(prompts, CHOICES["tied_groups"][self.choices.tied_groups].code, self.args)
        self.forget_batch()

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train. `resume_from_checkpoint=True` takes the last whole checkpoint, passing over one that a crash cut."""
        if resume_from_checkpoint is True:
            found = last_whole_checkpoint(Path(self.args.output_dir), self.args.world_size, self.args.save_only_model)
            if found is None:
                raise InputError(f"There is no whole checkpoint in {self.args.output_dir} to resume from.")
            resume_from_checkpoint = str(found)
        checks.require_fitting_data(self)
        self._start()
        if resume_from_checkpoint and (state := Path(resume_from_checkpoint, "trainer_state.json")).exists():
            self.epochs_done = int(read_json(state)["epoch"] or 0)
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self.write_run_record()
        self.save_state()
        return output

    def take_in(self, rewards: Tensor, lengths: Tensor, cut_off: Tensor) -> Rollouts:
        """Count and judge the responses of all processes. Takes the arguments of `Judge`."""
        if self.model.training:
            self.rollouts += lengths.numel()
            self.generated_tokens += int(lengths.sum())
        return self.judge(rewards, lengths, cut_off, remember=self.model.training)

    def observe(self, sampled: Rollouts, metrics: dict[str, float] | None = None) -> None:
        """Log all that was sampled for a batch, dropped groups included."""
        self.record(sampled.metrics())
        for name, value in (metrics or {}).items():
            self.record({name: value}, replace=name == "greso/skipped_prompts")  # a count so far has no mean
        if self.model.training:
            self._batch_cost = sampled.total.numel()
            self.alarms.observe_rewards(sampled)
            self.alarms.observe(sampled)
        else:
            self._eval_batches.append(sampled)

    def advantages(self, inputs: dict[str, Any], entropy: Tensor) -> Tensor:
        """The rule's advantages for one of TRL's micro-batches. Its `row` indexes the flattened `rollouts`."""
        rollouts, rows, grpo = inputs["rollouts"][0], inputs["row"], inputs["advantages"]
        mask, groups = (
            inputs["completion_mask"] * inputs.get("tool_mask", 1),
            torch.tensor(rows) // rollouts.total.size(1),
        )
        judged = (
            rollouts.total.flatten()[rows],
            rollouts.total[groups],
            rollouts.right[groups],
            rollouts.signs.flatten()[rows],
        )
        batch = Responses(*(x.to(mask.device) for x in judged), grpo, entropy, mask, self.args)  # type: ignore[call-arg]
        advantages = checks.checked_advantages(self.rule, batch)
        per_token = advantages.view(len(mask), -1) * mask
        self._token_stats[self.model.training].add(
            ScoredBatch(
                rollouts.kinds[groups].to(mask.device),
                inputs["prompt_ids"],
                inputs["completion_ids"],
                mask,
                entropy,
                grpo,
                per_token,
            ),
            across_processes=functools.partial(self.accelerator.reduce, reduction="sum"),
        )
        return advantages

    def end_within_batch(self, rounds: Sequence[Rollouts]) -> None:
        """Log the rounds of a batch that the budget cut short. No update follows them."""
        if rounds:
            self.observe(Rollouts.join(rounds))
        if self.state.global_step == 0:
            self.alarms.no_update(self.rollouts)

    def _budget_spent(self) -> float:
        """A batch's rollouts are charged evenly to the updates that train on it."""
        if self.args.max_rollouts is None:
            return 0.0
        micro_steps = self.args.steps_per_generation * self.num_iterations
        return (
            self.rollouts - self._batch_cost * (-self.micro_steps % micro_steps) / micro_steps
        ) / self.args.max_rollouts

    def rollout_state(self) -> dict[str, Any]:
        """What a checkpoint needs beside TRL's own state."""
        counters = {"rollouts": self.rollouts, "generated_tokens": self.generated_tokens}
        return counters | {"rewards_seen": self.judge.seen} | (self.rounds.prompts.state_dict() if self.rounds else {})

    def restore_rollout_state(self, state: dict[str, Any]) -> None:
        """`state` may come from another method. From a stock `GRPOTrainer` it is empty."""
        args = self.args
        micro_steps = self.state.global_step * args.gradient_accumulation_steps
        batches = -(-micro_steps // (args.steps_per_generation * args.num_iterations))
        state = {"rollouts": batches * args.generation_batch_size, "generated_tokens": 0} | state
        self.rollouts, self.generated_tokens = state["rollouts"], state["generated_tokens"]
        self.judge.seen, self.is_resumed = state.get("rewards_seen", {}), True
        checks.warn_of_a_half_used_batch(args, self.state)
        if self.rounds:
            self.rounds.prompts.load_state_dict(state)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._eval_batches.clear()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._eval_batches:
            # Several processes fill their last batch with prompts that they have seen.
            size = len(dataloader.dataset) if isinstance(dataloader.dataset, Sized) else None
            joined = Rollouts.join(self._eval_batches).select(slice(size))
            # Judged again as a whole, since a later batch may have shown what the best reward is.
            self.evaluated = rollouts = self.judge(joined.rewards, joined.lengths, joined.cut_off, remember=False)
            self.alarms.observe_rewards(rollouts)
            graded = rollouts.right[~rollouts.correctness.isnan().all(dim=1)]
            for name, scores in problem_scores(graded.sum(dim=1).tolist(), graded.size(1)).items():
                output.metrics[f"{metric_key_prefix}_{name}"] = fmean(scores or [0.0])
        return output

    def sample_groups(self, dataset: Any) -> Rollouts:
        """Sample and judge a group for each prompt, as in evaluation. Nothing is logged."""
        args, group = self.args, self.num_generations_eval
        args.per_device_eval_batch_size = max(args.eval_batch_size // group, 1) * group
        self.evaluation_loop(self.get_eval_dataloader(dataset), description="Sampling", prediction_loss_only=True)
        self.forget_evaluation()
        self._token_stats.pop(False, None)
        assert self.evaluated is not None
        return self.evaluated

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.record(self._token_stats[self.model.training].pop_metrics(), replace=True)
        logs.update(rollouts=self.rollouts, generated_tokens=self.generated_tokens)
        super().log(logs, start_time)

    def token_samples(self) -> list[dict[str, Any]]:
        """Recent responses of each kind of group: their `kind`, `prompt`, `tokens`, `entropy` and `advantages`."""
        return self._token_stats[True].samples(self.text_tokenizer)
