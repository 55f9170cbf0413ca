"""GRPO with this package's fast head, group metrics and alarms. The other trainers build on it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sized
from statistics import fmean
from typing import Any, TypeVar

import torch
from trl import GRPOConfig, GRPOTrainer

from trl_zvp import hub
from trl_zvp.callbacks.alarms import Alarms
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.groups import GroupKind
from trl_zvp.metrics import problem_scores
from trl_zvp.rollouts import Rollouts
from trl_zvp.trainers.correctness import find_correctness_column, weighted_total
from trl_zvp.trainers.publishing import PublishingTrainer
from trl_zvp.trainers.resumable import ResumableTrainer
from trl_zvp.trainers.token_stats import ScoredBatch, TokenStats
from trl_zvp.trainers.tuned import TunedTrainer

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def same_arguments_as_grpo(constructor: Constructor) -> Constructor:
    """Give a constructor that forwards its arguments the signature of TRL's, whichever version is installed."""
    functools.update_wrapper(constructor, GRPOTrainer.__init__, assigned=())
    return constructor


class MonitoredGRPOTrainer(PublishingTrainer, ResumableTrainer, TunedTrainer):
    """Trains exactly as `GRPOTrainer` does, and logs what `ZVPTrainer` logs. Takes `GRPOTrainer`'s arguments.

    Attributes:
        entropy_backend: The head in use, `"liger"` or `"trl"`.
        evaluated: The graded groups of the latest evaluation.
        rollouts: Responses sampled for training so far, on all processes.
        alarms: `alarms.fired` maps each alarm that has fired to the number of updates before it.
    """

    method = "grpo"
    config_class: type[MonitoredGRPOConfig] = MonitoredGRPOConfig

    @same_arguments_as_grpo
    def __init__(
        self, model: Any, reward_funcs: Any = None, args: GRPOConfig | None = None, *rest: Any, **kwargs: Any
    ) -> None:
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = self.config_class(f"{name.rstrip('/').split('/')[-1]}-{self._name}")
        args = self.config_class.adopt(args)
        args.validate()
        args.apply_rollout_budget()
        if args.push_to_hub:
            hub.require_token(args.hub_token)
        super().__init__(model, reward_funcs, args, *rest, **kwargs)

        self._correctness_column = find_correctness_column(self.reward_func_names, args.zvp_correctness_reward)
        self.alarms = self._make_alarms()
        self.add_callback(self.alarms)
        self._token_stats: dict[str, TokenStats] = defaultdict(TokenStats)
        self.evaluated: Rollouts | None = None
        self._eval_batches: list[Rollouts] = []
        self._tool_masks: list[list[int]] | None = None
        self._awaiting_entropy: tuple[dict[str, Any], torch.Tensor] | None = None

    def _make_alarms(self) -> Alarms:
        return Alarms(shaping=False, rewards_stopping=False)

    def _shaped_term(self, entropy: torch.Tensor, mask: torch.Tensor, signs: torch.Tensor) -> torch.Tensor | None:
        """The `(B, T)` term to add to TRL's advantage, if any."""
        return None

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _this_process(self, rows: int) -> slice:
        """This process's part of a gathered batch, of which each process holds `rows`."""
        return slice(self.accelerator.process_index * rows, (self.accelerator.process_index + 1) * rows)

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        generated = super()._generate(prompts)
        self._tool_masks = generated[2]
        return generated

    def _calculate_rewards(
        self, inputs: list[Any], prompts: list[Any], completions: list[Any], completion_ids_list: list[list[int]]
    ) -> torch.Tensor:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        # The two differ where a subclass drops groups: one is logged, the other reaches the loss.
        self._sampled = self._trained = self._judge(rewards.cpu(), completion_ids_list)
        if self._mode == "train":
            self.rollouts += len(rewards)
            self.generated_tokens += int(self._sampled.lengths.sum())
        return rewards

    def _judge(self, rewards: torch.Tensor, completion_ids: list[list[int]]) -> Rollouts:
        """Group the gathered `(N, functions)` rewards. A group may span processes, so lengths are gathered too."""
        endings = {*self.eos_token_ids, self._tokenizer.pad_token_id}
        generated = map(len, completion_ids) if self._tool_masks is None else map(sum, self._tool_masks)
        local = [(length, ids[-1] not in endings) for length, ids in zip(generated, completion_ids, strict=True)]
        lengths, cut_off = self.accelerator.gather(torch.tensor(local, device=self.accelerator.device)).cpu().T
        total = weighted_total(rewards, self.reward_weights)
        correctness = total if self._correctness_column is None else rewards[:, self._correctness_column]
        shape = (-1, self.num_generations if self._mode == "train" else self.num_generations_eval)
        return Rollouts(
            correctness=correctness.reshape(shape),
            total=total.reshape(shape),
            lengths=lengths.reshape(shape),
            trained_lengths=(lengths * (1 - cut_off) if self.mask_truncated_completions else lengths).reshape(shape),
            cut_off=cut_off.bool().reshape(shape),
            threshold=self.args.zvp_reward_threshold,
        )

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        for name, value in self._sampled.metrics().items():
            self._metrics[self._mode][name].append(value)
        if self._mode == "train":
            self.alarms.observe(self._sampled)
        else:
            self._eval_batches.append(self._sampled)

        signs = self._trained.signs
        kinds = self._trained.kinds[:, None].expand_as(signs).flatten()
        self._logs["extra"]["group_kind"].extend(GroupKind(kind).label for kind in kinds.tolist())
        # Only (B,) tensors: TRL shuffles and splits every key, but trims only the (B, T) keys that it knows.
        local = self._this_process(len(batch["advantages"]))
        batch["group_kinds"] = kinds[local].to(self.accelerator.device)
        batch["group_signs"] = signs.flatten()[local].to(self.accelerator.device)
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        # A copy, as TRL uses buffered inputs again. The advantages return to it after the forward pass, so a TRL that
        # read them sooner would fail instead of silently training plain GRPO.
        batch = dict(inputs)
        self._awaiting_entropy = (batch, batch.pop("advantages"))
        try:
            return super()._compute_loss(model, batch)
        finally:
            self._awaiting_entropy = None

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        outputs = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        if self._awaiting_entropy is not None:
            (batch, grpo), self._awaiting_entropy = self._awaiting_entropy, None
            entropy = outputs[1].detach()
            mask = batch["completion_mask"] * batch.get("tool_mask", 1)
            shaped = self._shaped_term(entropy, mask, batch["group_signs"])
            batch["advantages"] = grpo if shaped is None else grpo[:, None] + shaped
            shaped = torch.zeros_like(entropy) if shaped is None else shaped
            self._token_stats[self._mode].add(
                ScoredBatch(batch["group_kinds"], batch["completion_ids"], mask, entropy, grpo, shaped),
                across_processes=functools.partial(self.accelerator.reduce, reduction="sum"),
            )
        return outputs

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._eval_batches.clear()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._eval_batches:
            # Several processes fill their last batch with prompts that they have seen.
            size = len(dataloader.dataset) if isinstance(dataloader.dataset, Sized) else None
            self.evaluated = rollouts = Rollouts.join(self._eval_batches).select(slice(size))
            graded = rollouts.right[~rollouts.correctness.isnan().all(dim=1)]
            for name, scores in problem_scores(graded.sum(dim=1).tolist(), graded.size(1)).items():
                output.metrics[f"{metric_key_prefix}_{name}"] = fmean(scores or [0.0])
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        counters = {"rollouts": self.rollouts, "generated_tokens": self.generated_tokens}
        for name, value in self._token_stats[self._mode].pop_metrics().items():
            self._metrics[self._mode][name] = [value]
        logs.update(counters)
        super().log(logs, start_time)
