"""Run whatever the tables still lack."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.study import runs, tables
from benchmarks.study.plan import COLLAPSE_METHODS, MAIN, METHODS, REGIMES, Plan


def best_learning_rate(folder: Path, regime: str, method: str) -> float:
    """The search's winner. A variant takes that of the method that it varies."""
    key = {"regime": regime, "method": method if method in MAIN else METHODS[method].trainer}
    scores: dict[float, list[float]] = {}
    for row in tables.read(folder, "search"):
        if tables.matches(row, key):
            scores.setdefault(float(row["learning_rate"]), []).append(float(row["validation_accuracy"]))
    return max(sorted(scores), key=lambda rate: fmean(scores[rate]))


def _grid(**values: Iterable[Any]) -> list[dict[str, Any]]:
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def run_study(plan: Plan, folder: Path, models: Path, parts: Iterable[str], workers: int) -> None:
    """`parts` holds "sums" for runs 1 and 2, and "collapse" for run 3. The tables are written in `folder`."""
    runs.use_one_core()
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, spawn, runs.use_one_core) if workers > 1 else ThreadPoolExecutor(1)

    def complete(table: str, run: Callable[..., tables.Rows], keys: list[dict[str, Any]]) -> None:
        done = tables.read(folder, table)
        missing = [key for key in keys if not any(tables.matches(row, key) for row in done)]
        started = {pool.submit(run, plan, models, **key): key for key in missing}
        for number, future in enumerate(as_completed(started), len(keys) - len(missing) + 1):
            tables.store(folder, started[future], future.result())
            print(f"{table} {number}/{len(keys)}: {started[future]}", flush=True)

    try:
        if "sums" in parts:
            runs.prepare_starts(plan, models)
            complete("starts", runs.start, _grid(regime=REGIMES))
            trials = _grid(regime=REGIMES, method=MAIN, seed=plan.search_seeds, learning_rate=plan.learning_rates)
            complete("search", runs.search, trials)
            keys = _grid(regime=["hard"], method=METHODS, seed=plan.seeds)
            keys += _grid(regime=["easy"], method=MAIN, seed=plan.seeds)
            for key in keys:
                key["learning_rate"] = best_learning_rate(folder, key["regime"], key["method"])
            complete("results", runs.result, keys)
        if "collapse" in parts:
            for prompts, methods in COLLAPSE_METHODS.items():
                complete("collapse", runs.collapse, _grid(prompts=[prompts], seed=plan.collapse_seeds, method=methods))
    finally:
        pool.shutdown(cancel_futures=True)
