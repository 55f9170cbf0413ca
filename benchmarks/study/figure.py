"""The study's figure: each method's curves against the seconds that it has used."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.study.plan import LONG, METHODS, TASKS, TITLES
from benchmarks.study.verdict import curve, read_tests

SCORES = {"acc@8": "Acc@8", "pass@8": "Pass@8", "entropy": "entropy, nats"}
PANELS = [*((task, "acc@8") for task in TASKS), *((LONG, name) for name in SCORES)]


def draw(results: Path, path: Path) -> None:
    tests = read_tests(results)
    with matplotlib.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(10, 5.6), layout="constrained")
        for axes, (task, name) in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
            for method in METHODS:
                points = (curve(tests[task], method, each) for each in ("seconds", name))
                colour = "black" if method == "grpo" else None
                axes.plot(*points, marker=".", label=TITLES.get(method, method), color=colour)
            axes.set(title=f"{task}: {SCORES[name]}", xlabel="seconds", xlim=(0, None))
            if "@" in name:
                axes.yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(METHODS), frameon=False)
        figure.savefig(path, dpi=100)
