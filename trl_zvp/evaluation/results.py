"""From graded samples to `results.json`, and to a table."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_zvp.errors import InputError
from trl_zvp.method.judge import is_right_or_wrong
from trl_zvp.method.scores import Estimate, counting_repeats_once, estimate_mean, estimate_share, problem_scores

Samples = Mapping[int, list[dict[str, Any]]]  # by problem


def scores_by_problem(details: dict[str, Any], k: int) -> dict[str, list[float]]:
    """Each metric's value for each problem of a benchmark."""
    return problem_scores(details["right"], k) if "right" in details else {"reward": details["mean_rewards"]}


def estimate(metric: str, benchmarks: list[dict[str, Any]], k: int) -> Estimate:
    """The mean over the benchmarks with these `details`."""
    scores = [scores_by_problem(details, k)[metric] for details in benchmarks]
    kind = estimate_mean if metric == "reward" else estimate_share
    return counting_repeats_once(kind, scores, [details.get("distinct") for details in benchmarks])


def summarise(
    samples: Mapping[str, Samples], records: Mapping[str, Any], k: int, has_threshold: bool
) -> dict[str, Any]:
    """Scores and 95% intervals for each benchmark. A problem that got no reward is left out."""
    values = [s.get("reward") for problems in samples.values() for group in problems.values() for s in group]
    binary = has_threshold or is_right_or_wrong([value for value in values if value is not None])
    details = {name: _details(name, problems, records[name], binary) for name, problems in samples.items()}
    metrics = list(scores_by_problem(next(iter(details.values())), k))
    scores = {name: {metric: estimate(metric, [d], k) for metric in metrics} for name, d in details.items()}
    means = {metric: estimate(metric, list(details.values()), k) for metric in metrics}
    for name, estimates in scores.items():
        details[name]["intervals"] = {metric: value[1:] for metric, value in estimates.items()}
    return {
        "benchmarks": {name: {metric: value.mean for metric, value in s.items()} for name, s in scores.items()},
        "mean": {metric: value.mean for metric, value in means.items()},
        "mean_intervals": {metric: value[1:] for metric, value in means.items()},
        "details": details,
    }


def _details(name: str, problems: Samples, record: dict[str, Any], binary: bool) -> dict[str, Any]:
    field = "correct" if binary else "reward"
    graded = {row: [s[field] for s in group] for row, group in sorted(problems.items())}
    graded = {row: values for row, values in graded.items() if None not in values}
    if not graded:
        raise InputError(f"{name}: the rewards gave None for every problem, so there is nothing to report.")
    everything = [sample for group in problems.values() for sample in group]
    details = (
        {"right": list(map(sum, graded.values()))} if binary else {"mean_rewards": list(map(fmean, graded.values()))}
    )
    if repeats := record.get("repeats"):
        details["distinct"] = [repeats.get(str(row), row) for row in graded]
    each = {
        key: [s["rewards"][key] for s in everything if s["rewards"][key] is not None]
        for key in everything[0].get("rewards", ())
    }
    return details | {
        "unreadable": len(problems) - len(graded),
        "cut_off": fmean(sample["truncated"] for sample in everything),
        "mean_length": fmean(sample["length"] for sample in everything),
        "rewards": {key: fmean(values) for key, values in each.items() if values},
        **{key: record.get(key) for key in ("digest", "split", "shortened")},
    }


def print_results(results: dict[str, Any]) -> None:
    """Show Acc@K and Pass@K in percent, or the mean reward, with their intervals."""
    k = results["settings"]["num_samples"]
    metrics = ["reward"] if "reward" in results["mean"] else [f"acc@{k}", f"pass@{k}"]
    titles = [f"{'mean reward' if metric == 'reward' else metric.capitalize()} (95%)" for metric in metrics]
    table = Table("benchmark", "problems", *titles, "cut off", box=None)

    def cell(metric: str, value: float, low: float, high: float) -> str:
        return (
            f"{value:.3f} ({low:.3f} to {high:.3f})"
            if metric == "reward"
            else f"{value:.1%} ({100 * low:.1f} to {100 * high:.1f})"
        )

    for name, values in results["benchmarks"].items():
        details = results["details"][name]
        shown = [cell(metric, values[metric], *details["intervals"][metric]) for metric in metrics]
        table.add_row(
            Text(name), str(len(scores_by_problem(details, k)[metrics[0]])), *shown, f"{details['cut_off']:.0%}"
        )
    table.add_row("mean", "", *(cell(m, results["mean"][m], *results["mean_intervals"][m]) for m in metrics), "")
    Console().print(table)
    splits = [f" Of {name}, the {d['split']} split." for name, d in results["details"].items() if d["split"]]
    print(f"Scored with {', '.join(results['settings']['rewards'])}.{''.join(splits)}")
