"""Run the study of PROTOCOL.md and write docs/study.md. Runs that the tables already hold are not repeated."""

import argparse
from pathlib import Path

from benchmarks.study.page import write_page
from benchmarks.study.plan import Plan
from benchmarks.study.schedule import run_study

PARTS = ["sums", "collapse", "page"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tables", type=Path, default=Path(__file__).parent, help="an empty folder repeats every run")
    parser.add_argument("--models", type=Path, default=Path("runs/study"), help="where the starting models are kept")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one core")
    options = parser.parse_args()
    options.tables.mkdir(parents=True, exist_ok=True)
    run_study(Plan(), options.tables, options.models, options.parts, options.workers)
    if "page" in options.parts:
        write_page(options.tables, Path(__file__).parents[2] / "docs")
