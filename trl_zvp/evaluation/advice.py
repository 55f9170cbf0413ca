"""The one thing to do after a probe."""

import shlex

from trl_zvp.callbacks.diagnoses import DIAGNOSES, diagnose
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.method.classifier import GroupClassifier
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts

_SELDOM_RIGHT = 0.02  # below this share of right responses, a supervised stage gives far more than any advantage rule


def advise(
    groups: Rollouts,
    classifier: GroupClassifier,
    args: MonitoredGRPOConfig,
    worked_column: str | None = None,
    flags: str | None = None,
) -> list[str]:
    """One piece of advice, and the next command if there is a recipe.

    Args:
        worked_column: A column of the data that seems to hold worked responses.
        flags: Those that the probe was given, as one would type them again.
    """
    advice, command = _advice(groups, classifier, args, worked_column, flags)
    return [advice] if flags is None else [advice, f"Next: trl-zvp {command}"]


def _advice(
    groups: Rollouts, classifier: GroupClassifier, args: MonitoredGRPOConfig, worked: str | None, flags: str | None
) -> tuple[str, str]:
    def fault(name: str) -> str | None:
        remedy = diagnose(name, groups, classifier, args)
        return remedy and f"{DIAGNOSES[name].finding} {remedy}"

    for name in ("unscored", "infinite_reward", "undecided"):
        if found := fault(name):
            return found, f"probe {flags}"

    if groups.accuracy < _SELDOM_RIGHT and groups.share(GroupKind.ALL_WRONG) > 0.5 and (args.sft_column or worked):
        seldom = "The model is almost never right, so RL alone has little to reinforce."
        if args.sft_column:
            return f"{seldom} Training begins with the worked responses in {args.sft_column!r}.", f"train {flags}"
        advice = f"{seldom} Train on the worked responses first, with sft_column={worked!r}."
        return advice, f"train {flags} --sft_column {shlex.quote(str(worked))}"
    if found := fault("cut_off"):
        return found, f"probe {flags} --max_completion_length {2 * args.max_completion_length}"
    if fault("no_reward"):
        advice = (
            f"{DIAGNOSES['no_reward'].finding} If the responses above are in another format than the grader reads, ask "
            "for that format in the prompt. Otherwise write worked responses for about 100 problems in a new column, "
            "and name it in sft_column."
        )
        return advice, f"probe {flags}"
    return _outlook(groups), f"train {flags}"


def _outlook(groups: Rollouts) -> str:
    """The advice of docs/study.md."""
    if groups.tied_share < 0.25:
        return "Few groups tie, so RL-ZVP will train almost as GRPO does. Expect no difference."
    if groups.share(GroupKind.ALL_RIGHT) > 0.5:
        return "Most groups are all right, so there is little left to learn. Harder problems would teach more."
    return (
        "Many groups tie, and RL-ZVP trains on those too. Expect a small gain over GRPO at most: in our study the two "
        "were level on such data."
    )
