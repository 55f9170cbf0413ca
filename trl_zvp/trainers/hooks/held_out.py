"""Score held-out problems during and after training."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from datasets import Dataset
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from trl_zvp.generation.batches import InBatches, Limits, rows_that_fit
from trl_zvp.method.gains import Gain
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import mean_scores, tally
from trl_zvp.trainers.data_checks import require_fitting_data
from trl_zvp.trainers.description import data_digest
from trl_zvp.trainers.hooks.training import TrainingHooks


class HeldOutHooks(TrainingHooks):
    """`evaluated` holds the graded groups of the latest evaluation."""

    evaluated: Rollouts | None = None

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
            if self.args.keep_best:  # one measure for the whole run, whether or not the reward proves right-or-wrong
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
                self.tracker.observe(self.roll_out(self.responses_to(some)), training=False)
        finally:
            self.generation = own
            self.forget_evaluation()
        self.evaluated = self.tracker.pop_evaluation(rows)
        assert self.evaluated is not None
        return self.evaluated
