"""Training curves as PNG images."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

Logs = list[dict[str, Any]]


class Panel(NamedTuple):
    title: str
    metric: str  # a regular expression for the logged name
    x: str = "step"
    is_share: bool = False
    start: float | None = None  # the starting model's value


REWARD = Panel("Reward", "reward")
ALL_WRONG = Panel("All-wrong groups", "groups/frac_all_wrong", is_share=True)
RESPONSE_LENGTH = Panel("Response length (tokens)", "completions/mean_length")
PLOT_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
# Runs with one seed often coincide, and a solid line would hide those under it.
_DASHES = ("solid", "dashed", "dashdot", "dotted")


def legend(names: Sequence[str]) -> list[tuple[str, str, str]]:
    """Each name's colour, label in an image, and text. matplotlib's font has few scripts; a browser has all."""
    labels = [name if all(ord(letter) < 0x500 for letter in name) else f"[{i + 1}]" for i, name in enumerate(names)]
    return [(to_hex(f"C{index}"), label, name) for index, (label, name) in enumerate(zip(labels, names, strict=True))]


def draw(groups: Mapping[str, list[Logs]], panels: list[Panel]) -> bytes | None:
    """A line for each group of runs, in a band from its lowest to its highest. `None` if nothing is logged."""
    panels = [panel for panel in panels if any(_series(logs, panel) for runs in groups.values() for logs in runs)]
    if not panels:
        return None
    with matplotlib.rc_context(PLOT_STYLE):
        columns = min(len(panels), 3)
        rows = -(-len(panels) // columns)
        figure, lines = Figure(figsize=(max(3.8 * columns, 6), 2.9 * rows + 0.3), layout="constrained"), {}
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place)
            for index, (colour, label, name) in enumerate(legend(list(groups))):
                style: dict[str, Any] = {"color": colour, "linestyle": _DASHES[index % len(_DASHES)], "markersize": 3}
                series = [_series(logs, panel) for logs in groups[name]]
                for metric in dict.fromkeys(metric for each in series for metric in each):
                    x, y = _aligned([each[metric] for each in series if metric in each])
                    (lines[label],) = axes.plot(x, y.mean(axis=0), marker="o" if len(x) < 25 else None, **style)
                    if len(y) > 1:
                        band = axes.fill_between if len(x) > 1 else axes.vlines
                        band(x, y.min(axis=0), y.max(axis=0), color=colour, alpha=0.2, linewidth=0 if len(x) > 1 else 6)
            if panel.start is not None:
                lines["starting model"] = axes.axhline(panel.start, color="grey", linewidth=1)
            axes.set(title=legend([panel.title])[0][1].replace("[1]", f"Reward {place}"), xlabel=panel.x)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.grid(alpha=0.25)
            if panel.is_share:
                axes.set_ylim(-0.02 * max(axes.get_ylim()[1], 0.1), min(max(axes.get_ylim()[1], 0.1), 1.02))
                axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def _aligned(curves: list[list[tuple[float, float]]]) -> tuple[np.ndarray, np.ndarray]:
    """The runs' values at the same places, as far as all of them reach."""
    arrays = [np.array(points).T for points in curves]
    x = np.unique(np.concatenate([each[0] for each in arrays]))
    shared = x[(x >= max(each[0][0] for each in arrays)) & (x <= min(each[0][-1] for each in arrays))]
    x = shared if len(shared) else x[[len(x) // 2]]
    return x, np.array([np.interp(x, *each) for each in arrays])


def _series(logs: Logs, panel: Panel) -> dict[str, list[tuple[float, float]]]:
    series: dict[str, list[tuple[float, float]]] = {}
    for log in logs:
        for name, value in log.items():
            if value is not None and panel.x in log and re.fullmatch(panel.metric, name):
                series.setdefault(name, []).append((log[panel.x], value))
    return series
