"""Choose the report's plots. A panel that would only repeat another, or the text, is left out."""

import re

from trl_zvp.callbacks.curves import ALL_WRONG, RESPONSE_LENGTH, REWARD, Logs, Panel
from trl_zvp.report.runs import Run
from trl_zvp.report.verdicts import Comparison

_ACCURACY = Panel("Training accuracy", "accuracy", is_share=True)
_HELD_OUT = Panel("Held-out accuracy", r"eval_(.*_)?acc@\d+", is_share=True)
_TIES = [Panel("All-right groups", "groups/frac_all_right", is_share=True), ALL_WRONG]  # the rest are mixed
_RESPONSES = [Panel("Entropy (nats)", "entropy"), RESPONSE_LENGTH]
HEADINGS = {
    "rates": "Score against learning rate",
    "by_step": "Learning, by update",
    "by_rollout": "Learning, by sampled responses",
    "rewards": "Each reward",
    "groups": "Tied groups",
    "entropy_and_length": "Entropy and length",
}


def figures(runs: list[Run], comparison: Comparison | None) -> dict[str, list[Panel]]:
    """The panels of each figure, by its key in `HEADINGS`."""
    logs = [log for run in runs for log in run.logs]
    learning = [_ACCURACY] if _is_accuracy(logs, "reward") else [REWARD, _ACCURACY]
    if comparison and (start := comparison["start"]) is not None:  # `compare` scores the start and the end itself
        is_reward = comparison["metric"] == "reward"
        panel = (
            Panel("Held-out reward", "score") if is_reward else _HELD_OUT._replace(metric=f"score|{_HELD_OUT.metric}")
        )
        learning.append(panel._replace(start=start))
    elif any(_evaluations(run) > 2 for run in runs):  # the text gives the start and the end
        learning.append(_HELD_OUT)

    # Methods that drop groups sample more for each update, and only the rollouts compare them fairly.
    rates = {log["rollouts"] / log["step"] for run in runs for log in _with(run.logs, "rollouts")[-1:] if log["step"]}
    if len(rates) > 1 and all(_with(run.logs, "rollouts") for run in runs if run.logs):
        chosen = {"by_rollout": [panel._replace(x="rollouts") for panel in learning]}
    else:
        chosen = {"by_step": learning}

    names = sorted({name for run in runs for name in run.reward_names})
    keys = {name: f"rewards/{name}/mean" for name in names if len(names) > 1}
    chosen["rewards"] = [Panel(name, re.escape(key)) for name, key in keys.items() if not _is_accuracy(logs, key)]
    return chosen | {"groups": _TIES, "entropy_and_length": _RESPONSES}


def _with(logs: Logs, key: str) -> Logs:
    return [log for log in logs if log.get(key) is not None]


def _is_accuracy(logs: Logs, key: str) -> bool:
    return all(log.get("accuracy") is not None and abs(log[key] - log["accuracy"]) < 1e-6 for log in _with(logs, key))


def _evaluations(run: Run) -> int:
    return len({log["step"] for log in run.logs if any(re.fullmatch(_HELD_OUT.metric, name) for name in log)})
