"""From the scores of runs to each method's verdict, for `compare` and for the report."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_zvp.method.verdicts import UNDECIDED, paired_difference

Score = dict[str, Any]  # what `_score.json` holds
_COSTS = ("updates", "rollouts", "generated_tokens", "seconds")


def judge_methods(runs: Mapping[str, Mapping[int, Score]], start: Score | None = None) -> dict[str, Any]:
    """Takes each method's runs by seed. The first method is the baseline. Gives the content of `comparison.json`."""
    done = {name: {seed: s for seed, s in sorted(seeds.items()) if "failed" not in s} for name, seeds in runs.items()}
    everything = [score for seeds in done.values() for score in seeds.values()] + [start] * bool(start)
    key = "accuracy" if all(score and score.get("accuracy") is not None for score in everything) else "reward"
    scores = {name: {str(seed): score[key] for seed, score in seeds.items()} for name, seeds in done.items()}
    resolution = max((score.get("resolution", 0.0) for score in everything if score), default=0.0)
    methods, baseline = {}, next(iter(runs))
    for name, seeds in done.items():
        difference = paired_difference(scores[name], scores[baseline], max(len(runs) - 1, 1), resolution)
        costs = {cost: [score[cost] for score in seeds.values() if score.get(cost) is not None] for cost in _COSTS}
        methods[name] = {
            "scores": scores[name],
            "difference": None if name == baseline else difference,
            "cost": {cost: fmean(values) if values else None for cost, values in costs.items()},
            "failed": {str(seed): score["failed"] for seed, score in sorted(runs[name].items()) if "failed" in score},
        }
    sampling = "; ".join(dict.fromkeys(score["sampling"] for score in everything if score and score.get("sampling")))
    return {
        "metric": key,
        "start": start and start[key],
        "baseline": baseline,
        "methods": methods,
        "sampling": sampling,
    }


def _show(value: float | None, metric: str, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{100 * value:{sign}.1f}" if metric == "accuracy" else f"{value:{sign}.3f}"


def _interval(difference: dict[str, Any] | None, metric: str) -> str:
    if not difference:
        return ""
    mean, low, high = (_show(difference[name], metric, "+") for name in ("mean", "low", "high"))
    return mean if difference["low"] is None else f"{mean} ({low} to {high})"


def table_rows(comparison: dict[str, Any]) -> list[list[str]]:
    """The header, the starting model, and a row for each method. Costs are means over seeds."""
    metric = comparison["metric"]
    score = "accuracy, %" if metric == "accuracy" else "mean reward"
    rows = [["method", "seeds", score, "difference (95%)", "updates", "rollouts", "tokens", "seconds"]]
    if comparison["start"] is not None:
        rows.append(["starting model", "", _show(comparison["start"], metric), *[""] * 5])
    for name, method in comparison["methods"].items():
        scores, failed = list(method["scores"].values()), len(method["failed"])
        costs = ["-" if method["cost"][cost] is None else f"{method['cost'][cost]:,.0f}" for cost in _COSTS]
        seeds = f"{len(scores)}" + f" ({failed} failed)" * bool(failed)
        rows.append(
            [
                name,
                seeds,
                _show(fmean(scores) if scores else None, metric),
                _interval(method["difference"], metric),
                *costs,
            ]
        )
    return rows


def sentences(comparison: dict[str, Any]) -> Iterator[str]:
    """One for each method but the baseline, and one for each failure."""
    metric, baseline = comparison["metric"], comparison["baseline"]
    unit, point = (" points", "a point") if metric == "accuracy" else ("", "0.01")
    for name, method in comparison["methods"].items():
        difference = method["difference"]
        amount = difference and f"{_interval(difference, metric)}{unit} over {difference['seeds']} seeds"
        if name == baseline:
            pass
        elif difference is None:
            yield f"{name}: no seed has finished for both it and {baseline}."
        elif difference["low"] is None:
            yield f"{name} against {baseline}: {_interval(difference, metric)}{unit}, but one seed gives no verdict."
        elif difference["verdict"] != UNDECIDED:
            yield f"{name} is {difference['verdict']} than {baseline}: {amount}."
        else:
            needed = difference["seeds_needed"]
            outlook = f"About {needed} seeds would" if needed > difference["seeds"] else "These seeds already"
            yield f"{name} against {baseline}: {UNDECIDED}, {amount}. {outlook} resolve {point}."
        for seed, reason in method["failed"].items():
            yield f"{name} failed on seed {seed}, which its scores leave out: {reason}"


def print_comparison(comparison: dict[str, Any]) -> None:
    header, *rows = table_rows(comparison)
    table, console = Table(*header, box=None), Console()
    for row in rows:
        table.add_row(*map(Text, row))
    console.width = max(console.width, 110)
    console.print(table)
    print(f"Sampling: {comparison['sampling'] or 'that of training'}.", "", *sentences(comparison), sep="\n")
