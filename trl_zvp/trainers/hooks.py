"""The only file that knows the private methods of TRL's and transformers' trainers.

Each override hands the work to a public method of `ComposedTrainer` or to a part that it holds.
tests/trainers/test_private_names.py lists every name that is relied on here.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from trl import GRPOTrainer
from trl.trainer.utils import is_async_callable, nanstd

from trl_zvp.errors import InputError, SamplingLimitError
from trl_zvp.grading.calls import checked
from trl_zvp.grading.extract import opens_think
from trl_zvp.heads import adapters
from trl_zvp.heads.live_rows import live_rows_only
from trl_zvp.heads.micro_batches import regroup
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.sampling.rounds import BudgetSpent
from trl_zvp.store.files import ROLLOUT_STATE
from trl_zvp.store.writing import naming_a_full_disk
from trl_zvp.trainers.replay import Response, join_rows, take_row


@contextmanager
def _answering(trainer: Any, **methods: Any) -> Iterator[None]:
    """Answer TRL's calls of its own methods for the length of one call of ours, so that values stay local to that."""
    own = {name: vars(trainer)[name] for name in methods if name in vars(trainer)}
    vars(trainer).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(trainer, name)
        vars(trainer).update(own)


class Hooks(GRPOTrainer):
    """Stands between `GRPOTrainer` and `ComposedTrainer`."""

    _buffered_inputs: Any

    def name_method(self, name: str, paper: dict[str, str] | None, tags: list[str]) -> None:
        """Set what TRL's model card says of the method."""
        self._name, self._paper, self._tag_names = name, paper or GRPOTrainer._paper, tags

    def record(self, metrics: dict[str, float], replace: bool = False) -> None:
        """Add to the values that the next log entry averages."""
        lists = self._metrics["train" if self.model.training else "eval"]
        for name, value in metrics.items():
            lists[name] = [value] if replace else [*lists[name], value]

    @property
    def text_tokenizer(self) -> Any:
        return self._tokenizer

    @property
    def micro_steps(self) -> int:
        return self._step

    def forget_evaluation(self) -> None:
        self._metrics["eval"].clear()

    def forget_batch(self) -> None:
        """TRL would train on the rest of the last batch of an earlier `train` call."""
        self._step, self._buffered_inputs = 0, None

    # Rollouts

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        score = super()._generate_and_score_completions
        rows = range(self.accelerator.process_index * len(inputs), (self.accelerator.process_index + 1) * len(inputs))
        if self.model.training and self.rounds is not None:
            batch, trained = self._score_in_rounds(score, rows)
        else:
            batch, trained, *_ = self._judging(lambda: score(inputs))
            self.observe(trained)
        kinds = trained.kinds.repeat_interleave(trained.total.size(1)).tolist()
        self._logs["extra"]["group_kind"].extend(GroupKind(kind).label for kind in kinds)
        # Lists, which TRL shuffles and splits along with its tensors.
        return batch | {"row": list(rows), "rollouts": [trained] * len(rows)}

    def _judging(self, call: Callable[[], Any]) -> tuple[Any, Rollouts, tuple[Any, ...], torch.Tensor]:
        """Run `call`, and judge what it generates and grades. Also gives TRL's output of both, as it was."""
        generate, grade, seen = self._generate, self._calculate_rewards, {}

        def generate_and_keep(prompts: list[Any]) -> Any:
            seen["generated"] = generate(prompts)
            return seen["generated"]

        def grade_and_keep(examples: list[dict[str, Any]], *arguments: Any) -> torch.Tensor:
            examples = self._noting_open_thoughts(examples, *seen["generated"][:2])
            named = zip(self.reward_funcs, self.reward_func_names, strict=True)
            functions = [
                f if isinstance(f, torch.nn.Module) else checked(f, name, is_async_callable(f)) for f, name in named
            ]
            with _answering(self, reward_funcs=functions):
                seen["rewards"] = grade(examples, *arguments)
            return seen["rewards"]

        with _answering(self, _generate=generate_and_keep, _calculate_rewards=grade_and_keep):
            result = call()
        _, responses, tool_masks, *_ = seen["generated"]
        endings = {*self.eos_token_ids, self._tokenizer.pad_token_id}
        for owner in (self, self.model):  # TRL's list lacks an end token that `generation_kwargs` gives
            own = getattr(getattr(owner, "generation_config", None), "eos_token_id", None)
            endings.update(own if isinstance(own, list) else [own])
        lengths = map(len, responses) if tool_masks is None else map(sum, tool_masks)
        local = [(length, ids[-1] not in endings) for length, ids in zip(lengths, responses, strict=True)]
        # A group may span processes. TRL has gathered the rewards.
        shape = (-1, self.num_generations if self.model.training else self.num_generations_eval)
        facts = self.accelerator.gather(torch.tensor(local, device=self.accelerator.device)).cpu().unflatten(0, shape)
        rollouts = self.take_in(seen["rewards"].cpu().unflatten(0, shape), facts[..., 0], facts[..., 1].bool())
        return result, rollouts, seen["generated"], seen["rewards"]

    def _noting_open_thoughts(self, examples: list[Any], prompts: list[Any], responses: list[Any]) -> list[Any]:
        """Tell `math_reward` of a `<think>` that the chat template opened, which its other arguments don't show."""
        opening = {ids: opens_think(self._tokenizer.decode(list(ids))) for ids in set(map(tuple, prompts))}
        if not any(opening.values()):
            return examples
        return [
            example | {"prompt_opens_think": opening[tuple(p)] and "</think>" not in self._tokenizer.decode(r)}
            for example, p, r in zip(examples, prompts, responses, strict=True)
        ]

    def _score_in_rounds(self, score: Callable[..., Any], rows: range) -> tuple[dict[str, Any], Rollouts]:
        """Fill the batch, then let TRL score the kept responses as if it had just generated and graded them."""
        responses: list[Response] = []

        def roll_out(prompts: list[int]) -> Rollouts:
            rollouts, new = self._roll_out(prompts)
            responses.extend(new)
            return rollouts

        try:
            sampled, groups, metrics = self.rounds.fill(roll_out, self.rollouts)
        except SamplingLimitError:
            self._save_checkpoint(self.model_wrapped, trial=None)
            raise
        self.observe(sampled, metrics)
        size = self.num_generations
        kept = [response for group in groups.tolist() for response in responses[group * size : (group + 1) * size]]
        local = kept[rows.start : rows.stop]
        for column in {column for response in kept for column in response.table_cells}:
            self._pending_extra_logs[column] = [response.table_cells.get(column) for response in local]
        with _answering(
            self,
            _generate=lambda _: join_rows([response.generated for response in local]),
            _calculate_rewards=lambda *_: torch.tensor([r.rewards for r in kept], device=self.accelerator.device),
        ):
            batch = score([response.example for response in local])

        # TRL has just logged the kept groups' rewards, which would show a curve of mixed groups only.
        logged, series = self._metrics["train"], {("reward", "reward_std"): sampled.total.flatten()}
        for name, column in zip(self.reward_func_names, torch.tensor([r.rewards for r in responses]).T, strict=True):
            series[f"rewards/{name}/mean", f"rewards/{name}/std"] = column
        for (mean, std), values in series.items():
            logged[mean][-1], logged[std][-1] = values.nanmean().item(), nanstd(values).item()
        logged["frac_reward_zero_std"][-1] = sampled.wasted.float().mean().item()
        return batch, sampled.select(groups)

    def _roll_out(self, rows: list[int]) -> tuple[Rollouts, list[Response]]:
        """Generate and grade a group for each row of the data set, shared among the processes as TRL shares a batch."""
        shares = torch.tensor(rows).repeat_interleave(self.num_generations).view(self.accelerator.num_processes, -1)
        examples = [self.train_dataset[row] for row in shares[self.accelerator.process_index].tolist()]
        prompts = [example["prompt"] for example in examples]

        def generate_and_grade() -> None:
            _, completion_ids, _, completions, *_, extra_fields, _, _ = self._generate(prompts)
            for index, example in enumerate(examples):
                example.update({k: v[index] if isinstance(v, list) else v for k, v in extra_fields.items()})
            self._calculate_rewards(examples, prompts, completions, completion_ids)

        _, rollouts, generated, rewards = self._judging(generate_and_grade)
        rewards = rewards.unflatten(0, shares.shape)[self.accelerator.process_index].tolist()
        cells = dict(self._pending_extra_logs)
        self._pending_extra_logs.clear()
        responses = [
            Response(example, take_row(generated, i), rewards[i], {column: cells[column][i] for column in cells})
            for i, example in enumerate(examples)
        ]
        return rollouts, gather_object(responses)

    def _generate_single_turn(self, prompt_ids: Any, images: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as savings:
            if self.args.use_transformers_continuous_batching:  # TRL leaves the model in training mode after it
                savings.callback(self.model.train, self.model.training)
            if not (self.use_vllm or self.args.use_transformers_continuous_batching):
                if self.args.merge_adapter_for_sampling and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
                    savings.enter_context(adapters.merged(self.model))
                if self.path.packed and not images:
                    savings.enter_context(live_rows_only(self.bare_model, self.generation_config))
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)

    # The update

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with adapters.input_casts(self.model, enabled=not self.accelerator.native_amp):
            return super().training_step(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        before = self._buffered_inputs
        with adapters.input_casts(self.model, enabled=True):  # `generate` runs outside autocast
            inputs = super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is before or not self.path.packed:
            return inputs
        self._buffered_inputs = regroup(self._buffered_inputs, self.args)
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        # A copy, as TRL uses buffered inputs again. The advantages enter it after the forward pass, so a TRL that read
        # them sooner would fail instead of silently training plain GRPO.
        batch, score = dict(inputs), self._get_per_token_logps_and_entropies
        del batch["advantages"]

        def score_and_weigh(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            outputs = score(*args, **kwargs)
            if "advantages" not in batch:
                batch["advantages"] = self.advantages(inputs, outputs[1].detach())
            return outputs

        with _answering(self, _get_per_token_logps_and_entropies=score_and_weigh):
            return super()._compute_loss(model, batch)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound = self.path.bind(model, with_entropy=kwargs.get("compute_entropy", len(args) > 4))
        return super()._get_per_token_logps_and_entropies(bound, *args, **kwargs)

    # Epochs and checkpoints

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(dataset)
        if len(sampler) == 0:
            raise InputError(
                f"The training set has {len(self.train_dataset)} prompts, but one rollout batch takes "
                f"{self.args.generation_batch_size // self.num_generations}. Add data, or lower the batch size."
            )
        # TRL's sampler draws one order an epoch and has no set_epoch: a resumed run would repeat the first order.
        for _ in range(self.epochs_done):
            next(iter(sampler))
        return sampler

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed at its last step, the Trainer would take one more.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        try:
            super()._run_epoch(*args, **kwargs)
        except BudgetSpent as spent:
            self.end_within_batch(spent.args)
            self.model.zero_grad()
            self.control.should_training_stop = True
            if self.args.save_strategy != "no":
                self._save_checkpoint(self.model_wrapped, trial=None)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with naming_a_full_disk(output_dir or self.args.output_dir):
            self.prepare_folder(Path(output_dir or self.args.output_dir))
            super()._save(output_dir, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with naming_a_full_disk(self.args.output_dir):
            self.write_run_record()
            super()._save_checkpoint(model, trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self.push_checkpoint(Path(checkpoint_folder))

    def finish_uploads(self) -> None:
        self._finish_current_push()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            ROLLOUT_STATE.write(Path(output_dir), self.rollout_state())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            folder = Path(checkpoint)
            self.restore_rollout_state(ROLLOUT_STATE.read(folder) if ROLLOUT_STATE.exists(folder) else {})
