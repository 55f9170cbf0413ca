"""What can be wrong with a sample of groups, and what to do about it. Alarms, probe and report share this."""

import re
from collections.abc import Callable
from typing import NamedTuple

from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.method.classifier import GroupClassifier
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts

_OTHER_THAN_CORRECTNESS = r"(?i)format|xml|tag|length|short|long|brev|tidy|style|repet|penal|think|lang|incorrect"


def how_to_set(setting: str, args: MonitoredGRPOConfig) -> str:
    """A sentence whose code works when it is pasted into the user's script."""
    if args.is_adopted:
        return f"Use `from trl_zvp import ZVPConfig` in place of GRPOConfig, and pass it `{setting}`."
    return f"Set `{setting}`."


def _may_say_right(names: list[str]) -> list[str]:
    """Those whose names don't show that they score something else."""
    return [name for name in names if not re.search(_OTHER_THAN_CORRECTNESS, name)]


def about_the_total(names: list[str], args: MonitoredGRPOConfig) -> str:
    likely = _may_say_right(names)
    setting = f"zvp_correctness_reward={likely[0] if len(likely) == 1 else 'NAME'!r}"
    return (
        f"Ties are judged on the weighted total of the rewards, as no name among {names} shows which says right or "
        f"wrong. Name that one, or list one for each task. {how_to_set(setting, args)}"
    )


def _infinite_reward(groups: Rollouts, _: GroupClassifier, args: MonitoredGRPOConfig) -> str | None:
    if not groups.rewards.isinf().any():
        return None
    return "That takes GRPO's advantage from the whole group. Return a finite number, or None if it can't be scored."


def _undecided(groups: Rollouts, classifier: GroupClassifier, args: MonitoredGRPOConfig) -> str | None:
    ties = groups.correctness[groups.kinds == GroupKind.UNDECIDED]
    if not ties.isfinite().any():
        return None
    values = groups.correctness[groups.graded].tolist()
    values += [value for extremes in classifier.seen.values() for value in extremes]
    seen = sorted({float(f"{value:.5g}") for value in values})
    shown = ", ".join(f"{value:g}" for value in seen) if len(seen) <= 8 else f"{seen[0]:g} to {seen[-1]:g}"
    top = 1.0 if 0 < seen[-1] < 1 else seen[-1]
    below = max((value for value in seen if value < top), default=top - 1)
    return (
        f"It is {ties[ties.isfinite()][0]:g} (values seen: {shown}). Such groups are left to GRPO, and don't count as "
        f"right in the accuracy. Set the threshold above which a reward is right. This one fits if only {top:g} is: "
        + how_to_set(f"zvp_reward_threshold={(top + below) / 2:g}", args)
    )


def _unscored(groups: Rollouts, classifier: GroupClassifier, args: MonitoredGRPOConfig) -> str | None:
    share, candidates = groups.share(GroupKind.UNSCORED), _may_say_right(classifier.names)
    if share < 0.25:
        return None
    if set(candidates) <= set(classifier.correctness_names):
        return f"The grader returned None for {share:.0%} of them. Check their gold answers."
    setting = how_to_set(f"zvp_correctness_reward={candidates}", args)
    return f"These are {share:.0%} of all. If each task has a reward of its own, list those. {setting}"


def _no_reward(groups: Rollouts, _: GroupClassifier, args: MonitoredGRPOConfig) -> str | None:
    has_signal = groups.right.any() or groups.count(GroupKind.MIXED, GroupKind.UNDECIDED)
    if has_signal or not groups.count(GroupKind.ALL_WRONG):
        return None
    look = "Read the logged completions" if args.log_completions else "Set log_completions=True"
    return (
        f"{look}, and check that the prompt asks for the format that the grader reads. If it does, use easier "
        "problems, or name a column of worked responses in sft_column."
    )


def _cut_off(groups: Rollouts, _: GroupClassifier, args: MonitoredGRPOConfig) -> str | None:
    if groups.share(GroupKind.ALL_WRONG) < 0.25 or not groups.unfinished_not_wrong:
        return None
    if args.mask_truncated_completions:
        return "Raise max_completion_length."
    return "Raise max_completion_length, or set mask_truncated_completions=True to leave them out."


def _no_ties(groups: Rollouts, _: GroupClassifier, args: MonitoredGRPOConfig) -> str | None:
    if groups.tied_share > 0 or groups.count(GroupKind.MIXED) == 0:
        return None
    remedy = "If the reward is graded, add one that says right or wrong, and name it in zvp_correctness_reward."
    if args.zvp_shape_one_sided:
        return remedy
    setting = how_to_set("zvp_shape_one_sided=True", args)
    return f"{remedy} Or shape the groups that lie wholly on one side of the threshold. {setting}"


class Diagnosis(NamedTuple):
    """`remedy` gives `None` for groups without the fault. Faults that take a whole run to see have none."""

    finding: str
    remedy: Callable[[Rollouts, GroupClassifier, MonitoredGRPOConfig], str | None] | None = None


# By the names of the alarms, in the order in which they should be mended.
DIAGNOSES = {
    "unscored": Diagnosis("Many groups have no correctness reward, so they are never shaped.", _unscored),
    "infinite_reward": Diagnosis("A reward function returned infinity.", _infinite_reward),
    "undecided": Diagnosis("A group tied at a reward that may mean right or wrong.", _undecided),
    "no_reward": Diagnosis("No response was right, so no method has anything to reinforce.", _no_reward),
    "cut_off": Diagnosis("Most all-wrong groups hit the length limit, so they may only be unfinished.", _cut_off),
    "no_ties": Diagnosis("No group has tied, so RL-ZVP is doing nothing that GRPO wouldn't.", _no_ties),
    "fell": Diagnosis("The model is getting worse."),
    "collapse": Diagnosis("The advantage rule may teach the model to give up."),
    "shaping_dominates": Diagnosis("Tied groups drown out the groups that tell right from wrong."),
    "no_update": Diagnosis("The budget ran out before one batch of mixed groups was found: the model is unchanged."),
}


def diagnose(name: str, groups: Rollouts, classifier: GroupClassifier, args: MonitoredGRPOConfig) -> str | None:
    """What to do about this fault, if the groups show it."""
    remedy = DIAGNOSES[name].remedy
    return remedy(groups, classifier, args) if remedy else None
