"""The plot of a search: each trial's score against its learning rate."""

import io
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from trl_zvp.callbacks.curves import legend


def draw_rates(tuning: dict[str, Any]) -> bytes:
    """From the content of `tuning.json`. A hollow mark is a trial with another alpha, and a cross one that stopped."""
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(7, 3.6), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel=f"held-out {tuning['metric']}")
        for colour, label, name in legend(list(dict.fromkeys(trial["method"] for trial in tuning["trials"]))):
            trials = [trial for trial in tuning["trials"] if trial["method"] == name and trial["score"] is not None]
            line = [trial for trial in trials if trial.get("zvp_alpha") == trials[0].get("zvp_alpha")]
            points = sorted((trial["learning_rate"], trial["score"]) for trial in line)
            axes.plot(*zip(*points, strict=True), color=colour, marker="o", markersize=4, label=label)
            for trial in (trial for trial in trials if trial not in line or trial["stopped"]):
                marker = "x" if trial["stopped"] else "o"
                axes.plot(trial["learning_rate"], trial["score"], marker, color=colour, fillstyle="none", markersize=9)
        axes.axhline(tuning["start"], color="grey", linewidth=1, label="starting model")
        axes.axvline(
            tuning["settings"]["learning_rate"], color="grey", linestyle="dotted", label="rate of the long run"
        )
        rates = sorted({trial["learning_rate"] for trial in tuning["trials"]})
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
        axes.set_xticks([], minor=True)
        if tuning["metric"] == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()
