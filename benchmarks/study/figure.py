"""The study's figure: held-out curves of each method at equal rollouts."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.study.plan import REGIMES
from trl_zvp.store.files import read_json

TITLES = {"acc@8": "Acc@8", "pass@8": "Pass@8", "entropy": "entropy, nats", "mean_length": "length, tokens"}


def draw(results: Path, path: Path) -> None:
    """A line is the mean over the seeds that all methods have."""
    with matplotlib.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(11, 5.4), layout="constrained")
        for regime, row in zip(REGIMES, figure.subplots(2, len(TITLES), sharex=True), strict=True):
            curves = read_json(results / regime / "rollouts" / "curves.json")
            seeds = set.intersection(*map(set, curves.values()))
            for axes, (name, title) in zip(row, TITLES.items(), strict=True):
                for method, runs in curves.items():
                    lines = [np.array([(p["rollouts"], p[name]) for p in runs[seed]]).T for seed in sorted(seeds)]
                    grid = np.linspace(0, min(x[-1] for x, _ in lines), 50)
                    mean = np.mean([np.interp(grid, x, y) for x, y in lines], axis=0)
                    axes.plot(grid, mean, label=method, **{"color": "black", "lw": 2.5} if method == "grpo" else {})
                axes.set(title=f"{regime}: {title}", xlabel="rollouts" if regime == REGIMES[-1] else None)
                if "@" in name:
                    axes.yaxis.set_major_formatter(PercentFormatter(1))
                    axes.set_ylim(top=min(axes.get_ylim()[1], 1))
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
        figure.savefig(path, dpi=100)
