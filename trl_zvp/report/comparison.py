"""Compare evaluations problem by problem."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trl_zvp.method.scores import Estimate, estimate_difference, estimate_share, problem_scores
from trl_zvp.report.runs import Run

# Scores differ for reasons other than the model when one of these does.
_MUST_MATCH = ("num_samples", "temperature", "top_p", "max_completion_length", "prompt_template")


class Row(NamedTuple):
    """One evaluation's score on one benchmark, and its paired difference from the baseline's."""

    benchmark: str
    metric: str
    run: str
    score: Estimate
    difference: Estimate | None
    verdict: str


def compare(runs: list[Run]) -> list[Row]:
    """The rows of the evaluation table. The baseline is the first GRPO run that was evaluated, or else the first."""
    ordered = sorted(runs, key=lambda run: run.record.get("method") != "grpo")
    evaluations = [(_label(run, results), results) for run in ordered for results in run.evaluations]
    rows: list[Row] = []
    for benchmark in dict.fromkeys(name for _, results in evaluations for name in results["details"]):
        rows += _rows(benchmark, [(label, r, [benchmark]) for label, r in evaluations if benchmark in r["details"]])
    several = [(label, r, sorted(r["details"])) for label, r in evaluations if len(r["details"]) > 1]
    return rows + list(_rows("mean over benchmarks", several))


def _label(run: Run, results: dict[str, Any]) -> str:
    model = Path(results["settings"]["model"])
    return run.name if model == run.folder else f"{run.name} ({model.name})"


def _rows(title: str, entries: list[tuple[str, dict[str, Any], list[str]]]) -> Iterator[Row]:
    for kind in ("acc", "pass"):
        for index, (label, results, names) in enumerate(entries):
            metric, scores = _scores(results, names, kind)
            _, baseline, baseline_names = entries[0]
            mismatch = [name for name in _MUST_MATCH if results["settings"][name] != baseline["settings"][name]]
            if _digests(results, names) != _digests(baseline, baseline_names):
                mismatch.append("problems")
            difference, verdict = None, f"not comparable: other {', '.join(mismatch)}" if mismatch else "baseline"
            if index and not mismatch:
                pairs = zip(scores, _scores(baseline, names, kind)[1], strict=True)
                difference = estimate_difference([[a - b for a, b in zip(x, y, strict=True)] for x, y in pairs])
                verdict = "better" if difference.low > 0 else "worse" if difference.high < 0 else "within noise"
            yield Row(title, metric.capitalize(), label, estimate_share(scores), difference, verdict)


def _scores(results: dict[str, Any], names: list[str], kind: str) -> tuple[str, list[list[float]]]:
    k = results["settings"]["num_samples"]
    return f"{kind}@{k}", [problem_scores(results["details"][name]["right"], k)[f"{kind}@{k}"] for name in names]


def _digests(results: dict[str, Any], names: list[str]) -> list[tuple[str, int]]:
    return [(results["details"][name]["digest"], len(results["details"][name]["right"])) for name in names]
