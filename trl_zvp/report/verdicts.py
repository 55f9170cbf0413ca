"""From the scores of runs to each method's verdict, for `compare` and for the report."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_zvp.method.gains import show
from trl_zvp.method.verdicts import POINT, UNDECIDED, gain_over_start, paired_difference

Score = dict[str, Any]  # what `_score.json` holds
_COSTS = ("updates", "rollouts", "generated_tokens", "seconds")


def _done(runs: Mapping[str, Mapping[int, Score]]) -> dict[str, dict[int, Score]]:
    return {name: {seed: s for seed, s in sorted(seeds.items()) if "failed" not in s} for name, seeds in runs.items()}


def paired_seeds(runs: Mapping[str, Mapping[int, Score]]) -> dict[str, int]:
    """How many seeds each method has finished that the first has finished too."""
    done = _done(runs)
    return {name: len(seeds.keys() & next(iter(done.values())).keys()) for name, seeds in done.items()}


def judge_methods(
    runs: Mapping[str, Mapping[int, Score]], start: Score | None = None, plan: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Takes each method's runs by seed. The first method is the baseline. Gives the content of `comparison.json`.

    The `looks` of `plan` are the numbers of seeds with which each method has been given a verdict.
    """
    done, plan = _done(runs), plan or {}
    everything = [score for seeds in done.values() for score in seeds.values()] + ([start] if start else [])
    # Each run may look right-or-wrong by itself, though one was right at 1 and another at 2.
    values = {round(value, 6) for score in everything for value in score.get("values", ())}
    is_one_scale = sum(value >= 1 for value in values) <= 1 and sum(value <= 0 for value in values) <= 1
    key = "accuracy" if is_one_scale and all(score.get("accuracy") is not None for score in everything) else "reward"
    scores = {name: {str(seed): score[key] for seed, score in seeds.items()} for name, seeds in done.items()}
    resolution = max((score.get("resolution", 0.0) for score in everything), default=0.0) * (key == "accuracy")
    flags = {
        name: sorted({flag for s in seeds.values() for flag in s.get("flags", ())}) for name, seeds in done.items()
    }

    def error(score: Score) -> float:
        """An earlier release stored none, so an accuracy gets the largest that it could have."""
        return max(score.get("errors", {}).get(key, math.sqrt(resolution) / 2), resolution)

    methods, baseline = {}, next(iter(runs))
    for (name, seeds), count in zip(done.items(), paired_seeds(runs).values(), strict=True):
        looks = [n for n in plan["looks"].get(name, ()) if n > 1] if "looks" in plan else [count]
        look = 1 + sum(n < count for n in looks)
        difference = paired_difference(scores[name], scores[baseline], max(len(runs) - 1, 1), resolution, look)
        if difference and (flags[name] or flags[baseline] or count not in looks):
            why = "not all runs are finished" if not (flags[name] or flags[baseline]) else "its runs are not alike"
            difference |= {"verdict": UNDECIDED, "withheld": why}
        gain = None
        if start and seeds:
            own = fmean(map(error, seeds.values()))
            gain = gain_over_start(list(scores[name].values()), own, start[key], error(start), len(runs), look)
        costs = {cost: [score[cost] for score in seeds.values() if score.get(cost) is not None] for cost in _COSTS}
        methods[name] = {
            "scores": scores[name],
            "difference": None if name == baseline else difference,
            "gain": gain,
            "flags": flags[name],
            "tuned": (plan.get("tuned") or {}).get(name),
            "cost": {cost: fmean(each) if each else None for cost, each in costs.items()},
            "failed": {str(seed): score["failed"] for seed, score in sorted(runs[name].items()) if "failed" in score},
        }
    sampling = "; ".join(dict.fromkeys(score["sampling"] for score in everything if score.get("sampling")))
    return {
        "metric": key,
        "start": start and start[key],
        "baseline": baseline,
        "methods": methods,
        "sampling": sampling,
    }


def _interval(difference: dict[str, Any] | None, metric: str) -> str:
    if not difference:
        return ""
    mean, low, high = (show(difference[name], metric, "+") for name in ("mean", "low", "high"))
    return mean if difference["low"] is None else f"{mean} ({low} to {high})"


def table_rows(comparison: dict[str, Any]) -> list[list[str]]:
    """The header, the starting model, and a row for each method. Costs are means over seeds."""
    metric = comparison["metric"]
    score = "accuracy, %" if metric == "accuracy" else "mean reward"
    rows = [["method", "seeds", score, "difference (95%)", "updates", "rollouts", "tokens", "seconds"]]
    if comparison["start"] is not None:
        rows.append(["starting model", "", show(comparison["start"], metric), *[""] * 5])
    for name, method in comparison["methods"].items():
        scores, failed = list(method["scores"].values()), len(method["failed"])
        costs = ["-" if method["cost"][cost] is None else f"{method['cost'][cost]:,.0f}" for cost in _COSTS]
        seeds = f"{len(scores)}" + f" ({failed} failed)" * bool(failed)
        rows.append(
            [
                name,
                seeds,
                show(fmean(scores) if scores else None, metric),
                _interval(method["difference"], metric),
                *costs,
            ]
        )
    return rows


def sentences(comparison: dict[str, Any]) -> Iterator[str]:
    """Whether each method beat the start, then how it compares with the baseline, then what to keep in mind."""
    metric, baseline, methods = comparison["metric"], comparison["baseline"], comparison["methods"]
    unit, point = (" points", "a point") if metric == "accuracy" else ("", "0.01")
    gains = {name: method["gain"] for name, method in methods.items() if method.get("gain")}
    for name, gain in gains.items():
        how = {"better": "beat", "worse": "is WORSE than", UNDECIDED: "has not been shown to beat"}[gain["verdict"]]
        tuned = ", ".join(f"{key} {value:g}" for key, value in (methods[name].get("tuned") or {}).items())
        yield f"{name}{f', tuned to {tuned},' * bool(tuned)} {how} the starting model: {_interval(gain, metric)}{unit}."
    # A wide interval around a large gain wants more seeds. One around nothing wants another rate.
    learned = not gains or any(g["verdict"] == "better" or g["mean"] > max(POINT, -g["low"]) for g in gains.values())
    if not learned:
        is_tuned = any(method.get("tuned") for method in methods.values())
        advice = "Check the reward and the data with `trl-zvp probe`" if is_tuned else "Find learning rates with --tune"
        yield f"No method has learned, so more seeds won't help. {advice}, or train for longer."
    for name, method in methods.items():
        difference = method["difference"]
        amount = difference and f"{_interval(difference, metric)}{unit} over {difference['seeds']} seeds"
        if name == baseline:
            pass
        elif difference is None:
            yield f"{name}: no seed has finished for both it and {baseline}."
        elif difference["low"] is None:
            yield f"{name} against {baseline}: {_interval(difference, metric)}{unit}, but one seed gives no verdict."
        elif "withheld" in difference:
            yield f"{name} against {baseline}: {amount}, but there is no verdict, as {difference['withheld']}."
        elif difference["verdict"] != UNDECIDED:
            yield f"{name} is {difference['verdict']} than {baseline}: {amount}."
        else:
            needed = difference["seeds_needed"]
            outlook = f"About {needed} seeds would" if needed > difference["seeds"] else "These seeds already"
            yield f"{name} against {baseline}: {UNDECIDED}, {amount}." + f" {outlook} resolve {point}." * learned
        for flag in method.get("flags", ()):
            yield f"A run of {name} {flag}."
        for seed, reason in method["failed"].items():
            yield f"{name} failed on seed {seed}, which its scores leave out: {reason}"
    if 0 < (seeds := min(len(method["scores"]) for method in methods.values())) < 14:
        yield (
            f"A few seeds can miss a rare collapse: with {seeds}, one that strikes every fifth run goes unseen "
            f"{0.8**seeds:.0%} of the time."
        )


def print_comparison(comparison: dict[str, Any]) -> None:
    header, *rows = table_rows(comparison)
    table, console = Table(*header, box=None), Console()
    for row in rows:
        table.add_row(*map(Text, row))
    console.width = max(console.width, 110)
    console.print(table)
    print(f"Sampling: {comparison['sampling'] or 'that of training'}.", "", *sentences(comparison), sep="\n")
