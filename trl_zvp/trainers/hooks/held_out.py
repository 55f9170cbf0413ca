"""Score held-out problems during and after training."""

import hashlib
import math
from collections.abc import Iterable, Sized
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers.trainer_utils import EvalLoopOutput

from trl_zvp.data.images import has_images
from trl_zvp.data.overlap import data_digest, problem_keys
from trl_zvp.errors import warn
from trl_zvp.generation.cache import scoring_rows
from trl_zvp.generation.prompts import prompt_text
from trl_zvp.method.gains import ByProblem, Gain, by_problem
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import mean_scores
from trl_zvp.patching import patched
from trl_zvp.store.files import HELD_OUT, Record
from trl_zvp.trainers.checks import require_fitting_data
from trl_zvp.trainers.hooks.sampling import Example
from trl_zvp.trainers.hooks.training import TrainingHooks


class HeldOutHooks(TrainingHooks):
    """Samples as widely as `eval` does, and keeps each problem's score for the gain and for the report.

    Attributes:
        evaluated: The graded groups of the latest evaluation.
        stage: The name under which an evaluation before the first update is stored: "start", or "sft" after that stage.
    """

    evaluated: Rollouts | None = None
    stage = "start"

    @property
    def scoring_batch_size(self) -> int:
        """The responses that each process samples at once for a score. A step costs a GPU about the same for many."""
        args = self.args
        rows = max(args.eval_batch_size, args.generation_batch_size // self.accelerator.num_processes)
        # In these cases sampling can't hold rows back when the memory is full.
        if not (has_images(self.train_dataset) or self.is_sharded or self.rollout_func):
            rows = max(rows, scoring_rows(self.accelerator.device))
        return max(rows // self.num_generations_eval, 1) * self.num_generations_eval

    def get_eval_dataloader(self, eval_dataset: str | Dataset | IterableDataset | None = None) -> DataLoader:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        rows = self.scoring_batch_size
        if isinstance(data, Sized):  # several processes would fill a larger batch with repeats
            rows = min(rows, max(math.ceil(len(data) / self.accelerator.num_processes), 1) * self.num_generations_eval)
        with patched(self.args, per_device_eval_batch_size=rows, dataloader_drop_last=False):
            return super().get_eval_dataloader(eval_dataset)

    def _get_eval_sampler(self, eval_dataset: Dataset) -> list[int]:
        """TRL shuffles the rows. As a list, that order is the same in every evaluation, and can be read again."""
        return list(super()._get_eval_sampler(eval_dataset))

    def _get_per_token_logps_and_entropies(
        self, model: torch.nn.Module, *args: object, **kwargs: object
    ) -> tuple[Any, ...]:
        if not self.model.training and len(args) < 4:  # TRL would run the loss on all that was sampled at once
            kwargs["batch_size"] = kwargs.get("batch_size") or self.args.per_device_eval_batch_size
        return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)

    def evaluation_loop(
        self, dataloader: DataLoader, *args: object, metric_key_prefix: str = "eval", **kwargs: object
    ) -> EvalLoopOutput:
        data = dataloader.dataset
        if not self.is_in_train:
            require_fitting_data(self, "The data set", data)
        self.state.max_steps = self.state.max_steps or max(self.planned_updates, 1)  # a reward may divide by it
        self.tracker.pop_evaluation()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if (rollouts := self.tracker.pop_evaluation(data)) is None:
            return output
        self.evaluated = rollouts
        self.record(rollouts.metrics() | self._mean_rewards(rollouts), replace=True)
        binary = self.classifier.is_right_or_wrong(rollouts)
        scores = mean_scores(rollouts, binary)
        # One measure for the whole run, whether or not the reward proves right-or-wrong.
        means = rollouts.mean_rewards if self.args.zvp_reward_threshold is None else rollouts.pass_rates
        scores["score"] = means.nanmean().nan_to_num().item()
        if isinstance(data, Dataset):
            self._note_problems(data, rollouts, by_problem(rollouts, binary))
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in scores.items()})
        return output

    def sample_groups(self, dataset: Iterable[Example]) -> Rollouts:
        """Sample and judge a group for each row, in order. It computes no loss, and logs nothing."""
        # With no batch, this only prepares the model for its device and puts it in evaluation mode.
        self.evaluation_loop(DataLoader(Dataset.from_list([])), "Sampling", prediction_loss_only=True)
        require_fitting_data(self, "The data set", dataset)
        rows, args, processes = list(dataset), self.args, self.accelerator.num_processes
        step = self.scoring_batch_size // self.group_size * processes
        try:
            for start in tqdm(range(0, len(rows), step), "Sampling", disable=args.disable_tqdm or not args.should_log):
                some = rows[start : start + step]
                some += some[:1] * (-len(some) % processes)  # every process must get as many
                self.tracker.observe(self.roll_out(self.responses_to(some)), training=False)
        finally:
            self.forget_evaluation()
        self.evaluated = self.tracker.pop_evaluation(rows)
        assert self.evaluated is not None
        return self.evaluated

    # Each problem's score

    def _mean_rewards(self, rollouts: Rollouts) -> dict[str, float]:
        """Over all problems. TRL's mean of the batches' means gives those of a short last batch more weight."""
        means = rollouts.rewards.flatten(0, 1).nanmean(dim=0).tolist()
        named = zip(self.reward_func_names, means, strict=True)
        return {"reward": rollouts.total.nanmean().item()} | {f"rewards/{name}/mean": mean for name, mean in named}

    def gain_over_start(self) -> Gain | None:
        """The latest evaluation of `eval_dataset` beside one of the starting model, if there are both."""
        known = self.tracker.scores.sets.get(self._digest(self.held_out_sets[0]), {})
        if "start" not in known:
            return None
        if set(known["latest"].get("problems", ())) == {None}:
            warn("Every problem of eval_dataset is in train_dataset too, so none shows a gain.")
        return Gain.of(known["start"], known["latest"])

    def problem_ids(self, data: Dataset) -> list[int | None]:
        """For each row, the first row that is the same problem, or `None` if that problem is in the training data."""
        firsts: dict[str, int] = {}
        keys = enumerate(self._keys(data))
        return [None if key in self._training_keys else firsts.setdefault(key, row) for row, key in keys]

    def _keys(self, data: Dataset) -> list[str]:
        return problem_keys(data.with_format(None), whole_rows=bool(self.environment_factories or self.rollout_func))

    @cached_property
    def _training_keys(self) -> set[str]:
        return set(self._keys(self.train_dataset)) if isinstance(self.train_dataset, Dataset) else set()

    @property
    def held_out_sets(self) -> list[Dataset | IterableDataset | None]:
        """The first is the one that the gain and the report go by."""
        return list(self.eval_dataset.values()) if isinstance(self.eval_dataset, dict) else [self.eval_dataset]

    def _digest(self, data: Dataset | IterableDataset | None) -> str:
        if not isinstance(data, Dataset):
            return ""
        return data_digest(data) or hashlib.sha256("".join(self._keys(data)).encode()).hexdigest()[:16]

    @cached_property
    def _stages(self) -> dict[str, Record]:
        """Those that this trainer has scored on the main held-out data."""
        return {}

    def _note_problems(self, data: Dataset, rollouts: Rollouts, scores: ByProblem) -> None:
        digest, run = self._digest(data), Path(self.args.output_dir)
        stage = "final" if self.state.global_step else self.stage
        is_main = digest == self._digest(self.held_out_sets[0])
        data = data.select(self._get_eval_sampler(data)[:: self.num_generations_eval])  # in the order of the groups
        scores["problems"] = self.problem_ids(data)
        self.tracker.alarms.fall(self.tracker.scores.observe(digest, scores, is_start=stage == "start"))
        if not (is_main and self.args.should_save):
            return
        stored = HELD_OUT.get(run)
        if stage == "start":
            self._stages.clear()
        elif self.tracker.is_resumed and stored.get("digest") == digest:
            self._stages.update(stored["stages"] | self._stages)
        self._stages[stage] = {"update": self.state.global_step, **scores, "responses": self._typical(rollouts)}
        if stage == "start" and not self.is_in_train and "final" in stored.get("stages", ()):
            return  # a new trainer that only evaluates leaves a finished run's record alone
        about = {"digest": digest, "sampling": asdict(self.args.sampling)}
        rows = data.with_format(None).select_columns(list({"prompt", "solution"}.intersection(data.column_names)))[:]
        prompts = list(map(prompt_text, rows.get("prompt") or [""] * len(data)))
        solutions = list(map(str, rows["solution"])) if "solution" in rows else None
        HELD_OUT.write(run, about | {"prompts": prompts, "solutions": solutions, "stages": self._stages})

    def _typical(self, rollouts: Rollouts) -> list[str]:
        """For each problem, the response whose reward is nearest to its mean."""
        nearest = (rollouts.correctness - rollouts.mean_rewards[:, None]).abs().nan_to_num(math.inf).argmin(dim=1)
        return [self.response_text(group[index]) for group, index in zip(rollouts.episodes, nearest, strict=True)]
