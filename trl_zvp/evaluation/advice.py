"""The one thing to do after a probe."""

from trl_zvp.callbacks.diagnoses import DIAGNOSES, diagnose
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.method.classifier import GroupClassifier
from trl_zvp.method.groups import GroupKind
from trl_zvp.method.rollouts import Rollouts

_SELDOM_RIGHT = 0.02  # below this share of right responses, a supervised stage gives far more than any advantage rule


def advise(
    groups: Rollouts, classifier: GroupClassifier, args: MonitoredGRPOConfig, worked: str | None = None
) -> tuple[str, str, list[str]]:
    """One piece of advice, the next command, and the flags that it adds. `worked` is a column for `sft_column`."""

    def fault(name: str) -> str | None:
        remedy = diagnose(name, groups, classifier, args)
        return remedy and f"{DIAGNOSES[name].finding} {remedy}"

    if found := fault("unscored") or fault("infinite_reward") or fault("undecided"):
        return found, "probe", []
    if groups.accuracy < _SELDOM_RIGHT and groups.share(GroupKind.ALL_WRONG) > 0.5:
        seldom = "The model is almost never right, so RL alone has little to reinforce."
        if args.sft_column:
            return f"{seldom} Training begins with the worked responses in {args.sft_column!r}.", "train", []
        if worked:
            advice = f"{seldom} Train on the worked responses first, with sft_column={worked!r}."
            return advice, "train", ["--sft_column", worked]
    if found := fault("cut_off"):
        return found, "probe", ["--max_completion_length", str(2 * args.max_completion_length)]
    if fault("no_reward"):
        advice = (
            f"{DIAGNOSES['no_reward'].finding} If the responses above are in another format than the grader reads, ask "
            "for that format in the prompt. Otherwise write worked responses for about 100 problems in a new column, "
            "and name it in sft_column."
        )
        return advice, "probe", []
    return _outlook(groups), "train", []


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
