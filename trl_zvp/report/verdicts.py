"""From the scores of runs to each method's verdict, for `compare` and for the report."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, Literal, NotRequired, TypedDict

from trl_zvp.evaluation.results import print_table
from trl_zvp.method.gains import ByProblem, Metric, show, show_interval
from trl_zvp.method.verdicts import POINT, UNDECIDED, gain_over_start, paired_difference

METRICS: tuple[Metric, ...] = ("accuracy", "reward")
_COSTS: tuple[Literal["updates", "rollouts", "generated_tokens", "seconds"], ...]
_COSTS = ("updates", "rollouts", "generated_tokens", "seconds")


class RunScore(TypedDict, total=False):
    """What `_score.json` holds. A run that `failed` has only its label and seed beside that."""

    label: str
    seed: int
    failed: str
    accuracy: float | None  # `None` unless the reward is right or wrong
    reward: float
    errors: dict[Metric, float]  # standard errors, from sampling
    resolution: float  # the accuracy of one response
    values: list[float]  # the lowest and highest correctness reward
    by_problem: ByProblem
    sampling: str
    scoring_seconds: float
    updates: int
    rollouts: int
    generated_tokens: int
    seconds: float
    sft_seconds: float  # those of them in the supervised stage, for a trial
    alarms: list[str]
    flags: list[str]


class ComparisonPlan(TypedDict, total=False):
    """What `_plan.json` holds. `looks` are the numbers of seeds with which each method has been given a verdict."""

    description: dict[str, object]  # a `RunRecord`
    budget: tuple[str, float, int]
    methods: list[str]
    seeds: list[int]
    looks: dict[str, list[int]]
    tuned: dict[str, dict[str, float]] | None


class MethodResult(TypedDict):
    scores: dict[str, float]
    difference: dict[str, Any] | None
    gain: dict[str, Any] | None
    flags: list[str]
    tuned: dict[str, float] | None
    cost: dict[str, float | None]
    failed: dict[str, str]


class Comparison(TypedDict):
    """What `comparison.json` holds. docs/files.md describes it."""

    metric: Metric
    start: float | None
    baseline: str
    methods: dict[str, MethodResult]
    sampling: str
    source: NotRequired[str]  # of a report's scores


def listed(settings: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in settings.items())


def _finished(runs: Mapping[str, Mapping[int, RunScore]]) -> dict[str, dict[int, RunScore]]:
    return {name: {seed: s for seed, s in sorted(seeds.items()) if "failed" not in s} for name, seeds in runs.items()}


def paired_seeds(runs: Mapping[str, Mapping[int, RunScore]]) -> dict[str, int]:
    """How many seeds each method has finished that the first has finished too."""
    done = _finished(runs)
    return {name: len(seeds.keys() & next(iter(done.values())).keys()) for name, seeds in done.items()}


def _common_metric(scores: list[RunScore]) -> Metric:
    """Each run may look right-or-wrong by itself, though one was right at 1 and another at 2."""
    values = {round(value, 6) for score in scores for value in score.get("values", ())}
    is_one_scale = sum(value >= 1 for value in values) <= 1 and sum(value <= 0 for value in values) <= 1
    return "accuracy" if is_one_scale and all(score.get("accuracy") is not None for score in scores) else "reward"


def compare_methods(
    runs: Mapping[str, Mapping[int, RunScore]], start: RunScore | None = None, plan: ComparisonPlan | None = None
) -> Comparison:
    """Takes each method's runs by seed. The first method is the baseline."""
    done, plan = _finished(runs), plan or {}
    everything = [score for seeds in done.values() for score in seeds.values()] + ([start] if start else [])
    key, resolution = _common_metric(everything), 0.0
    if key == "accuracy":
        resolution = max((score.get("resolution", 0.0) for score in everything), default=0.0)
    scores = {name: {str(seed): score[key] or 0.0 for seed, score in seeds.items()} for name, seeds in done.items()}
    flags = {name: sorted({x for s in seeds.values() for x in s.get("flags", ())}) for name, seeds in done.items()}

    def error(score: RunScore) -> float:
        """An earlier release stored none, so an accuracy gets the largest that it could have."""
        return max(score.get("errors", {}).get(key, math.sqrt(resolution) / 2), resolution)

    methods, baseline = {}, next(iter(runs))
    for (name, seeds), count in zip(done.items(), paired_seeds(runs).values(), strict=True):
        looks = [n for n in plan["looks"].get(name, ()) if n > 1] if "looks" in plan else [count]
        look = 1 + sum(n < count for n in looks)
        difference = paired_difference(scores[name], scores[baseline], max(len(runs) - 1, 1), resolution, look)
        if difference and (flags[name] or flags[baseline]):
            difference |= {"verdict": UNDECIDED, "withheld": "its runs are not alike"}
        elif difference and count not in looks:
            difference |= {"verdict": UNDECIDED, "withheld": "not all runs are finished"}
        gain = None
        if start and seeds:
            own = fmean(map(error, seeds.values()))
            gain = gain_over_start(list(scores[name].values()), own, start[key] or 0.0, error(start), len(runs), look)
        costs = {cost: [score[cost] for score in seeds.values() if score.get(cost) is not None] for cost in _COSTS}
        methods[name] = MethodResult(
            scores=scores[name],
            difference=None if name == baseline else difference,
            gain=gain,
            flags=flags[name],
            tuned=(plan.get("tuned") or {}).get(name),
            cost={cost: fmean(each) if each else None for cost, each in costs.items()},
            failed={str(seed): score["failed"] for seed, score in sorted(runs[name].items()) if "failed" in score},
        )
    sampling = "; ".join(dict.fromkeys(score["sampling"] for score in everything if score.get("sampling")))
    before = start[key] if start else None
    return Comparison(metric=key, start=before, baseline=baseline, methods=methods, sampling=sampling)


def _interval(difference: Mapping[str, float | None] | None, metric: Metric) -> str:
    return show_interval([difference[end] for end in ("mean", "low", "high")], metric, "+") if difference else ""


def table_rows(comparison: Comparison) -> list[list[str]]:
    """The header, the starting model, and a row for each method. Costs are means over seeds."""
    metric = comparison["metric"]
    score = "accuracy, %" if metric == "accuracy" else "mean reward"
    rows = [["method", "seeds", score, "difference (95%)", "updates", "rollouts", "tokens", "seconds"]]
    if comparison["start"] is not None:
        rows.append(["starting model", "", show(comparison["start"], metric), *[""] * 5])
    for name, method in comparison["methods"].items():
        scores, failed = list(method["scores"].values()), len(method["failed"])
        costs = ["-" if method["cost"][cost] is None else f"{method['cost'][cost]:,.0f}" for cost in _COSTS]
        seeds = f"{len(scores)} ({failed} failed)" if failed else str(len(scores))
        mean = show(fmean(scores) if scores else None, metric)
        rows.append([name, seeds, mean, _interval(method["difference"], metric), *costs])
    return rows


def has_learned(comparison: Comparison) -> bool:
    """A wide interval around a large gain wants more seeds. One around nothing wants another rate."""
    gains = [method["gain"] for method in comparison["methods"].values() if method["gain"]]
    return not gains or any(gain["verdict"] == "better" or gain["mean"] > max(POINT, -gain["low"]) for gain in gains)


def sentences(comparison: Comparison) -> Iterator[str]:
    """Whether each method beat the start, then how it compares with the baseline, then what to keep in mind."""
    metric, baseline, methods = comparison["metric"], comparison["baseline"], comparison["methods"]
    unit = " points" if metric == "accuracy" else ""
    verbs = {"better": "beat", "worse": "is WORSE than", UNDECIDED: "has not been shown to beat"}
    for name, method in methods.items():
        if gain := method["gain"]:
            subject = f"{name}, tuned to {listed(method['tuned'])}," if method["tuned"] else name
            yield f"{subject} {verbs[gain['verdict']]} the starting model: {_interval(gain, metric)}{unit}."
    if not has_learned(comparison):
        is_tuned = any(method["tuned"] for method in methods.values())
        advice = "Check the reward and the data with `trl-zvp probe`" if is_tuned else "Find learning rates with --tune"
        yield f"No method has learned, so more seeds won't help. {advice}, or train for longer."
    for name, method in methods.items():
        if name != baseline:
            yield _against_baseline(name, comparison, unit)
        for flag in method["flags"]:
            yield f"A run of {name} {flag}."
        for seed, reason in method["failed"].items():
            yield f"{name} failed on seed {seed}, which its scores leave out: {reason}"
    if 0 < (seeds := min(len(method["scores"]) for method in methods.values())) < 14:
        yield (
            f"A few seeds can miss a rare collapse: with {seeds}, one that strikes every fifth run goes unseen "
            f"{0.8**seeds:.0%} of the time."
        )


def _against_baseline(name: str, comparison: Comparison, unit: str) -> str:
    baseline, difference = comparison["baseline"], comparison["methods"][name]["difference"]
    if difference is None:
        return f"{name}: no seed has finished for both it and {baseline}."
    amount = _interval(difference, comparison["metric"]) + unit
    if difference["low"] is None:
        return f"{name} against {baseline}: {amount}, but one seed gives no verdict."
    amount += f" over {difference['seeds']} seeds"
    if "withheld" in difference:
        return f"{name} against {baseline}: {amount}, but there is no verdict, as {difference['withheld']}."
    if difference["verdict"] != UNDECIDED:
        return f"{name} is {difference['verdict']} than {baseline}: {amount}."
    sentence, needed = f"{name} against {baseline}: {UNDECIDED}, {amount}.", difference["seeds_needed"]
    if not has_learned(comparison):
        return sentence
    outlook = f"About {needed} seeds would" if needed > difference["seeds"] else "These seeds already"
    return f"{sentence} {outlook} resolve {'a point' if unit else '0.01'}."


def print_comparison(comparison: Comparison) -> None:
    print_table(table_rows(comparison))
    print(f"Sampling: {comparison['sampling'] or 'that of training'}.", "", *sentences(comparison), sep="\n")
