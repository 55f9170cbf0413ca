"""From graded samples to `results.json`, and to a table."""

import itertools
from collections.abc import Mapping
from statistics import fmean

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_zvp.errors import InputError
from trl_zvp.method.gains import show_interval
from trl_zvp.method.rollouts import Rollouts
from trl_zvp.method.scores import Estimate, counting_repeats_once, estimate_mean, estimate_share, problem_scores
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
    scores, details, k, first = {}, {}, judged.right.size(1), 0
    for name, problems in samples.items():
        own = _details(name, problems, judged.select(slice(first, first + len(problems))), records[name], binary)
        scores[name], own["intervals"] = _means_and_intervals([own], k)
        details[name], first = own, first + len(problems)
    mean, intervals = _means_and_intervals(list(details.values()), k)
    return {"benchmarks": scores, "mean": mean, "mean_intervals": intervals, "details": details}


def _means_and_intervals(benchmarks: list[Record], k: int) -> tuple[Record, Record]:
    means, intervals = {}, {}
    for metric in scores_by_problem(benchmarks[0], k):
        means[metric], *intervals[metric] = estimate(metric, benchmarks, k)
    return means, intervals


def _details(name: str, problems: Samples, judged: Rollouts, record: Record, binary: bool) -> Record:
    ungraded, responses = int((~judged.graded).sum()), judged.correctness.numel()
    if ungraded > responses / 2:
        raise InputError(
            f"{name}: the rewards gave None for {ungraded:,} of {responses:,} responses, so a score on the rest would "
            "mislead. samples.jsonl holds them all. Check the gold answers and the reward, and use another output_dir."
        )
    is_scored = judged.graded.any(dim=1)
    scored, rows = judged.select(is_scored), list(itertools.compress(problems, is_scored))
    everything = [sample for group in problems.values() for sample in group]
    details: Record = {"mean_rewards": scored.mean_rewards.tolist()}
    if binary:
        details = {"right": scored.right.sum(dim=1).tolist(), "graded": scored.graded.sum(dim=1).tolist()}
        details["undecided"] = int(((judged.verdicts == 0) & judged.graded).sum())
    if "tool_calls" in everything[0]:
        details["tool_calls"] = fmean(sample["tool_calls"] for sample in everything)
    if repeats := record.get("repeats"):
        details["distinct"] = [repeats.get(str(row), row) for row in rows]
    rewards = {}
    for reward in everything[0].get("rewards", ()):
        if values := [sample["rewards"][reward] for sample in everything if sample["rewards"][reward] is not None]:
            rewards[reward] = fmean(values)
    return details | {
        "ungraded": ungraded,
        "unreadable": len(problems) - len(rows),
        "cut_off": fmean(sample["truncated"] for sample in everything),
        "mean_length": fmean(sample["length"] for sample in everything),
        "rewards": rewards,
        **{key: record.get(key) for key in ("digest", "split", "shortened")},
    }


def print_table(rows: list[list[str]]) -> None:
    """The first row is the header. No cell is read as markup, and none is wrapped."""
    table = Table(*rows[0], box=None)
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    Console(width=1000).print(table)


def print_results(results: Record) -> None:
    """Show Acc@K and Pass@K in percent, or the mean reward, with their intervals."""
    settings, k = results["settings"], results["settings"]["num_samples"]
    titles = (
        {"reward": "mean reward"} if "reward" in results["mean"] else {f"acc@{k}": f"Acc@{k}", f"pass@{k}": f"Pass@{k}"}
    )
    has_ungraded = any(details["ungraded"] for details in results["details"].values())

    def cells(means: Record, intervals: Record) -> dict[str, str]:
        return {f"{titles[m]} (95%)": show_interval([means[m], *intervals[m]], m, unit="%") for m in titles}

    rows = []
    for name, details in results["details"].items():
        problems = len(details.get("right") or details["mean_rewards"])
        row = {"benchmark": name, "problems": str(problems)} | cells(results["benchmarks"][name], details["intervals"])
        row["cut off"] = f"{details['cut_off']:.0%}"
        if has_ungraded:
            row["ungraded"] = f"{details['ungraded']:,} of {k * (problems + details['unreadable']):,}"
        if settings["tools"]:
            row["tool calls"] = f"{details['tool_calls']:.2f}"
        rows.append(list(row.values()))
    print_table([list(row), *rows, ["mean", "", *cells(results["mean"], results["mean_intervals"]).values()]])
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
