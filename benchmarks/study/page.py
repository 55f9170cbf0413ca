"""Write the tables and plots of docs/study.md. Each table stands between two comments that name it."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.study import figures, tables
from benchmarks.study.findings import CLAIMS, Results, verdict
from benchmarks.study.plan import COLLAPSE_METHODS, COLLAPSE_TOKENS, MAIN, REGIMES, VARIANTS
from trl_zvp.method.scores import Estimate, estimate_difference

Table = Iterator[list[str]]  # the header first


def _points(difference: Estimate) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in difference))


def _starts(results: Results, folder: Path) -> Table:
    yield ["regime", "Acc@8", "Acc@8, sampled", "all-right groups", "all-wrong groups", "GRPO's gain, points"]
    starts = {row["regime"]: row for row in tables.read(folder, "starts")}
    for regime in REGIMES:
        names = ("acc@8", "sampled_acc@8", "sampled_frac_all_right", "sampled_frac_all_wrong")
        shares = [float(starts[regime][name]) for name in names]
        gain = estimate_difference([[score - shares[0] for score in results.by_seed(regime, "grpo").values()]])
        yield [f"`{regime}`", *(f"{share:.1%}" for share in shares), _points(gain)]


def _methods(results: Results, regime: str, methods: list[str]) -> Table:
    yield ["method", "rate", "rollouts", "updates", "Acc@8", "minus GRPO's", "verdict", "Pass@8", "minus GRPO's"]
    for method in methods:
        rate, rollouts, steps, accuracy, passed = (
            results.mean(regime, method, name) for name in ("learning_rate", "rollouts", "steps", "acc@8", "pass@8")
        )
        gain, pass_gain = (results.difference(regime, method, column=name) for name in ("acc@8", "pass@8"))
        first, second, third = ("", "", "") if method == "grpo" else (_points(gain), verdict(gain), _points(pass_gain))
        costs = [f"{rate:.0e}".replace("e-0", "e-"), f"{rollouts:,.0f}", f"{steps:.0f}"]
        yield [f"`{method}`", *costs, f"{accuracy:.1%}", first, second, f"{passed:.1%}", third]


def _claims(results: Results) -> Table:
    yield ["the paper's finding", "regime", "Acc@8 of `zvp` minus", "points", "here"]
    for claim, regime, method, other in CLAIMS:
        difference = results.difference(regime, method, other)
        yield [claim, f"`{regime}`", f"`{other}`", _points(difference), verdict(difference, "held", "reversed")]


def _collapse(folder: Path) -> Table:
    yield ["prompts", "method", "last rewards, by seed", "last length", "collapsed", "collapsed after", "warned after"]
    rows = sorted(tables.read(folder, "collapse"), key=lambda row: int(row["seed"]))
    for prompts in COLLAPSE_TOKENS:
        for method in COLLAPSE_METHODS[prompts]:
            runs = [row for row in rows if tables.matches(row, {"prompts": prompts, "method": method})]
            yield [
                f"`{prompts}`",
                f"`{method}`",
                ", ".join(f"{float(run['reward']):.2f}" for run in runs),
                f"{fmean(float(run['mean_length']) for run in runs):.1f}",
                f"{sum(run['collapsed'] == 'True' for run in runs)} of {len(runs)}",
                *(", ".join(run[name] or "-" for run in runs) for name in ("collapsed_at", "warned_at")),
            ]


def fill(page: str, folder: Path) -> str:
    """The page, with each table as it follows from the files in `folder`."""
    results = Results.read(folder)
    content = {
        "starts": _starts(results, folder),
        **{regime: _methods(results, regime, list(MAIN)) for regime in REGIMES},
        "variants": _methods(results, "hard", list(VARIANTS)),
        "claims": _claims(results),
        "collapse": _collapse(folder),
    }

    def table(match: re.Match[str]) -> str:
        header, *rows = content[match[1]]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
        return f"<!-- table: {match[1]} -->\n\n{lines}\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


def write_page(folder: Path, docs: Path) -> None:
    page = docs / "study.md"
    page.write_text(fill(page.read_text(), folder))
    (docs / "images").mkdir(exist_ok=True)
    for draw in (figures.differences, figures.curves, figures.collapse):
        draw(folder, docs / "images" / f"study_{draw.__name__}.png")
