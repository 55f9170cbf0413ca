"""Warn once about each sign that a run is going wrong."""

from collections import deque
from statistics import fmean

from transformers import TrainerCallback, TrainerState

from trl_zvp.callbacks.diagnoses import DIAGNOSES, about_the_total, diagnose, how_to_set
from trl_zvp.callbacks.falls import RewardFall
from trl_zvp.choices import CHOICES, Method
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.errors import warn
from trl_zvp.method.classifier import GroupClassifier
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts

# Groups needed before something that never happened counts as a fault, and before a short run is judged at its end.
EVIDENCE, LEAST_EVIDENCE = 32, 4
# Lengths are compared over this many groups, or over half as many once most responses end at once. One update can be
# enough for a collapse, so that case can't wait.
LENGTH_WINDOW = 8
TREND_BATCHES = 4  # it takes so many to say whether accuracy is rising
DWARFING_RATIO = 2.0


class Alarms(TrainerCallback):
    """Sees every rollout batch, whatever `logging_steps` is. `fired` maps an alarm to the updates before it fired."""

    def __init__(self, method: Method, classifier: GroupClassifier, args: MonitoredGRPOConfig) -> None:
        self.fired: dict[str, int] = {}
        self._method, self._classifier, self._args = method, classifier, args
        self._updates = self._groups = 0
        # GRESO skips more and more of the easy prompts, so its reward may fall while the model improves.
        self._reward = RewardFall() if method.prompt_selection == "in_turn" else None
        self._accuracies: list[float] = []
        self._recent: deque[Rollouts] = deque(maxlen=EVIDENCE)
        self._start: list[Rollouts] = []
        self._sizes: dict[str, deque[float]] = {name: deque(maxlen=4) for name in ("grpo_abs", "shaped_abs")}
        if not classifier.columns and args.process_index == 0:
            warn(about_the_total(classifier.names, args))

    @property
    def shaping(self) -> bool:
        """Whether tied groups get RL-ZVP's term."""
        weight = self._args.zvp_alpha * (self._args.zvp_positive_weight + self._args.zvp_negative_weight)
        return self._method.advantage_rule == "zvp" and weight > 0

    @property
    def _may_collapse(self) -> bool:
        """Whether the rule may spare a wrong response that ends at once, and the model isn't improving."""
        args = self._args
        is_own = self._method.advantage_rule not in CHOICES["advantage_rule"]
        is_papers = args.zvp_shaping == "asymmetric" and args.zvp_entropy_peak == "response"
        return (is_own or (self.shaping and args.zvp_negative_weight > 0 and is_papers)) and not self._is_rising

    @property
    def _is_rising(self) -> bool:
        """Whether the later half of the batches so far was more often right than the earlier half."""
        half = len(self._accuracies) // 2
        return half > 0 and fmean(self._accuracies[half:]) > fmean(self._accuracies[:half]) + 0.01

    def observe_rewards(self, rollouts: Rollouts) -> None:
        """Take in a batch from training or evaluation."""
        self._check(rollouts, "infinite_reward", "undecided")

    def observe(self, rollouts: Rollouts) -> None:
        """Take in a batch of training rollouts."""
        self._recent.append(rollouts)
        self._accuracies.append(rollouts.accuracy)
        self._groups += len(rollouts)
        if self._reward:
            self.fall(self._reward.observe(rollouts))
        if sum(map(len, self._start)) < LENGTH_WINDOW // 2:
            self._start.append(rollouts)
        if self._may_collapse:
            self._check_collapse(rollouts)
        if self._groups - len(rollouts) < EVIDENCE <= self._groups:
            self._check_first_groups()
        if self._groups >= EVIDENCE and len(self._accuracies) >= TREND_BATCHES and not self._is_rising:
            self._check(self._latest(EVIDENCE), "cut_off")

    def fall(self, what: str | None) -> None:
        """Report that the model is getting worse, if `what` says how."""
        if what:
            rate = self._args.learning_rate
            remedy = f"restart with learning_rate={rate / 3:.1g} or lower, or let `trl-zvp tune` find one"
            self._fire("fell", f"{what}. The usual cause is too high a learning rate. It is {rate:g}: {remedy}.")

    def no_update(self) -> None:
        """Report that the rollout budget ended before the first update."""
        self._fire("no_update", "Raise max_rollouts, or use data that the model sometimes solves.")

    def on_step_begin(self, args: MonitoredGRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        self._updates = state.global_step

    def on_log(self, args: MonitoredGRPOConfig, *_: object, logs: dict[str, float], **__: object) -> None:
        for name, sizes in self._sizes.items():
            if (size := logs.get(f"advantage/{name}")) is not None:
                sizes.append(size)
        grpo, shaped = (fmean(sizes or [0]) for sizes in self._sizes.values())
        if 0 < DWARFING_RATIO * grpo < shaped:
            remedy = how_to_set(f"zvp_alpha={args.zvp_alpha * grpo / shaped / 2:.1g}", args)
            if args.scale_rewards != "group":
                remedy += " Or set scale_rewards='group'."
            self._fire("shaping_dominates", f"The shaped term is {shaped:.3g} a token, and GRPO's {grpo:.3g}. {remedy}")

    def on_train_end(self, *_: object, **__: object) -> None:
        if LEAST_EVIDENCE <= self._groups < EVIDENCE:
            self._check_first_groups()
        if self._groups >= LEAST_EVIDENCE and not self._is_rising:
            self._check(self._latest(EVIDENCE), "cut_off")

    def _latest(self, groups: int) -> Rollouts:
        """The fewest latest batches that hold this many groups."""
        batches: list[Rollouts] = []
        for batch in reversed(self._recent):
            batches.append(batch)
            if sum(map(len, batches)) >= groups:
                break
        return Rollouts.join(batches)

    def _check_first_groups(self) -> None:
        self._check(self._latest(EVIDENCE), "unscored", "no_reward")
        if self.shaping:
            self._check(self._latest(EVIDENCE), "no_ties")

    def _check(self, groups: Rollouts, *names: str) -> None:
        for name in names:
            if remedy := diagnose(name, groups, self._classifier, self._args):
                self._fire(name, remedy)

    def _check_collapse(self, batch: Rollouts) -> None:
        cure = "Restart with a rule that doesn't favour short wrong responses."
        if self._method.advantage_rule == "zvp":
            cure = "Restart with the running peak. " + how_to_set("zvp_entropy_peak='running'", self._args)
        if not batch.guarded and (at_risk := int(batch.at_risk.sum())):
            self._fire(
                "collapse",
                f"{at_risk} of this batch's {len(batch)} groups are all wrong and hold a response that ends at once, "
                f"which the next update spares while it penalises the longer ones. {cure}",
            )

        start, recent = Rollouts.join(self._start), self._latest(LENGTH_WINDOW)
        if (latest := self._latest(LENGTH_WINDOW // 2)).ended_at_once_share > 0.5:
            start, recent = self._start[0], latest
        if recent.mean_length <= start.mean_length / 2 and recent.share(GroupKind.ALL_WRONG) > 0.5:
            self._fire(
                "collapse",
                f"Responses have shrunk from {start.mean_length:.1f} to {recent.mean_length:.1f} tokens while most "
                f"groups are all wrong. {cure}",
            )

    def _fire(self, name: str, remedy: str) -> None:
        if name not in self.fired:
            self.fired[name] = self._updates
            if self._args.process_index == 0:
                warn(f"{DIAGNOSES[name].finding} {remedy}")
