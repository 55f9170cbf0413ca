"""Each comparison of PROTOCOL.md, as calls of `compare`. Its results are copied to where they are committed."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.study import starts, trainers
from benchmarks.study.plan import CANDIDATES, CURES, SMALL_TASKS, Methods, Plan
from trl_zvp import compare
from trl_zvp.commands.compare.methods import folder_name
from trl_zvp.store.files import SCORE, read_json


def best_rate(tried: dict[str, dict[str, float]]) -> str:
    """From a method's scores at each of its rates."""
    return max(tried, key=lambda rate: tried[rate]["acc@8"])


def _scores(run: Path) -> dict[str, float]:
    shares = SCORE.read(run)["by_problem"]["accuracy"]
    return {"acc@8": fmean(shares), "pass@8": fmean(share > 0 for share in shares)}


@dataclass(frozen=True)
class Study:
    """`runs` holds the starting models and `compare`'s folders, and `results` what the page is written from."""

    plan: Plan
    runs: Path
    results: Path
    workers: int

    def search(self, task: str) -> None:
        """Each method tries two rates, then the next one beyond its best for as long as that lies at an end."""
        methods, middle = {"grpo": {"method": "grpo"}} | CANDIDATES, self.plan.middle_rate[task]
        build = functools.partial(trainers.on_small_task, self.plan, task, self._start(task), "validation")
        name, found = f"search/{task}", {label: dict[str, Any]() for label in methods}
        due = [(label, middle * factor) for label in methods for factor in (1, 2)]
        while due:
            trials = {f"{label} at {rate:g}": methods[label] | {"learning_rate": rate} for label, rate in due}
            self._compare(name, build, trials, self.plan.search_seeds)
            for (label, rate), trial in zip(due, trials, strict=True):
                runs = [_scores(self.runs / name / folder_name(trial, seed)) for seed in self.plan.search_seeds]
                found[label][f"{rate:g}"] = {score: round(fmean(run[score] for run in runs), 4) for score in runs[0]}
            self._keep(name, found)
            due = []
            for label, tried in found.items():
                rates, best = sorted(map(float, tried)), float(best_rate(tried))
                if best in (rates[0], rates[-1]) and len({scores["acc@8"] for scores in tried.values()}) > 1:
                    due.append((label, best / 2 if best == rates[0] else best * 2))

    def _start(self, task: str) -> Path:
        if not (model := self.runs / "starts" / task).is_dir():
            starts.pretrain(SMALL_TASKS[task], self.plan.supervised_steps[task], model)
        return model

    def _compare(self, name: str, build: Any, methods: Methods, seeds: Any, **options: Any) -> dict[str, Any]:
        return compare(build, methods, seeds, self.runs / name, workers=self.workers, **options)

    def _keep(self, name: str, content: Any) -> None:
        (path := self.results / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=1) + "\n")
