"""Write the tables and the figure of docs/study.md. Each table stands between two comments that name it."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.study import figure
from benchmarks.study.comparisons import best_rate, searched
from benchmarks.study.plan import CANDIDATES, COLLAPSED_LENGTH, REGIMES
from trl_zvp.method.verdicts import UNDECIDED
from trl_zvp.store.files import read_json

Table = Iterator[list[str]]  # the header first
_STARTS = {
    "accuracy": ("accuracy", ".1%"),
    "all_wrong": ("all-wrong groups", ".0%"),
    "all_right": ("all-right groups", ".0%"),
    "distinct_right": ("distinct right responses to a problem, in 64 samples", ".1f"),
    "solved_in_several_ways": ("problems solved in several ways", ".0%"),
    "fork_share": ("moves of right responses that are forks", ".0%"),
    "peak_at_fork": ("right responses whose entropy peaks at a fork", ".1%"),
    "entropy_at_forks": ("entropy at forks, nats", ".2f"),
    "entropy_elsewhere": ("entropy at other moves", ".2f"),
}


def _score(method: dict[str, Any]) -> list[str]:
    """The mean, and the difference from GRPO's in points. A verdict is in bold."""
    mean, difference = f"{fmean(method['scores'].values()):.1%}", method["difference"]
    if difference is None:
        return [mean, ""]
    text = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * difference[name] for name in ("mean", "low", "high")))
    return [mean, text if difference["verdict"] == UNDECIDED else f"**{text}**"]


def _starts(results: Path) -> Table:
    yield ["starting model", *(f"`{regime}`" for regime in REGIMES)]
    starts = [read_json(results / regime / "start.json") for regime in REGIMES]
    for name, (title, form) in _STARTS.items():
        yield [title, *(format(start[name], form) for start in starts)]


def _methods(folder: Path) -> Table:
    yield [
        *("method", "seeds", "rate", "equal rollouts: updates", "Acc@8", "minus GRPO's"),
        *("equal seconds: rollouts", "Acc@8", "minus GRPO's"),
    ]
    search, rollouts, seconds = (read_json(folder / n / "comparison.json") for n in ("search", "rollouts", "seconds"))
    for name, method in rollouts["methods"].items():
        timed = seconds["methods"][name]
        yield [
            *(f"`{name}`", str(len(method["scores"])), f"{best_rate(search, name):.1e}".replace("e-0", "e-")),
            *(f"{method['cost']['updates']:.0f}", *_score(method), f"{timed['cost']['rollouts']:,.0f}", *_score(timed)),
        ]


def _candidates(results: Path) -> Table:
    yield ["candidate", *(f"`{regime}`" for regime in REGIMES)]
    searches = [read_json(results / regime / "search" / "comparison.json") for regime in REGIMES]
    for name in CANDIDATES:
        gains = (max(searched(s, name).values()) - max(searched(s, "grpo").values()) for s in searches)
        yield [f"`{name}`", *(f"{100 * gain:+.1f}" for gain in gains)]


def _sums(folder: Path) -> Table:
    yield ["method", "seeds", "accuracy", "minus GRPO's", "lowest seed", "last rewards", "collapsed", "warned"]
    endings = read_json(folder / "endings.json")
    for name, method in read_json(folder / "comparison.json")["methods"].items():
        runs = endings[name].values()
        yield [
            *(f"`{name}`", str(len(runs)), *_score(method), f"{min(method['scores'].values()):.1%}"),
            f"{fmean(run['reward'] for run in runs):.2f}",
            str(sum(run["length"] <= COLLAPSED_LENGTH for run in runs)),
            str(sum(run["warned"] for run in runs)),
        ]


def fill(page: str, results: Path) -> str:
    """The page, with each table as it follows from the files in `results`."""
    tables = {"starts": _starts(results), "candidates": _candidates(results), "sums": _sums(results / "sums")}
    tables |= {regime: _methods(results / regime) for regime in REGIMES}

    def table(match: re.Match[str]) -> str:
        header, *rows = tables[match[1]]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
        return f"<!-- table: {match[1]} -->\n\n{lines}\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


def write_page(results: Path, docs: Path) -> None:
    page = docs / "study.md"
    page.write_text(fill(page.read_text(), results))
    (docs / "images").mkdir(exist_ok=True)
    figure.draw(results, docs / "images" / "study.png")
