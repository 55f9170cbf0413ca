"""Score held-out problems during and after training."""

import math
from collections.abc import Sized
from statistics import fmean
from typing import Any

from datasets import Dataset
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from trl_zvp.generation.cache import scoring_rows
from trl_zvp.method.gains import Gain
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import mean_scores, tally
from trl_zvp.patching import patched
from trl_zvp.trainers.data_checks import require_fitting_data
from trl_zvp.trainers.description import data_digest
from trl_zvp.trainers.hooks.training import TrainingHooks


class HeldOutHooks(TrainingHooks):
    """`evaluated` holds the graded groups of the latest evaluation."""

    evaluated: Rollouts | None = None

    @property
    def scoring_batch_size(self) -> int:
        """The responses that each process samples at once for a score. A step costs a GPU about the same for many."""
        args = self.args
        rows = max(args.eval_batch_size, args.generation_batch_size // self.accelerator.num_processes)
        # In these cases sampling can't hold rows back when the memory is full.
        has_images = {"image", "images"} & set(self.task.columns or ())
        if not (has_images or self.is_sharded or self.rollout_func):
            rows = max(rows, scoring_rows(self.accelerator.device))
        return max(rows // self.num_generations_eval, 1) * self.num_generations_eval

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        rows = self.scoring_batch_size
        if isinstance(data, Sized):  # several processes would fill a larger batch with repeats
            rows = min(rows, max(math.ceil(len(data) / self.accelerator.num_processes), 1) * self.num_generations_eval)
        with patched(self.args, per_device_eval_batch_size=rows):
            return super().get_eval_dataloader(eval_dataset)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not self.model.training and len(args) < 4:  # TRL would run the loss on all that was sampled at once
            kwargs["batch_size"] = kwargs.get("batch_size") or self.args.per_device_eval_batch_size
        return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        if not self.is_in_train:
            require_fitting_data(self, "The data set", dataloader.dataset)
        self.state.max_steps = self.state.max_steps or max(self.planned_updates, 1)  # a reward may divide by it
        self.tracker.pop_evaluation()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if (rollouts := self.tracker.pop_evaluation(dataloader.dataset)) is not None:
            self.evaluated = rollouts
            self.record(rollouts.metrics(), replace=True)  # of all problems, and not a mean over uneven batches
            scores = mean_scores(rollouts, self.classifier.is_right_or_wrong(rollouts))
            args = self.args
            if args.load_best_model_at_end or args.keep_best or str(args.metric_for_best_model).endswith("score"):
                # one measure for the whole run, whether or not the reward proves right-or-wrong
                by_reward = self.args.zvp_reward_threshold is None
                scores["score"] = fmean(tally(rollouts)["mean_rewards"] or [0]) if by_reward else rollouts.accuracy
            self.tracker.note_held_out(rollouts, data_digest(dataloader.dataset), self.state.global_step)
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in scores.items()})
        return output

    def gain_over_start(self) -> Gain | None:
        """The latest evaluation of `eval_dataset` beside one from before the first update, if there are both."""
        return self.tracker.scores.gain(data_digest(self.eval_dataset))

    def sample_groups(self, dataset: Any) -> Rollouts:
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
