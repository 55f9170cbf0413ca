"""Compare evaluations problem by problem."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trl_zvp.evaluation.results import estimate, scores_by_problem
from trl_zvp.method.gains import show
from trl_zvp.method.scores import Estimate, counting_repeats_once, estimate_difference, estimate_mean
from trl_zvp.report.groups import other_settings
from trl_zvp.report.runs import Run
from trl_zvp.store.record import changed
from trl_zvp.store.sample_log import evaluation_settings
from trl_zvp.store.sampling import Sampling


class EvaluationRow(NamedTuple):
    """One evaluation's score on one benchmark, and its paired difference from the baseline's."""

    benchmark: str
    metric: str
    run: str
    score: Estimate
    difference: Estimate | None
    verdict: str
    sampling: Sampling

    def sentence(self, baseline: str) -> str:
        kind, unit, points = ("reward", "", "") if self.metric == "Reward" else ("accuracy", "%", " points")
        text = f"{self.run} scores {show(self.score.mean, kind)}{unit} ({self.metric}, {self.benchmark})."
        if self.difference is None:
            return f"{text} That is {self.verdict}." if self.verdict else text
        mean, low, high = (show(value, kind, "+") for value in self.difference)
        return f"{text} Against {baseline} that is {mean}{points} (95% interval {low} to {high}): {self.verdict}."


class _Entry(NamedTuple):
    run: Run
    results: dict[str, Any]
    names: list[str]  # of benchmarks
    is_start: bool = False  # whether it scored the model that a run started from

    @property
    def details(self) -> list[dict[str, Any]]:
        return [self.results["details"][name] for name in self.names]

    @property
    def is_stale(self) -> bool:
        """Whether it scored this run's folder, whose weights have changed since."""
        is_own = Path(self.results["settings"]["model"]).name == self.run.folder.name
        return bool(self.run.logs) and is_own and not self.is_start and not self.run.is_current(self.results)

    @property
    def label(self) -> str:
        model, update = Path(self.results["settings"]["model"]), self.results.get("update")
        if self.is_start:
            return f"starting model ({model.name})"
        if self.is_stale:
            return f"{self.run.name} (earlier weights{'' if update is None else f', update {update}'})"
        at = "" if update is None else f" (update {update})"
        return self.run.name + (at if self.run.is_current(self.results) else f" ({model.name})")

    def scores(self, metric: str) -> list[list[float]]:
        return [scores_by_problem(details, self.results["settings"]["num_samples"])[metric] for details in self.details]

    def basis(self, metric: str) -> dict[str, Any]:
        problems = [[d["digest"], len(scores)] for d, scores in zip(self.details, self.scores(metric), strict=True)]
        return evaluation_settings(self.results) | {"problems": problems, "metric": metric == "reward"}


def compare(runs: list[Run]) -> list[EvaluationRow]:
    """The rows of the evaluation table. The baseline is the starting model, or else GRPO, or else the first."""
    starts = {name for run in runs if run.logs and run.model for name in (run.model, str(Path(run.model).resolve()))}
    entries, known = [], []
    for run, results in [(each, results) for each in runs for results in each.evaluations]:
        is_start = results["settings"]["model"] in starts or results in run.start_evaluations
        if not (is_start and results in known):  # each run may hold the same evaluation of it
            entries.append(_Entry(run, results, sorted(results["details"]), is_start))
        known.append(results)
    entries.sort(
        key=lambda e: (
            not e.is_start,
            e.is_stale,
            e.run.method != "grpo",
            not e.run.is_current(e.results),
        )
    )
    rows: list[EvaluationRow] = []
    for benchmark in dict.fromkeys(name for entry in entries for name in entry.results["details"]):
        rows += _rows(benchmark, [entry._replace(names=[benchmark]) for entry in entries if benchmark in entry.names])
    return rows + list(_rows("mean over benchmarks", [entry for entry in entries if len(entry.names) > 1]))


def _rows(title: str, entries: list[_Entry]) -> Iterator[EvaluationRow]:
    for kind in ("acc", "pass", "reward"):
        metrics = [kind if kind == "reward" else f"{kind}@{e.results['settings']['num_samples']}" for e in entries]
        alike = [
            (entry, metric) for entry, metric in zip(entries, metrics, strict=True) if metric in entry.results["mean"]
        ]
        for index, (entry, metric) in enumerate(alike):
            baseline, baseline_metric = alike[0]
            mismatch = changed(entry.basis(metric), baseline.basis(baseline_metric))
            difference = None
            if entry.is_stale:
                verdict = "out of date: evaluate the run again, with another output_dir"
            elif mismatch:
                verdict = f"not comparable: other {', '.join(mismatch)}"
            elif not index:
                verdict = "baseline" if sum(not other.is_stale for other, _ in alike) > 1 else ""
            else:
                pairs = zip(entry.scores(metric), baseline.scores(metric), strict=True)
                gaps = [[a - b for a, b in zip(x, y, strict=True)] for x, y in pairs]
                how = estimate_mean if kind == "reward" else estimate_difference
                difference = counting_repeats_once(how, gaps, [details.get("distinct") for details in entry.details])
                verdict = "better" if difference.low > 0 else "worse" if difference.high < 0 else "within noise"
                if others := other_settings(entry.run, baseline.run):
                    verdict += f", but with other {', '.join(others)}"
            score = estimate(metric, entry.details, entry.results["settings"]["num_samples"])
            yield EvaluationRow(
                title,
                metric.capitalize(),
                entry.label,
                score,
                difference,
                verdict,
                Sampling.of(entry.results["settings"]),
            )
