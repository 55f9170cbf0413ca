"""From graded samples to `results.json`, and to a table."""

from collections.abc import Mapping
from statistics import fmean

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_zvp.errors import InputError
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import Estimate, counting_repeats_once, estimate_mean, estimate_share, problem_scores, tally
from trl_zvp.store.files import Record
from trl_zvp.store.sampling import Sampling

Samples = Mapping[int, list[Record]]  # by problem


def scores_by_problem(details: Record, k: int) -> dict[str, list[float]]:
    """Each metric's value for each problem of a benchmark."""
    if "right" not in details:
        return {"reward": details["mean_rewards"]}
    return problem_scores(details["right"], k, details.get("graded"))


def estimate(metric: str, benchmarks: list[Record], k: int) -> Estimate:
    """The mean over the benchmarks with these `details`."""
    scores = [scores_by_problem(details, k)[metric] for details in benchmarks]
    kind = estimate_mean if metric == "reward" else estimate_share
    return counting_repeats_once(kind, scores, [details.get("distinct") for details in benchmarks])


def summarise(samples: Mapping[str, Samples], judged: Rollouts, records: Mapping[str, Record], binary: bool) -> Record:
    """Scores and 95% intervals for each benchmark. `judged` has the groups of all of them, in order."""
    details, k, first = {}, judged.right.size(1), 0
    for name, problems in samples.items():
        details[name] = _details(
            name, problems, judged.select(slice(first, first + len(problems))), records[name], binary
        )
        first += len(problems)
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


def _details(name: str, problems: Samples, judged: Rollouts, record: Record, binary: bool) -> Record:
    counts, rows = tally(judged), list(problems)
    ungraded, responses = int((~judged.correctness.isfinite()).sum()), judged.correctness.numel()
    if ungraded > responses / 2:
        raise InputError(
            f"{name}: the rewards gave None for {ungraded:,} of {responses:,} responses, so a score on the rest would "
            "mislead. samples.jsonl holds them all. Check the gold answers and the reward, and use another output_dir."
        )
    graded = [rows[place] for place in counts["places"]]
    everything = [sample for group in problems.values() for sample in group]
    details: Record = {key: counts[key] for key in (("right", "graded") if binary else ("mean_rewards",))}
    if binary:
        details["undecided"] = int(((judged.verdicts == 0) & judged.correctness.isfinite()).sum())
    if "tool_calls" in everything[0]:
        details["tool_calls"] = fmean(sample["tool_calls"] for sample in everything)
    if repeats := record.get("repeats"):
        details["distinct"] = [repeats.get(str(row), row) for row in graded]
    each = {
        key: [s["rewards"][key] for s in everything if s["rewards"][key] is not None]
        for key in everything[0].get("rewards", ())
    }
    return details | {
        "ungraded": ungraded,
        "unreadable": len(problems) - len(graded),
        "cut_off": fmean(sample["truncated"] for sample in everything),
        "mean_length": fmean(sample["length"] for sample in everything),
        "rewards": {key: fmean(values) for key, values in each.items() if values},
        **{key: record.get(key) for key in ("digest", "split", "shortened")},
    }


def print_results(results: Record) -> None:
    """Show Acc@K and Pass@K in percent, or the mean reward, with their intervals."""
    k = results["settings"]["num_samples"]
    metrics = ["reward"] if "reward" in results["mean"] else [f"acc@{k}", f"pass@{k}"]
    titles = [f"{'mean reward' if metric == 'reward' else metric.capitalize()} (95%)" for metric in metrics]
    settings = results["settings"]
    table = Table("benchmark", "problems", *titles, "cut off", box=None)
    has_ungraded = any(details["ungraded"] for details in results["details"].values())
    if has_ungraded:
        table.add_column("ungraded")
    if settings["tools"]:
        table.add_column("tool calls")

    def cell(metric: str, value: float, low: float, high: float) -> str:
        if metric == "reward":
            return f"{value:.3f} ({low:.3f} to {high:.3f})"
        return f"{value:.1%} ({100 * low:.1f} to {100 * high:.1f})"

    for name, values in results["benchmarks"].items():
        details = results["details"][name]
        problems = len(scores_by_problem(details, k)[metrics[0]])
        shown = [cell(metric, values[metric], *details["intervals"][metric]) for metric in metrics]
        shown.append(f"{details['cut_off']:.0%}")
        if has_ungraded:
            shown.append(f"{details['ungraded']:,} of {k * (problems + details['unreadable']):,}")
        if settings["tools"]:
            shown.append(f"{details['tool_calls']:.2f}")
        table.add_row(Text(name), str(problems), *shown)
    table.add_row("mean", "", *(cell(m, results["mean"][m], *results["mean_intervals"][m]) for m in metrics), "")
    Console().print(table)
    splits = [f" Of {name}, the {d['split']} split." for name, d in results["details"].items() if d["split"]]
    names = dict.fromkeys([*settings["rewards"], *(name for d in results["details"].values() for name in d["rewards"])])
    print(f"Sampling: {Sampling.of(settings)}.\nScored with {', '.join(names)}.{''.join(splits)}")
    if has_ungraded:
        print("The ungraded responses got None from the reward, and are left out of the scores.")
    if undecided := sum(details.get("undecided", 0) for details in results["details"].values()):
        print(
            f"The rewards disagree on {undecided} responses, which count as not right. Name the reward that says right "
            "or wrong with --zvp_correctness_reward."
        )
