"""What follows from a probe's groups."""

from trl_zvp.groups import GroupKind
from trl_zvp.rollouts import Rollouts


def advise(rollouts: Rollouts) -> list[str]:
    """Faults to mend first, then what to expect of RL-ZVP."""
    if rollouts.share(GroupKind.UNSCORED) > 0.5:
        return ["Most groups got no rewards: the grader returned None. Check the gold answers before you train."]
    advice = []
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
    return [*advice, _outlook(rollouts)]


def _outlook(rollouts: Rollouts) -> str:
    if rollouts.tied_share < 0.25:
        return "Few groups tie, so RL-ZVP will train almost as GRPO does. Expect no difference."
    return "Many groups tie. Train both ways and compare."
