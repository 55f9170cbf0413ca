"""What to tell a user whose rewards can't be judged as they stand."""

import re
from collections.abc import Iterator
from typing import Any

from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts

OTHER_THAN_CORRECTNESS = r"(?i)format|xml|tag|length|short|long|brev|tidy|style|repet|penal|think|lang|incorrect"


def how_to_set(setting: str, args: Any) -> str:
    """A sentence whose code works when it is pasted into the user's script."""
    if args.is_adopted:
        return f"Use `from trl_zvp import ZVPConfig` in place of GRPOConfig, and pass it `{setting}`."
    return f"Set `{setting}`."


def may_say_right(names: list[str]) -> list[str]:
    """Those whose names don't show that they score something else."""
    return [name for name in names if not re.search(OTHER_THAN_CORRECTNESS, name)]


def about_the_total(names: list[str], args: Any) -> str:
    likely = may_say_right(names)
    setting = f"zvp_correctness_reward={likely[0] if len(likely) == 1 else 'NAME'!r}"
    return (
        f"Ties are judged on the weighted total of the rewards, as no name among {names} shows which says right or "
        f"wrong. Name that one, or list one for each task. {how_to_set(setting, args)}"
    )


def reward_faults(rollouts: Rollouts, extremes: list[float], args: Any) -> Iterator[tuple[str, str]]:
    """The name and message of each alarm that one batch can raise. `extremes` are rewards seen earlier."""
    if rollouts.rewards.isinf().any():
        yield (
            "infinite_reward",
            "A reward function returned infinity, which takes GRPO's advantage from the whole group. Return a finite "
            "number, or None for a response that can't be scored.",
        )
    ties = rollouts.correctness[rollouts.kinds == GroupKind.UNDECIDED]
    if ties.isfinite().any():
        values = rollouts.correctness[rollouts.correctness.isfinite()].tolist()
        seen = sorted({float(f"{value:.5g}") for value in [*values, *extremes]})
        shown = ", ".join(f"{value:g}" for value in seen) if len(seen) <= 8 else f"{seen[0]:g} to {seen[-1]:g}"
        top = 1.0 if 0 < seen[-1] < 1 else seen[-1]
        below = max((value for value in seen if value < top), default=top - 1)
        yield (
            "undecided",
            f"A group tied at a reward of {ties[ties.isfinite()][0]:g}, which may mean right or wrong (values seen: "
            f"{shown}). Such groups are left to GRPO, and don't count as right in the accuracy. Set the threshold "
            f"above which a reward is right. This one fits if only {top:g} is: "
            + how_to_set(f"zvp_reward_threshold={(top + below) / 2:g}", args),
        )
