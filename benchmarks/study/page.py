"""Write the tables and the figure of docs/study.md. Each table stands between two comments that name it."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.study import figure, verdict
from benchmarks.study.plan import CANDIDATES, COLLAPSED_LENGTH, METHODS, SMALL_TASKS, TASKS, TITLES
from trl_zvp.store.files import read_json

Table = Iterator[list[str]]  # the header first
_SCORES = ("acc@8", "pass@8")


def _points(mean: float, low: float, high: float) -> str:
    """In bold if the interval excludes 0."""
    text = f"{100 * mean:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
    return text if low <= 0 <= high else f"**{text}**"


def _title(method: str) -> str:
    name, comma, formula = TITLES.get(method, method).partition(",")
    return f"`{name}`{comma}{formula}"


def _scores(test: verdict.Test, method: str) -> list[str]:
    """The method, its rate, and each score with its difference from GRPO's."""
    tuned = test["methods"][method]["tuned"]
    alpha = f", alpha {tuned['zvp_alpha']:g}" if "zvp_alpha" in tuned else ""
    row = [_title(method) + alpha, f"{tuned['learning_rate']:.1e}".replace("e-0", "e-")]
    for score in _SCORES:
        row.append(f"{fmean(verdict.by_seed(test, method, score).values()):.1%}")
        row.append("" if method == "grpo" else _points(*verdict.mean_gain([test], method, score)))
    return row


def _overall(results: Path) -> Table:
    yield ["method", "Acc@8 minus GRPO's", "Pass@8 minus GRPO's", "meets the bar"]
    tests = verdict.read_tests(results)
    for method in list(METHODS)[1:]:
        gains = (verdict.mean_gain([tests[task] for task in TASKS], method, score) for score in _SCORES)
        yield [_title(method), *(_points(*gain) for gain in gains), "yes" if verdict.ships(tests, method) else "no"]


def _tasks(results: Path) -> Table:
    yield ["task", "method", "rate", "Acc@8", "minus GRPO's", "Pass@8", "minus GRPO's", "run, s", "time, s"]
    for task, test in verdict.read_tests(results).items():
        yield [task, "the start", "", f"{test['start']['acc@8']:.1%}", "", f"{test['start']['pass@8']:.1%}", "", "", ""]
        for method in test["methods"]:
            whole, time = verdict.curve(test, method, "seconds")[-1], verdict.seconds_to_reach(test, method)
            yield ["", *_scores(test, method), f"{whole:.0f}", "never" if time is None else f"{time:.0f}"]


def _rates(results: Path) -> Table:
    yield ["task", "at half the rate", "at the test's rate", "at twice the rate", "twice minus the test's"]
    tests = verdict.read_tests(results)
    for task in TASKS:
        half, twice = read_json(results / "rates" / f"{task}.json").values()
        runs = half, tests[task]["methods"]["grpo"]["runs"], twice
        means = [f"{fmean(each[seed]['acc@8'] for seed in half):.1%}" for each in runs]
        paired = {"methods": {"grpo": {"runs": {seed: runs[1][seed] for seed in twice}}, "twice": {"runs": twice}}}
        yield [task, *means, _points(*verdict.mean_gain([paired], "twice"))]


def _best(results: Path) -> Table:
    yield ["task", "method", "rate", "Acc@8", "minus GRPO's", "Pass@8", "minus GRPO's"]
    for task in SMALL_TASKS:
        test = read_json(results / "best" / f"{task}.json")
        for method in test["methods"]:
            yield [task * (method == "grpo"), *_scores(test, method)]


def _candidates(results: Path) -> Table:
    yield ["candidate", *(f"{task}: {score}" for task in SMALL_TASKS for score in ("Acc@8", "Pass@8"))]
    gains = [verdict.search_gains(results, score) for score in _SCORES]
    for name in CANDIDATES:
        cells = [f"{100 * each[name][task]:+.1f}" for task in range(len(SMALL_TASKS)) for each in gains]
        yield [f"`{name.replace('-', '_')}`", *cells]


def _collapse(folder: Path) -> Table:
    yield ["method", "seeds", "accuracy", "minus GRPO's", "collapsed", "warned"]
    endings = read_json(folder / "endings.json")
    for name, method in read_json(folder / "comparison.json")["methods"].items():
        runs, difference = endings[name].values(), method["difference"]
        yield [
            *(_title(name), str(len(runs)), f"{fmean(method['scores'].values()):.1%}"),
            _points(*(difference[key] for key in ("mean", "low", "high"))) if difference else "",
            str(sum(run["length"] <= COLLAPSED_LENGTH for run in runs)),
            str(sum(run["warned"] for run in runs)),
        ]


def fill(page: str, results: Path) -> str:
    """The page, with each table as it follows from the files in `results`."""
    tables = {"overall": _overall(results), "tasks": _tasks(results), "rates": _rates(results), "best": _best(results)}
    tables |= {"candidates": _candidates(results), "collapse": _collapse(results / "collapse")}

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
