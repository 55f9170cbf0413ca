"""From graded samples to `results.json`, and to a table."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_zvp.method.scores import estimate_share, problem_scores


def summarise(samples: Mapping[str, Mapping[int, list[dict[str, Any]]]], k: int) -> dict[str, Any]:
    """Scores and 95% intervals from each benchmark's samples by problem. Unreadable gold answers are left out."""
    details: dict[str, dict[str, Any]] = {}
    scores = {}
    for name, problems in samples.items():
        graded = {key: group for key, group in sorted(problems.items()) if group[0]["correct"] is not None}
        right = [sum(sample["correct"] for sample in group) for group in graded.values()]
        everything = [sample for group in problems.values() for sample in group]
        scores[name] = problem_scores(right, k)
        details[name] = {
            "right": right,
            "unreadable": len(problems) - len(graded),
            "cut_off": fmean(sample["truncated"] for sample in everything),
            "mean_length": fmean(sample["length"] for sample in everything),
            "intervals": {metric: estimate_share([values])[1:] for metric, values in scores[name].items()},
        }
    means = {metric: estimate_share([s[metric] for s in scores.values()]) for metric in problem_scores([], k)}
    return {
        "benchmarks": {name: {metric: fmean(values) for metric, values in s.items()} for name, s in scores.items()},
        "mean": {metric: estimate.mean for metric, estimate in means.items()},
        "mean_intervals": {metric: estimate[1:] for metric, estimate in means.items()},
        "details": details,
    }


def print_results(results: dict[str, Any]) -> None:
    """Show Acc@K and Pass@K in percent, with their intervals."""
    k = results["settings"]["num_samples"]
    table = Table("benchmark", "problems", f"Acc@{k} (95%)", f"Pass@{k} (95%)", "cut off", box=None)

    def cells(values: dict[str, float], intervals: dict[str, list[float]]) -> list[str]:
        metrics = (f"acc@{k}", f"pass@{k}")
        return [f"{values[m]:.1%} ({100 * intervals[m][0]:.1f} to {100 * intervals[m][1]:.1f})" for m in metrics]

    for name, values in results["benchmarks"].items():
        details = results["details"][name]
        shown = cells(values, details["intervals"])
        table.add_row(Text(name), str(len(details["right"])), *shown, f"{details['cut_off']:.0%}")
    table.add_row("mean", "", *cells(results["mean"], results["mean_intervals"]), "")
    Console().print(table)
