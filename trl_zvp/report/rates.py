"""The plot of a search: each trial's score against its learning rate."""

import io
from typing import TypedDict

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from trl_zvp.callbacks.curves import PLOT_STYLE, legend
from trl_zvp.method.gains import Metric


class TrialRow(TypedDict, total=False):
    method: str
    learning_rate: float
    zvp_alpha: float
    score: float | None
    updates: int | None
    stopped: str | None  # why it ended early


class Tuning(TypedDict, total=False):
    """What `tuning.json` holds. Each stage of `tune` adds its keys."""

    asked: tuple[float, list[str]]  # the hours and the methods
    seconds: float
    plan: dict[str, dict[str, object]]  # its "description" is a `RunRecord`
    overhead: float  # the seconds of loading and scoring a model
    sampling_seconds: float  # for the responses of one update
    trial_seconds: float
    winner: str
    settings: dict[str, float]
    metric: Metric
    start: float
    trials: list[TrialRow]
    rivals: list[str]  # the methods whose best trial is within noise of the winner's
    notes: list[str]  # on the search
    keep_best: bool
    recipe: str  # the text that was written
    gain: dict[str, object]
    summary: list[str]


def draw_rates(tuning: Tuning) -> bytes:
    """A hollow mark is a trial with another alpha, and a cross one that stopped. Without trials it is empty."""
    if not tuning["trials"]:
        return b""
    with matplotlib.rc_context(PLOT_STYLE):
        figure = Figure(figsize=(7, 3.6), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel=f"held-out {tuning['metric']}")
        for colour, label, name in legend(list(dict.fromkeys(trial["method"] for trial in tuning["trials"]))):
            trials = [trial for trial in tuning["trials"] if trial["method"] == name and trial["score"] is not None]
            line = [trial for trial in trials if trial.get("zvp_alpha") == trials[0].get("zvp_alpha")]
            points = sorted((trial["learning_rate"], trial["score"] or 0.0) for trial in line)
            axes.plot(*zip(*points, strict=True), color=colour, marker="o", markersize=4, label=label)
            for trial in (trial for trial in trials if trial not in line or trial["stopped"]):
                marker = "x" if trial["stopped"] else "o"
                point = trial["learning_rate"], trial["score"] or 0.0
                axes.plot(*point, marker, color=colour, fillstyle="none", markersize=9)
        axes.axhline(tuning["start"], color="grey", linewidth=1, label="starting model")
        chosen = tuning["settings"]["learning_rate"]
        axes.axvline(chosen, color="grey", linestyle="dotted", label="rate of the long run")
        rates = sorted({trial["learning_rate"] for trial in tuning["trials"]})
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
        axes.set_xticks([], minor=True)
        if tuning["metric"] == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()
