"""The study's plots."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.study import tables
from benchmarks.study.findings import Results
from benchmarks.study.plan import COLLAPSE_METHODS, COLLAPSE_TOKENS, GUARDED, MAIN, METHODS, REGIMES

_COLOURS = {name: f"C{index}" for index, name in enumerate(MAIN | GUARDED)}


@contextmanager
def _panels(path: Path, rows: int, height: float) -> Iterator[Any]:
    with matplotlib.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(9.5, height), layout="constrained")
        yield figure.subplots(rows, 2)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        if labels:
            legend = dict(zip(labels, handles, strict=True))
            figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=7, frameon=False)
        figure.savefig(path, dpi=100)


def differences(folder: Path, path: Path) -> None:
    results = Results.read(folder)
    with _panels(path, 1, 4.2) as panels:
        for axes, regime in zip(panels, REGIMES, strict=True):
            names = [name for name in METHODS if name != "grpo" and results.by_seed(regime, name)]
            mean, low, high = 100 * np.array([results.difference(regime, name) for name in names]).T
            axes.errorbar(mean, names, xerr=[mean - low, high - mean], fmt="o", capsize=3)
            axes.axvline(0, color="grey")
            axes.invert_yaxis()
            axes.set(title=regime, xlabel="Acc@8 minus GRPO's, in points (95% interval)")


def curves(folder: Path, path: Path) -> None:
    rows = tables.read(folder, "curves")
    with _panels(path, 1, 3.8) as panels:
        for axes, regime in zip(panels, REGIMES, strict=True):
            for method in MAIN:
                seeds = _lines(rows, {"regime": regime, "method": method}, "rollouts", "accuracy")
                # Seeds of a filtering method end at different rollouts: average as far as all of them reach.
                grid = np.linspace(0, min(x[-1] for x, _ in seeds), 100)
                mean = np.mean([np.interp(grid, x, y) for x, y in seeds], axis=0)
                axes.plot(grid, mean, ":" if method.endswith("-g") else "-", color=_COLOURS[method], label=method)
            axes.set(title=regime, xlabel="rollouts", ylabel="Acc@8, mean of the seeds")
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def collapse(folder: Path, path: Path) -> None:
    rows = tables.read(folder, "collapse_steps")
    with _panels(path, 2, 5.6) as panels:
        for column, prompts in zip(panels.T, COLLAPSE_TOKENS, strict=True):
            for axes, metric, label in zip(column, ("mean_length", "reward"), ("tokens", "reward"), strict=True):
                for method in COLLAPSE_METHODS[prompts]:
                    for x, y in _lines(rows, {"prompts": prompts, "method": method}, "step", metric):
                        axes.plot(x, y, color=_COLOURS[method], alpha=0.7, label=method)
                axes.set(xlabel="update", ylabel=label)
            column[0].set(title=f"{prompts} prompts", ylim=(0, None))


def _lines(rows: list[dict[str, str]], key: dict[str, str], x: str, y: str) -> list[np.ndarray]:
    """Each seed's x and y values."""
    seeds: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        if tables.matches(row, key):
            seeds.setdefault(row["seed"], []).append((float(row[x]), float(row[y])))
    return [np.array(points).T for points in seeds.values()]
