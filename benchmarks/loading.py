"""CPU time and memory of `load_problems` at 17,000 rows and at ten times that."""

import tempfile
import time
from pathlib import Path

import datasets

from benchmarks.measure import in_fresh_process, peak_mib, print_row, reset_peak
from trl_zvp import load_problems


def write(path: Path, rows: int) -> None:
    problems = [f"Problem {n}: " + "Find the value of $\\frac{x}{y}$, given the above. " * 6 for n in range(rows)]
    answers = [f"\\frac{{{n}}}{{7}}" for n in range(rows)]
    data = datasets.Dataset.from_dict({"problem": problems, "answer": answers, "level": range(rows)})
    {".jsonl": data.to_json, ".csv": data.to_csv, ".parquet": data.to_parquet}[path.suffix](path)


def measure(path: Path) -> tuple[float, float]:
    datasets.disable_progress_bars()
    before, start = reset_peak("cpu"), time.process_time()
    load_problems(path, deduplicate=True)
    return time.process_time() - start, peak_mib("cpu") - before


def compare(rows: int) -> None:
    datasets.disable_progress_bars()
    print_row("format", f"{rows:,} rows", f"{10 * rows:,} rows", "time ratio", "memory ratio", header=True)
    with tempfile.TemporaryDirectory() as scratch:
        for suffix in (".jsonl", ".csv", ".parquet"):
            results = []
            for size in (rows, 10 * rows):
                write(path := Path(scratch, f"{size}{suffix}"), size)
                results.append(in_fresh_process(measure, path))
            ratios = [f"{large / small:.1f}" for small, large in zip(*results, strict=True)]
            print_row(suffix[1:], *(f"{seconds:.1f} s, {mib:.0f} MiB" for seconds, mib in results), *ratios)


if __name__ == "__main__":
    compare(17_000)
