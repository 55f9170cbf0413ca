"""Warn once about each sign that a run is going wrong."""

import warnings
from collections import Counter, deque
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_zvp.callbacks.falls import RewardFall
from trl_zvp.callbacks.reward_alarms import about_the_total, how_to_set, may_say_right, reward_faults
from trl_zvp.choices import CHOICES, Method
from trl_zvp.errors import ZVPWarning
from trl_zvp.method.classifier import GroupClassifier
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts

# Groups needed before something that never happened counts as a fault, and before a short run is judged at its end.
EVIDENCE, LEAST_EVIDENCE = 32, 4
# Lengths are compared over this many groups, or over half as many once most responses end at once. One update can be
# enough for a collapse, so that case can't wait.
LENGTH_WINDOW = 8
DWARFING_RATIO = 2.0


class Alarms(TrainerCallback):
    """Sees every rollout batch, whatever `logging_steps` is."""

    def __init__(self, method: Method, classifier: GroupClassifier, args: Any) -> None:
        is_zvp, is_own = method.advantage_rule == "zvp", method.advantage_rule not in CHOICES["advantage_rule"]
        self.shaping = is_zvp and args.zvp_alpha * (args.zvp_positive_weight + args.zvp_negative_weight) > 0
        self._is_own = is_own
        self._is_zvp = is_zvp
        self.fired: dict[str, int] = {}  # alarm: the number of updates before it fired
        self._classifier, self._updates, self._speaks = classifier, 0, args.process_index == 0
        # GRESO skips more and more of the easy prompts, so its reward may fall while the model improves.
        self._args, self._reward = args, RewardFall() if method.prompt_selection == "in_turn" else None
        self._kinds: Counter[int] = Counter()
        self._right = 0
        self._recent: deque[Rollouts] = deque(maxlen=EVIDENCE)
        self._start: list[Rollouts] = []
        self._sizes: dict[str, deque[float]] = {name: deque(maxlen=4) for name in ("grpo_abs", "shaped_abs")}
        if not classifier.columns and self._speaks:
            warnings.warn(about_the_total(classifier.names, args), ZVPWarning, stacklevel=3)

    @property
    def rewards_stopping(self) -> bool:
        """Whether the rule may spare a wrong response that ends at once."""
        papers_formula = (self._args.zvp_shaping, self._args.zvp_entropy_peak) == ("asymmetric", "response")
        return self._is_own or (self.shaping and self._args.zvp_negative_weight > 0 and papers_formula)

    def observe_rewards(self, rollouts: Rollouts) -> None:
        """Take in a batch from training or evaluation."""
        for name, message in reward_faults(
            rollouts, [value for pair in self._classifier.seen.values() for value in pair], self._args
        ):
            self._fire(name, message)

    def observe(self, rollouts: Rollouts) -> None:
        """Take in a batch of training rollouts."""
        self._recent.append(rollouts)
        self._kinds.update(rollouts.kinds.tolist())
        self._right += int(rollouts.right.sum())
        self.fall(self._reward.observe(rollouts) if self._reward else None)
        if self.rewards_stopping and not rollouts.guarded and (at_risk := int(rollouts.at_risk.sum())):
            self._fire(
                "collapse",
                f"The next update may teach the model to give up: {at_risk} of this batch's {len(rollouts)} groups are "
                "all wrong and hold a response that ends at once, which the paper's formula spares while it penalises "
                f"the longer ones. {self._cure}",
            )
        if sum(map(len, self._start)) < LENGTH_WINDOW // 2:
            self._start.append(rollouts)
        else:
            self._check_collapse(Rollouts.join(self._start), self._latest(LENGTH_WINDOW))
        if (latest := self._latest(LENGTH_WINDOW // 2)).ended_at_once_share > 0.5:
            self._check_collapse(self._start[0], latest)
        if self._kinds.total() >= EVIDENCE:
            self._check_groups()

    def fall(self, what: str | None) -> None:
        """Report that the model is getting worse, if `what` says how."""
        if what:
            rate = self._args.learning_rate
            self._fire(
                "fell",
                f"{what}. The usual cause is too high a learning rate. It is {rate:g}: restart with "
                f"learning_rate={rate / 3:.1g} or lower, or let `trl-zvp tune` find one.",
            )

    @property
    def _cure(self) -> str:
        if not self._is_zvp:
            return "Restart with a rule that doesn't favour short wrong responses."
        return "Restart with the running peak. " + how_to_set("zvp_entropy_peak='running'", self._args)

    def no_update(self, rollouts: int) -> None:
        """Report that the rollout budget ended before the first update."""
        self._fire(
            "no_update",
            f"The budget of {rollouts} rollouts ran out before one batch of mixed groups was found, so the model is "
            "unchanged. Raise max_rollouts, or use data that the model sometimes solves.",
        )

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._updates = state.global_step

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        for name, sizes in self._sizes.items():
            if (size := logs.get(f"advantage/{name}")) is not None:
                sizes.append(size)
        grpo, shaped = (sum(sizes) / max(len(sizes), 1) for sizes in self._sizes.values())
        if 0 < DWARFING_RATIO * grpo < shaped:
            self._fire(
                "shaping_dominates",
                f"The shaped term ({shaped:.3g} a token) dwarfs GRPO's advantage ({grpo:.3g}), so tied groups drown "
                "out the groups that tell right from wrong. The likely cause is a large zvp_alpha, or small unscaled "
                f"rewards. {how_to_set(f'zvp_alpha={args.zvp_alpha * grpo / shaped / 2:.1g}', args)}"
                + " Or set scale_rewards='group'."
                * (args.scale_rewards != "group"),
            )

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._kinds.total() >= LEAST_EVIDENCE:
            self._check_groups()

    def _latest(self, groups: int) -> Rollouts:
        """The fewest latest batches that hold this many groups."""
        batches: list[Rollouts] = []
        for batch in reversed(self._recent):
            batches.append(batch)
            if sum(map(len, batches)) >= groups:
                break
        return Rollouts.join(batches)

    def _check_groups(self) -> None:
        groups, mixed, unscored = self._kinds.total(), self._kinds[GroupKind.MIXED], self._kinds[GroupKind.UNSCORED]
        args, chosen = self._args, [self._classifier.names[column] for column in self._classifier.columns]
        if groups / 4 <= unscored < groups and not set(may_say_right(self._classifier.names)) - set(chosen):
            share = f"{unscored / groups:.0%} of the groups"
            self._fire(
                "unscored", f"{share} get None from {chosen}, so they are never shaped. Check their gold answers."
            )
        elif groups / 4 <= unscored < groups:
            self._fire(
                "unscored",
                f"{unscored / groups:.0%} of the groups have no correctness reward, so they are never shaped. If each "
                f"task has a reward of its own, list those among {self._classifier.names}. "
                + how_to_set(f"zvp_correctness_reward={may_say_right(self._classifier.names)}", self._args),
            )
        if self._right == mixed == self._kinds[GroupKind.UNDECIDED] == 0:
            self._fire(
                "no_reward",
                f"The grader has returned only 0 or None (no right answer) in {groups} groups. Either it can't "
                "find the answers or read the gold ones, or the problems are too hard. "
                + ("Read the logged completions" if args.log_completions else "Set log_completions=True")
                + " and check that the prompt asks for the format that the grader reads. If so, use easier problems.",
            )
        recent = self._latest(EVIDENCE)
        if recent.count(GroupKind.ALL_WRONG) >= len(recent) / 4 and recent.unfinished_not_wrong:
            self._fire(
                "cut_off",
                f"{recent.cut_off_wrong_share:.0%} of the all-wrong groups were cut off at the length limit, so they "
                "may be unfinished rather than wrong. Raise max_completion_length."
                + " Or set mask_truncated_completions=True to leave them out."
                * (not args.mask_truncated_completions),
            )
        if self.shaping and mixed and mixed + unscored == groups:
            one_sided = how_to_set("zvp_shape_one_sided=True", args)
            self._fire(
                "no_ties",
                f"No group has tied in {groups} groups, so RL-ZVP is doing nothing that GRPO wouldn't. The "
                "likely cause is a graded or continuous reward. Add one that says right or wrong, and name it in "
                "zvp_correctness_reward."
                + f" Or shape the groups that lie wholly on one side of the threshold. {one_sided}"
                * (not args.zvp_shape_one_sided),
            )

    def _check_collapse(self, start: Rollouts, recent: Rollouts) -> None:
        # Responses also shrink when a model learns to answer and stop, but then more of them are right.
        if (
            self.rewards_stopping
            and recent.mean_length <= start.mean_length / 2
            and recent.share(GroupKind.ALL_WRONG) > 0.5
            and recent.accuracy <= start.accuracy + 0.05
        ):
            self._fire(
                "collapse",
                f"Responses have shrunk from {start.mean_length:.1f} to {recent.mean_length:.1f} tokens while most "
                "groups are all wrong. A rule that spares a wrong response that ends at once, as the paper's formula "
                f"does, can teach the model to give up. {self._cure}",
            )

    def _fire(self, name: str, message: str) -> None:
        if name not in self.fired:
            self.fired[name] = self._updates
            if self._speaks:
                warnings.warn(message, ZVPWarning, stacklevel=2)
