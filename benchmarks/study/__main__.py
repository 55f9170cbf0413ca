"""Run the study of PROTOCOL.md, and write the tables and the figure of docs/study.md. The same command resumes."""

import argparse
import os
from pathlib import Path

import torch

from benchmarks.study.comparisons import Study
from benchmarks.study.page import write_page
from benchmarks.study.plan import LONG, SMALL_TASKS, TASKS, Sizes

PARTS = {"search": SMALL_TASKS, "test": (*TASKS, LONG), "rates": TASKS, "best": SMALL_TASKS}
PARTS |= {"collapse": ("collapse",), "page": ()}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--runs", type=Path, default=Path("runs/study"), help="for the starting models and the runs")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one core")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the runs
    torch.set_num_threads(1)
    study = Study(Sizes(), options.runs, options.results, options.workers)
    for part in filter(options.parts.__contains__, PARTS):
        for task in PARTS[part]:
            getattr(study, part)(task)
    if "page" in options.parts:
        write_page(options.results, Path(__file__).parents[2] / "docs")
