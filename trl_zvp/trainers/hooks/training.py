"""From judged groups to an update."""

import logging
import math
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch.nn.parallel import DistributedDataParallel
from trl import GRPOTrainer
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import RepeatSampler, nanstd

from trl_zvp.callbacks.budget import Budget
from trl_zvp.errors import InputError, SamplingLimitError
from trl_zvp.generation import adapters
from trl_zvp.generation.prompts import Prompt
from trl_zvp.heads.forward import ScoringPath
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.patching import patched
from trl_zvp.sampling.rounds import BudgetSpent, Rounds
from trl_zvp.trainers import skipping
from trl_zvp.trainers.advantages import Advantages
from trl_zvp.trainers.dropout import drops_out
from trl_zvp.trainers.hooks.replay import as_generated
from trl_zvp.trainers.hooks.sampling import Examples, SamplingHooks
from trl_zvp.trainers.rebatching import Share, rebatch
from trl_zvp.trainers.skipping import Batch
from trl_zvp.trainers.tracker import RolloutTracker

logger = logging.getLogger(__name__)


class TrainingHooks(SamplingHooks):
    """Whoever builds it hands it these parts."""

    tracker: RolloutTracker
    budget: Budget
    advantages: Advantages
    path: ScoringPath
    model_wrapped: torch.nn.Module
    _buffered_inputs: Any

    @property
    def planned_updates(self) -> int:
        """The length of a call of `train`."""
        if self.args.max_steps > 0:
            return self.args.max_steps
        batches = len(self.train_dataset) * self.num_generations // self.args.generation_batch_size
        micro_steps = batches * self.args.steps_per_generation * self.num_iterations
        return math.ceil(self.args.num_train_epochs * math.ceil(micro_steps / self.args.gradient_accumulation_steps))

    def record(self, metrics: dict[str, float], replace: bool = False) -> None:
        """Add to the values that the next log entry averages."""
        lists = self._metrics["train" if self.model.training else "eval"]
        for name, value in metrics.items():
            lists[name] = [value] if replace else [*lists[name], value]

    def budget_spent(self) -> float:
        return self.tracker.budget_spent(self._step)

    def is_between_batches(self) -> bool:
        """Whether the next update begins by sampling."""
        return self._step % (self.args.steps_per_generation * self.num_iterations) == 0

    def forget_evaluation(self) -> None:
        self._metrics["eval"].clear()

    def forget_batch(self) -> None:
        """TRL would train on the rest of the last batch of an earlier `train` call."""
        self._step, self._buffered_inputs = 0, None

    def forget_preparation(self) -> None:
        """accelerate won't wrap a model in DDP once it has been evaluated, so each process would train alone."""
        is_wrapped = any(isinstance(module, DistributedDataParallel) for module in self.model_wrapped.modules())
        if self.accelerator.num_processes > 1 and not (is_wrapped or self.is_fsdp_enabled or self.is_deepspeed_enabled):
            self.model._is_accelerate_prepared, self.model_wrapped = False, self.model

    # Rollouts

    def _generate_and_score_completions(self, inputs: Examples) -> Batch:
        if not self.model.training:
            return self._score(inputs)
        if obstacle := skipping.obstacle(self, self._is_row_wise):
            if self._buffered_inputs is None:
                logger.info("No response is skipped, because %s.", obstacle)
            return self._marked(self._score(inputs), skips=False)

        # TRL takes the old log-probabilities before the advantages, which say whose are needed. So that call waits.
        old = skipping.OldLogProbs(self._get_per_token_logps_and_entropies, skipping.needs_old_at_once(self))
        batch = self._score(inputs, _get_per_token_logps_and_entropies=old.put_off)
        batch = self._marked(batch, skips=not any(gather_object([skipping.has_other_inputs(batch)])))
        if old.is_due:
            with torch.no_grad(), disable_gradient_checkpointing(self.model, self.args.gradient_checkpointing_kwargs):
                batch["old_per_token_logps"] = old.take(batch["runs"], self.accelerator.num_processes)
        return batch

    @property
    def _is_row_wise(self) -> bool:
        """A user's subclass may change the advantages later, or add a loss of its own."""
        own = {"compute_loss": GRPOTrainer} | dict.fromkeys(
            ["_compute_loss", "_prepare_inputs", "_generate_and_score_completions"], TrainingHooks
        )
        is_plain = all(getattr(type(self), name) is getattr(kind, name) for name, kind in own.items())
        return is_plain and self.advantages.row_wise

    def _marked(self, batch: Batch, skips: bool) -> Batch:
        """The batch, with whether each row `runs` through the model."""
        runs = self.advantages.may_be_nonzero(batch) if skips else [True] * len(batch["row"])
        self.record(skipping.metrics(gather_object(runs), batch["rollouts"][0]))
        return batch | {"runs": runs}

    def _score(self, inputs: Examples, **once_graded: object) -> Batch:
        """`once_graded` replaces attributes only then, since a rollout function or a reward may use them too."""
        rows = range(self.accelerator.process_index * len(inputs), (self.accelerator.process_index + 1) * len(inputs))
        if self.model.training and self.tracker.rounds:
            batch, sampled, trained = self._score_in_rounds(self.tracker.rounds, rows, once_graded)
        else:
            batch, trained = self._score_at_once(inputs, once_graded)
            sampled = trained
        self.record(sampled.metrics())
        self.tracker.observe(sampled, self.model.training)
        kinds = trained.kinds.repeat_interleave(trained.total.size(1)).tolist()
        self._logs["extra"]["group_kind"].extend(GroupKind(kind).label for kind in kinds)
        # Lists, which TRL shuffles and splits along with its tensors.
        return batch | {"row": list(rows), "rollouts": [trained] * len(rows)}

    def _score_at_once(self, inputs: Examples, once_graded: dict[str, object]) -> tuple[Batch, Rollouts]:
        generate, grade, judged = self._generate, self._calculate_rewards, []

        def sample(prompts: list[Prompt]) -> Any:
            generated = generate(prompts)
            judged.append(self._judged(inputs, prompts, generated, grade, whole=False))
            stack.enter_context(patched(self, **once_graded))
            return generated

        replaced = patched(self, _generate=sample, _calculate_rewards=lambda *_: self._flat_rewards(judged[0]))
        with replaced, ExitStack() as stack:
            batch = super()._generate_and_score_completions(inputs)
        return batch, self.tracker.count(judged[0]) if self.model.training else judged[0]

    def _score_in_rounds(
        self, rounds: Rounds, rows: range, once_graded: dict[str, object]
    ) -> tuple[Batch, Rollouts, Rollouts]:
        """Fill the batch, then let TRL score the kept episodes as if it had just generated and graded them."""
        try:
            sampled, groups, metrics = rounds.fill(
                lambda examples: self.tracker.count(self.roll_out(self.responses_to(examples))), self.tracker.rollouts
            )
        except SamplingLimitError:
            self._save_checkpoint(self.model_wrapped, trial=None)
            raise
        for name, value in metrics.items():
            self.record({name: value}, replace=name == "greso/skipped_prompts")  # a count so far has no mean
        trained = sampled.select(groups)
        kept = [episode for group in trained.episodes for episode in group]
        local = kept[rows.start : rows.stop]
        for column in {column for episode in kept for column in episode.logged}:
            self._pending_extra_logs[column] = [episode.logged.get(column) for episode in local]
        with patched(
            self,
            _generate=lambda _: as_generated(local),
            _calculate_rewards=lambda *_: self._flat_rewards(trained),
            environment_factories=None,  # their episodes are over, and must not be reset again
            environments=None,
            **once_graded,
        ):
            batch = super()._generate_and_score_completions([{"prompt": episode.prompt} for episode in local])

        # TRL has just logged the kept groups' rewards, which would show a curve of mixed groups only.
        logged, series = self._metrics["train"], {("reward", "reward_std"): sampled.total.flatten()}
        for name, column in zip(self.reward_func_names, sampled.rewards.flatten(0, 1).T, strict=True):
            series[f"rewards/{name}/mean", f"rewards/{name}/std"] = column
        for (mean, std), values in series.items():
            logged[mean][-1], logged[std][-1] = values.nanmean().item(), nanstd(values).item()
        logged["frac_reward_zero_std"][-1] = sampled.wasted.float().mean().item()
        return batch, sampled, trained

    def _flat_rewards(self, rollouts: Rollouts) -> torch.Tensor:
        """TRL leaves a response out of its group only if all of its rewards are missing."""
        rewards = rollouts.rewards.masked_fill(rollouts.total.isnan()[..., None], torch.nan)
        return rewards.flatten(0, 1).to(self.accelerator.device)

    # The update

    def training_step(self, *args: object, **kwargs: object) -> torch.Tensor:
        with adapters.input_casts(self.model, enabled=not self.accelerator.native_amp):
            return super().training_step(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Examples) -> Batch:
        before = self._buffered_inputs
        with adapters.input_casts(self.model, enabled=True):  # `generate` runs outside autocast
            inputs = super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is before:
            return inputs
        # Dropout's masks follow the order of the tokens. Where a new cut gains next to nothing, a seed keeps its run.
        gains = self.accelerator.num_processes > 1 or not all(all(batch["runs"]) for batch in self._buffered_inputs)
        by_tokens = self._is_row_wise and (gains or not drops_out(self.model))
        self._buffered_inputs = rebatch(self._buffered_inputs, self.args, self.path.packed, by_tokens)
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def prediction_step(
        self, model: torch.nn.Module, inputs: Examples, *args: object, **kwargs: object
    ) -> tuple[Any, ...]:
        if self.args.eval_with_loss:
            return super().prediction_step(model, inputs, *args, **kwargs)
        self._prepare_inputs(inputs)
        return None, None, None

    def _compute_loss(self, model: torch.nn.Module, inputs: Batch) -> torch.Tensor:
        share: Share | None = inputs.get("share")
        if share is None:
            return self._shaped_loss(model, inputs)
        if any(share.rows):
            with patched(self.accelerator, **share.collectives(self.accelerator)):
                return self._shaped_loss(model, inputs) * share.weight
        # No process has a row. A step's last backward pass still runs: it joins the processes' gradients, and leaves
        # zeros where the optimiser would pass over `None`. DeepSpeed counts on every one.
        if not (self.accelerator.sync_gradients or self.is_deepspeed_enabled):
            return torch.zeros((), device=self.accelerator.device, requires_grad=True)
        with patched(self, _metrics={"train": defaultdict(list)}):  # TRL would log a mean over no token as 0
            return self._shaped_loss(model, inputs)

    def _shaped_loss(self, model: torch.nn.Module, inputs: Batch) -> torch.Tensor:
        # A copy, as TRL uses buffered inputs again. The advantages enter it after the forward pass, so a TRL that read
        # them sooner would fail instead of silently training plain GRPO.
        batch, score = dict(inputs), self._get_per_token_logps_and_entropies
        del batch["advantages"]

        def score_and_weigh(model: torch.nn.Module, *args: object, **kwargs: object) -> tuple[Any, ...]:
            outputs = score(model, *args, **kwargs)
            if "advantages" not in batch:
                batch["advantages"] = self.advantages(inputs, outputs[1].detach(), self.model.training)
            return outputs

        with patched(self, _get_per_token_logps_and_entropies=score_and_weigh):
            return super()._compute_loss(model, batch)

    def _get_per_token_logps_and_entropies(
        self, model: torch.nn.Module, *args: object, **kwargs: object
    ) -> tuple[Any, ...]:
        bound = self.path.bind(model, with_entropy=bool(kwargs.get("compute_entropy", len(args) > 4)))
        return super()._get_per_token_logps_and_entropies(bound, *args, **kwargs)

    # Epochs

    def _get_train_sampler(self, dataset: Dataset | None = None) -> RepeatSampler:
        sampler = super()._get_train_sampler(dataset)
        if len(sampler) == 0:
            raise InputError(
                f"The training set has {len(self.train_dataset)} prompts, but one rollout batch takes "
                f"{self.args.generation_batch_size // self.num_generations}. Add data, or lower the batch size."
            )
        # TRL's sampler draws one order an epoch and has no set_epoch: a resumed run would repeat the first order.
        for _ in range(self.tracker.epochs_done):
            next(iter(sampler))
        return sampler

    def _run_epoch(self, *args: object, **kwargs: object) -> None:
        # Resumed at its last step, the Trainer would take one more.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        try:
            super()._run_epoch(*args, **kwargs)
        except BudgetSpent as spent:
            self.record(self.tracker.end_within_batch(spent.args, self.state.global_step))
            self.model.zero_grad()
            self.control.should_training_stop = True
            if self.args.save_strategy != "no":
                self._save_checkpoint(self.model_wrapped, trial=None)
