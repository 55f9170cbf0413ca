"""Compare evaluations problem by problem."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trl_zvp.evaluation.results import estimate, scores_by_problem
from trl_zvp.method.gains import show, show_gain
from trl_zvp.method.scores import Estimate, counting_repeats_once, estimate_difference, estimate_mean
from trl_zvp.report.methods import other_settings
from trl_zvp.report.runs import Run
from trl_zvp.store.files import Record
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
        text = f"{self.run} scores {show(self.score.mean, self.metric, unit='%')} ({self.metric}, {self.benchmark})."
        if self.difference is None:
            return f"{text} That is {self.verdict}." if self.verdict else text
        return f"{text} Against {baseline} that is {show_gain(self.difference, self.metric)}: {self.verdict}."


class _Entry(NamedTuple):
    run: Run
    results: Record
    names: list[str]  # of benchmarks
    is_start: bool = False  # whether it scored the model that a run started from

    @property
    def details(self) -> list[Record]:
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

    @property
    def sampling(self) -> Sampling:
        return Sampling.of(self.results["settings"])

    def metric(self, kind: str) -> str:
        return kind if kind == "reward" else f"{kind}@{self.sampling.num_samples}"

    def scores(self, kind: str) -> list[list[float]]:
        return [scores_by_problem(details, self.sampling.num_samples)[self.metric(kind)] for details in self.details]

    def basis(self, kind: str) -> Record:
        problems = [[d["digest"], len(scores)] for d, scores in zip(self.details, self.scores(kind), strict=True)]
        return evaluation_settings(self.results) | {"problems": problems}


def evaluation_rows(runs: list[Run]) -> list[EvaluationRow]:
    """The rows of the evaluation table. The baseline is the starting model, or else GRPO, or else the first."""
    starts = {name for run in runs if run.logs and run.model for name in (run.model, str(Path(run.model).resolve()))}
    entries, known = [], []
    for run, results in [(each, results) for each in runs for results in each.evaluations]:
        is_start = results["settings"]["model"] in starts or results == run.start_evaluation
        if not (is_start and results in known):  # each run may hold the same evaluation of it
            entries.append(_Entry(run, results, sorted(results["details"]), is_start))
        known.append(results)
    entries.sort(key=lambda e: (not e.is_start, e.is_stale, e.run.method != "grpo", not e.run.is_current(e.results)))
    rows: list[EvaluationRow] = []
    for benchmark in dict.fromkeys(name for entry in entries for name in entry.results["details"]):
        rows += _rows(benchmark, [entry._replace(names=[benchmark]) for entry in entries if benchmark in entry.names])
    return rows + list(_rows("mean over benchmarks", [entry for entry in entries if len(entry.names) > 1]))


def _rows(title: str, entries: list[_Entry]) -> Iterator[EvaluationRow]:
    for kind in ("acc", "pass", "reward"):
        alike = [entry for entry in entries if entry.metric(kind) in entry.results["mean"]]
        for entry in alike:
            metric, baseline, difference = entry.metric(kind), alike[0], None
            if entry.is_stale:
                verdict = "out of date: evaluate the run again, with another output_dir"
            elif mismatch := changed(entry.basis(kind), baseline.basis(kind)):
                verdict = f"not comparable: other {', '.join(mismatch)}"
            elif entry is baseline:
                verdict = "baseline" if sum(not other.is_stale for other in alike) > 1 else ""
            else:
                pairs = zip(entry.scores(kind), baseline.scores(kind), strict=True)
                gaps = [[a - b for a, b in zip(x, y, strict=True)] for x, y in pairs]
                how = estimate_mean if kind == "reward" else estimate_difference
                difference = counting_repeats_once(how, gaps, [details.get("distinct") for details in entry.details])
                verdict = "better" if difference.low > 0 else "worse" if difference.high < 0 else "within noise"
                if others := other_settings(entry.run, baseline.run):
                    verdict += f", but with other {', '.join(others)}"
            score = estimate(metric, entry.details, entry.sampling.num_samples)
            yield EvaluationRow(title, metric.capitalize(), entry.label, score, difference, verdict, entry.sampling)
