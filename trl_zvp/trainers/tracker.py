"""Track a trainer's rollouts: their count, their place in the data, and the alarms that they raise."""

from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

from datasets import Dataset, IterableDataset

from trl_zvp.callbacks.alarms import Alarms
from trl_zvp.callbacks.falls import HeldOutScores
from trl_zvp.choices import CHOICES, Method
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.method.classifier import GroupClassifier
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.sampling.rounds import Rounds


class RolloutTracker:
    """`rollouts` and `generated_tokens` count what was sampled for training, on all processes."""

    def __init__(
        self, method: Method, classifier: GroupClassifier, args: MonitoredGRPOConfig, data: Dataset | IterableDataset
    ) -> None:
        self._method, self._classifier, self._args = method, classifier, args
        self.alarms = Alarms(method, classifier, args)
        self.scores = HeldOutScores()
        self._held_out: list[Rollouts] = []
        self.start(data)

    def start(self, data: Dataset | IterableDataset) -> None:
        """Forget an earlier call of `train`."""
        self.rollouts = self.generated_tokens = self.epochs_done = self._batch_cost = 0
        self.is_resumed = self.has_sampled = False
        self._classifier.restart()
        self.rounds: Rounds | None = None
        if self._method.has_rounds:
            prompts = CHOICES["prompt_selection"][self._method.prompt_selection].code(data, self._args)
            self.rounds = Rounds(prompts, CHOICES["tied_groups"][self._method.tied_groups].code, self._args)

    def count(self, sampled: Rollouts) -> Rollouts:
        self.rollouts += sampled.lengths.numel()
        self.generated_tokens += int(sampled.lengths.sum())
        return sampled

    def observe(self, sampled: Rollouts, training: bool) -> None:
        """Take in all that was sampled for a batch, dropped groups included."""
        if training:
            self._batch_cost, self.has_sampled = sampled.total.numel(), True
            self.alarms.observe_rewards(sampled)
            self.alarms.observe(replace(sampled, episodes=()))  # it keeps many batches
        else:
            self._held_out.append(sampled)

    def pop_evaluation(self, data: object = None) -> Rollouts | None:
        """The groups of the evaluation on `data` that has just ended."""
        batches, self._held_out = self._held_out, []
        if not batches:
            return None
        # Several processes fill their last batch with prompts that they have seen.
        joined = Rollouts.join(batches).select(slice(len(data) if isinstance(data, Sized) else None))
        # Judged again as a whole, since a later batch may have shown what the best reward is.
        judged = self._classifier(joined.rewards, joined.lengths, joined.cut_off, remember=False)
        self.alarms.observe_rewards(judged)
        return replace(judged, episodes=joined.episodes)

    def end_within_batch(self, rounds: Sequence[Rollouts], updates: int) -> dict[str, float]:
        """The metrics of a batch that the budget cut short. No update follows it."""
        if rounds:
            self.observe(Rollouts.join(rounds), training=True)
        if updates == 0:
            self.alarms.no_update()
        return Rollouts.join(rounds).metrics() if rounds else {}

    def budget_spent(self, micro_steps: int) -> float:
        """The share of `max_rollouts`. A batch's rollouts are charged evenly to the updates that train on it."""
        if self._args.max_rollouts is None:
            return 0.0
        per_batch = self._args.steps_per_generation * self._args.num_iterations
        return (self.rollouts - self._batch_cost * (-micro_steps % per_batch) / per_batch) / self._args.max_rollouts

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs beside TRL's own state."""
        state = {"rollouts": self.rollouts, "generated_tokens": self.generated_tokens}
        scores = {"held_out": self.scores.sets, "rewards_seen": self._classifier.seen}
        prompts = self.rounds.prompts.state_dict() if self.rounds else {}
        return state | scores | prompts

    def restore(self, state: dict[str, Any], updates: int) -> None:
        """`state` may come from another method. From a stock `GRPOTrainer` it is empty."""
        state = {"rollouts": self._args.rollouts_in(updates), "generated_tokens": 0} | state
        self.rollouts, self.generated_tokens = state["rollouts"], state["generated_tokens"]
        self._classifier.restart(state.get("rewards_seen"))
        self.is_resumed = True
        self.scores.sets = state.get("held_out", {})
        if self.rounds:
            self.rounds.prompts.load_state_dict(state)
