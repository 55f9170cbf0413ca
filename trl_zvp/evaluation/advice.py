"""What follows from a probe's groups."""

from typing import Any

from trl_zvp.callbacks.reward_alarms import reward_faults
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts


def advise(rollouts: Rollouts, args: Any) -> list[str]:
    """Faults to mend first, then what to expect of RL-ZVP."""
    if rollouts.share(GroupKind.UNSCORED) > 0.5:
        return ["Most groups got no rewards: the grader returned None. Check the gold answers before you train."]
    advice = [message for _, message in reward_faults(rollouts, [], args)]
    if advice:
        return advice
    if rollouts.unfinished_not_wrong:
        advice.append(
            "Most all-wrong groups were cut off at the length limit, and RL-ZVP would penalise them as wrong. Raise "
            "max_completion_length first."
        )
    if not rollouts.right.any():
        advice.append(
            "No response was right, so no method has anything to reinforce. Check that the prompt asks for the format "
            "that the grader reads, or use easier problems or a stronger model."
        )
    return [*advice, _outlook(rollouts, args.zvp_collapse_guard)]


def _outlook(rollouts: Rollouts, guarded: bool) -> str:
    """The advice of docs/study.md."""
    if rollouts.tied_share < 0.25:
        return "Few groups tie, so RL-ZVP will train almost as GRPO does. Expect no difference."
    if rollouts.share(GroupKind.ALL_RIGHT) > 0.5:
        return (
            "Most groups are all right. In our study RL-ZVP was level with GRPO on every task, so expect no "
            "difference. Harder problems would give more mixed groups."
        )
    if rollouts.share(GroupKind.ALL_WRONG) <= 0.5:
        return (
            "Many groups tie. In our study RL-ZVP was level with GRPO on such data, and `--method grpo` does less "
            "work, as it skips those groups. `trl-zvp compare` will train both ways and tell."
        )
    outlook = (
        f"Most groups are all wrong. Try RL-ZVP{' with zvp_collapse_guard=True' * (not guarded)}, and see with "
        "`trl-zvp compare` whether it beats GRPO. Expect a small gain at most: in our study the "
        "two were level on such data."
    )
    if (at_once := rollouts.ended_at_once_share) and not guarded:
        outlook += (
            f" You need the guard here: {at_once:.1%} of responses end within two tokens, and without it the paper's "
            "formula can teach that to the model in one update."
        )
    return outlook
