"""Training curves as PNG images."""

import io
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

Logs = list[dict[str, Any]]


class Panel(NamedTuple):
    title: str
    metric: str  # a regular expression for the logged name
    x: str = "step"
    is_share: bool = False


_REWARD, _ACCURACY = Panel("Reward", "reward"), Panel("Training accuracy", "accuracy", is_share=True)
_HELD_OUT = Panel("Held-out accuracy", r"eval_(.*_)?acc@\d+", is_share=True)
_WRONG = Panel("All-wrong groups", "groups/frac_all_wrong", is_share=True)
_LENGTH = Panel("Response length (tokens)", "completions/mean_length")
FIGURES = {
    "by_step": [_REWARD, _ACCURACY, _HELD_OUT],
    "by_rollout": [panel._replace(x="rollouts") for panel in (_REWARD, _ACCURACY, _HELD_OUT)],
    "groups": [
        Panel("All-right groups", "groups/frac_all_right", is_share=True),
        _WRONG,
        Panel("Mixed groups", "groups/frac_mixed", is_share=True),
    ],
    "entropy_and_length": [Panel("Entropy (nats)", "entropy"), _LENGTH],
}
LIVE = [_REWARD, _WRONG, _LENGTH]
# Runs with one seed often coincide, and a solid line would hide those under it.
_DASHES = ("solid", "dashed", "dashdot", "dotted")


def draw(runs: Mapping[str, Logs], panels: list[Panel]) -> bytes | None:
    """A row of panels with a line for each run, or `None` if no run logged any of these metrics."""
    panels = [panel for panel in panels if any(_series(logs, panel) for logs in runs.values())]
    if not panels:
        return None
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(3.8 * len(panels), 3.2), layout="constrained")
        legend = {}
        for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            for index, (name, logs) in enumerate(runs.items()):
                style = {"color": f"C{index}", "linestyle": _DASHES[index % len(_DASHES)], "markersize": 3}
                for points in _series(logs, panel).values():
                    marker = "o" if len(points) < 25 else None
                    (legend[name],) = axes.plot(*zip(*points, strict=True), marker=marker, **style)
            axes.set(title=panel.title, xlabel=panel.x)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.grid(alpha=0.25)
            if panel.is_share:
                axes.set_ylim(-0.02 * max(axes.get_ylim()[1], 0.1), min(max(axes.get_ylim()[1], 0.1), 1.02))
                axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def _series(logs: Logs, panel: Panel) -> dict[str, list[tuple[float, float]]]:
    series: dict[str, list[tuple[float, float]]] = {}
    for log in logs:
        for name, value in log.items():
            if value is not None and panel.x in log and re.fullmatch(panel.metric, name):
                series.setdefault(name, []).append((log[panel.x], value))
    return series
