"""Dynamic sampling (DAPO, arXiv 2503.14476): roll out until the batch holds only mixed groups."""

import inspect
import itertools
import math
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOTrainer
from trl.trainer.utils import nanstd

from trl_zvp.callbacks.budget import ScheduleFollowsBudget
from trl_zvp.config import DynamicSamplingConfig
from trl_zvp.errors import InputError, SamplingLimitError
from trl_zvp.groups import GroupKind
from trl_zvp.prompt_stream import PromptStream
from trl_zvp.rollouts import Rollouts
from trl_zvp.trainers.correctness import weighted_total
from trl_zvp.trainers.monitored import MonitoredGRPOTrainer, same_arguments_as_grpo
from trl_zvp.trainers.replay import Response, join_rows, take_row
from trl_zvp.trainers.resumable import BudgetSpent


class DynamicSamplingTrainer(MonitoredGRPOTrainer):
    """A drop-in for `GRPOTrainer` that drops tied groups and samples more prompts in their place.

    An epoch is GRPO's number of updates. The prompts come from a stream of their own, which passes over the data set
    as often as those updates need.
    """

    method = "ds"
    config_class: type[DynamicSamplingConfig] = DynamicSamplingConfig
    _name = "GRPO with dynamic sampling"
    _tag_names = ["trl", "grpo", "dynamic-sampling"]
    _paper = {"title": "DAPO: An Open-Source LLM Reinforcement Learning System at Scale", "id": "2503.14476"}

    @same_arguments_as_grpo
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_unsupported(inspect.signature(GRPOTrainer.__init__).bind(self, *args, **kwargs).arguments)
        super().__init__(*args, **kwargs)
        self._batch_prompts = self.args.generation_batch_size // self.num_generations
        self._replay: list[Response] | None = None  # the kept responses of all processes, while TRL scores them
        self._reset_rollout_state()
        if self.args.max_rollouts is not None:
            self.add_callback(ScheduleFollowsBudget(self._budget_spent))

    def _refuse_unsupported(self, arguments: dict[str, Any]) -> None:
        name, dataset, args = type(self).__name__, arguments.get("train_dataset"), arguments.get("args")
        for option in ("tools", "environment_factory"):
            if arguments.get(option):
                raise InputError(f"{name} doesn't support {option}. ZVPTrainer does.")
        if not isinstance(dataset, Dataset):
            raise InputError(f"{name} needs a train_dataset that it can index: a Dataset, not an IterableDataset.")
        if {"image", "images"} & set(dataset.column_names):
            raise InputError(f"{name} doesn't support images in train_dataset. ZVPTrainer does.")
        if args is not None and args.remove_unused_columns:
            raise InputError(f"{name} doesn't support remove_unused_columns=True. Drop the columns from the data set.")

    def _round_size(self, missing: int, so_far: list[Rollouts]) -> int:
        """Prompts wanted for the next round."""
        return self._batch_prompts

    def _next_prompt(self) -> int:
        return next(self._stream)

    def _note_round(self, rows: list[int], rollouts: Rollouts) -> None:
        """Called with each round's prompts and results."""

    def _note_batch(self, rollouts: Rollouts) -> None:
        """Called with the results of all rounds of a full batch."""

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        if self._mode == "eval":
            return super()._generate_and_score_completions(inputs)
        kept, rewards = self._fill_batch()
        self._replay = kept
        try:
            batch = super()._generate_and_score_completions([r.example for r in kept[self._this_process(len(inputs))]])
        finally:
            self._replay = None
        self._log_rewards_before_filtering(rewards)
        return batch

    def _fill_batch(self) -> tuple[list[Response], torch.Tensor]:
        """The responses of the first mixed groups, and the `(N, functions)` rewards of everything sampled."""
        self._rollouts_before_batch = self.rollouts
        group_size = self.num_generations
        rounds: list[Rollouts] = []
        responses: list[Response] = []
        missing = self._batch_prompts
        while missing > 0:
            size = self._affordable(self._round_size(missing, rounds))
            if size == 0:
                self._show_unfinished(rounds)
                raise BudgetSpent
            if len(rounds) == self.args.max_sampling_rounds:
                self._give_up(Rollouts.join(rounds))
            rows = [self._next_prompt() for _ in range(size)]
            responses += self._roll_out(rows)
            rounds.append(self._sampled)
            self._note_round(rows, self._sampled)
            missing -= self._sampled.count(GroupKind.MIXED)

        self._sampled = Rollouts.join(rounds)
        groups = (self._sampled.kinds == GroupKind.MIXED).nonzero().flatten()[: self._batch_prompts]
        self._trained = self._sampled.select(groups)
        self._note_batch(self._sampled)
        self._metrics["train"]["sampling/rounds"].append(len(rounds))
        kept = itertools.chain(*(responses[g * group_size : (g + 1) * group_size] for g in groups.tolist()))
        return list(kept), torch.tensor([response.rewards for response in responses])

    def _affordable(self, prompts: int) -> int:
        """Round up so that every process gets as many responses, and down to what the rollout budget has left."""
        processes = self.accelerator.num_processes
        unit = processes // math.gcd(processes, self.num_generations)
        units = math.ceil(prompts / unit)
        if self.args.max_rollouts is not None:
            units = min(units, max(self.args.max_rollouts - self.rollouts, 0) // (unit * self.num_generations))
        return units * unit

    def _roll_out(self, rows: list[int]) -> list[Response]:
        """Generate and grade a group for each row of the data set, shared among the processes as TRL shares a batch."""
        repeated = [row for row in rows for _ in range(self.num_generations)]
        local = self._this_process(len(repeated) // self.accelerator.num_processes)
        examples = [self.train_dataset[row] for row in repeated[local]]
        prompts = [example["prompt"] for example in examples]
        generated = super()._generate(prompts)

        _, completion_ids, _, completions, *_, extra_fields, _, _ = generated
        for index, example in enumerate(examples):
            example.update({k: v[index] if isinstance(v, list) else v for k, v in extra_fields.items()})
        rewards = super()._calculate_rewards(examples, prompts, completions, completion_ids)[local].tolist()
        cells = dict(self._pending_extra_logs)
        self._pending_extra_logs.clear()
        return gather_object(
            [
                Response(example, take_row(generated, i), rewards[i], {column: cells[column][i] for column in cells})
                for i, example in enumerate(examples)
            ]
        )

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        if self._replay is None:
            return super()._generate(prompts)
        return join_rows([response.generated for response in self._replay[self._this_process(len(prompts))]])

    def _calculate_rewards(
        self, inputs: list[Any], prompts: list[Any], completions: list[Any], completion_ids_list: list[list[int]]
    ) -> torch.Tensor:
        if self._replay is None:
            return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        local = self._replay[self._this_process(len(prompts))]
        for column in {column for response in self._replay for column in response.table_cells}:
            self._pending_extra_logs[column] = [response.table_cells.get(column) for response in local]
        return torch.tensor([response.rewards for response in self._replay], device=self.accelerator.device)

    def _log_rewards_before_filtering(self, rewards: torch.Tensor) -> None:
        """TRL has just logged the kept groups' rewards, which would show a curve of mixed groups only."""
        metrics = self._metrics["train"]
        series = {("reward", "reward_std"): weighted_total(rewards, self.reward_weights)}
        for name, column in zip(self.reward_func_names, rewards.T, strict=True):
            series[f"rewards/{name}/mean", f"rewards/{name}/std"] = column
        for (mean, std), values in series.items():
            metrics[mean][-1], metrics[std][-1] = values.nanmean().item(), nanstd(values).item()
        metrics["frac_reward_zero_std"][-1] = self._sampled.wasted.float().mean().item()

    def _show_unfinished(self, rounds: list[Rollouts]) -> None:
        """Log the rounds of a batch that the budget cut short. No update follows them."""
        if rounds:
            sampled = Rollouts.join(rounds)
            self.alarms.observe(sampled)
            for name, value in sampled.metrics().items():
                self._metrics["train"][name].append(value)
        if self.state.global_step == 0:
            self.alarms.no_update(self.rollouts)

    def _give_up(self, sampled: Rollouts) -> None:
        self._save_checkpoint(self.model_wrapped, trial=None)
        raise SamplingLimitError(
            f"After {self.args.max_sampling_rounds} rounds the batch has {sampled.count(GroupKind.MIXED)} of its "
            f"{self._batch_prompts} mixed groups: {sampled.tied_share:.1%} of {len(sampled)} groups tied "
            f"({sampled.share(GroupKind.ALL_RIGHT):.1%} all right, {sampled.share(GroupKind.ALL_WRONG):.1%} all "
            f"wrong) and {sampled.share(GroupKind.UNSCORED):.1%} had no rewards. The run is saved as "
            f"checkpoint-{self.state.global_step} in {self.args.output_dir}. Check the grader, use data that the "
            "model sometimes solves, or raise max_sampling_rounds."
        )

    def _budget_spent(self) -> float:
        """A batch's rollouts are charged evenly to the updates that train on it."""
        micro_steps = self.args.steps_per_generation * self.num_iterations
        used = ((self._step - 1) % micro_steps + 1) / micro_steps
        spent = self._rollouts_before_batch + used * (self.rollouts - self._rollouts_before_batch)
        return spent / self.args.max_rollouts

    def _reset_rollout_state(self) -> None:
        super()._reset_rollout_state()
        self._stream = PromptStream(len(self.train_dataset), self.args.seed, self.args.shuffle_dataset)

    def _rollout_state(self) -> dict[str, Any]:
        return {**super()._rollout_state(), "prompt_stream": self._stream.state_dict()}

    def _restore_rollout_state(self, state: dict[str, Any]) -> None:
        super()._restore_rollout_state(state)
        # From a trainer that drops nothing, go on after as many prompts as it has rolled out.
        epoch, position = divmod(self.rollouts // self.num_generations, self._stream.size)
        derived = {"size": self._stream.size, "epoch": epoch, "position": position}
        self._stream.load_state_dict(state.get("prompt_stream", derived))
