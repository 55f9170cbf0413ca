"""Each comparison of PROTOCOL.md, as calls of `compare`. Its results are copied to where they are committed."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.study import starts, trainers
from benchmarks.study.plan import (
    CANDIDATES,
    CURES,
    FROZEN,
    LONG,
    METHODS,
    RATE_FACTORS,
    SMALL_TASKS,
    TUNED_ALPHAS,
    TUNED_RATES,
    Methods,
    Sizes,
)
from trl_zvp import compare
from trl_zvp.commands.compare.methods import folder_name
from trl_zvp.report.verdicts import Comparison
from trl_zvp.store.files import SCORE, read_json


def best_rate(tried: dict[str, dict[str, float]]) -> str:
    """From a method's scores at each of its rates."""
    return max(tried, key=lambda rate: tried[rate]["acc@8"])


def _scores(run: Path) -> dict[str, float]:
    shares = SCORE.read(run)["by_problem"]["accuracy"]
    return {"acc@8": round(fmean(shares), 5), "pass@8": round(fmean(share > 0 for share in shares), 5)}


@dataclass(frozen=True)
class Study:
    """`runs` holds the starting models and `compare`'s folders, and `results` what the page is written from."""

    sizes: Sizes
    runs: Path
    results: Path
    workers: int

    def search(self, task: str) -> None:
        """Each method tries two rates, then the next one beyond its best for as long as that lies at an end."""
        methods, middle = {"grpo": {"method": "grpo"}} | CANDIDATES, self.sizes.middle_rate[task]
        name, found = f"search/{task}", {label: dict[str, Any]() for label in methods}
        due = [(label, middle * factor) for label in methods for factor in (1, 2)]
        while due:
            trials = {f"{label} at {rate:g}": methods[label] | {"learning_rate": rate} for label, rate in due}
            self._compare(name, self._builder(task, "validation"), trials, self.sizes.search_seeds)
            for (label, rate), trial in zip(due, trials, strict=True):
                runs = [_scores(self.runs / name / folder_name(trial, seed)) for seed in self.sizes.search_seeds]
                found[label][f"{rate:g}"] = {score: round(fmean(run[score] for run in runs), 4) for score in runs[0]}
            self._keep(name, found)
            due = []
            for label, tried in found.items():
                rates, best = sorted(map(float, tried)), float(best_rate(tried))
                if best in (rates[0], rates[-1]) and len({scores["acc@8"] for scores in tried.values()}) > 1:
                    due.append((label, best / 2 if best == rates[0] else best * 2))

    def test(self, task: str) -> None:
        name, seeds = f"test/{task}", self.sizes.seeds[: self.sizes.side_seeds if task == LONG else None]
        tuned = {label: {"learning_rate": TUNED_RATES[task]} for label in METHODS}
        tuned["zvp"]["zvp_alpha"] = TUNED_ALPHAS[task]
        self._compare(name, self._builder(task, "test"), {x: METHODS[x] | tuned[x] for x in METHODS}, seeds)
        methods = {label: {"tuned": tuned[label], "runs": self._runs(name, label, seeds)} for label in METHODS}
        self._keep(name, {"start": _scores(self.runs / name / "start"), "methods": methods})

    def rates(self, task: str) -> None:
        """GRPO on the test's seeds and problems, at other rates than its tuned one."""
        name, seeds = f"rates/{task}", self.sizes.seeds[: self.sizes.side_seeds]
        rate = TUNED_RATES[task]
        methods: Methods = {f"{rate * x:g}": {"method": "grpo", "learning_rate": rate * x} for x in RATE_FACTORS}
        self._compare(name, self._builder(task, "reported"), methods, seeds)
        self._keep(name, {label: self._runs(name, label, seeds) for label in methods})

    def best(self, task: str) -> None:
        """GRPO and the frozen candidate on the test's problems, each at its best rate of the search."""
        name, seeds = f"best/{task}", self.sizes.later_seeds
        search = read_json(self.results / "search" / f"{task}.json")
        rates = {label: {"learning_rate": float(best_rate(search[label]))} for label in ("grpo", FROZEN)}
        methods = {label: METHODS[label] | rate for label, rate in rates.items()}
        self._compare(name, self._builder(task, "reported"), methods, seeds)
        runs = {label: {"tuned": rate, "runs": self._runs(name, label, seeds)} for label, rate in rates.items()}
        self._keep(name, {"methods": runs})

    def collapse(self, name: str = "collapse") -> None:
        build, seeds = functools.partial(trainers.on_plain_sums, self.sizes), self.sizes.collapse_seeds
        self._compare(name, build, CURES, seeds)
        comparison = self._compare(name, build, CURES | {"zvp": METHODS["zvp"]}, seeds[: self.sizes.side_seeds])
        endings: dict[str, dict[str, Any]] = {label: {} for label in comparison["methods"]}
        for label, method in comparison["methods"].items():
            for seed in method["scores"]:
                run = self.runs / name / folder_name(label, int(seed))
                last = [log for log in read_json(run / "trainer_state.json")["log_history"] if "reward" in log][-4:]
                endings[label][seed] = {
                    "reward": fmean(log["reward"] for log in last),
                    "length": fmean(log["completions/mean_length"] for log in last),
                    "warned": "collapse" in SCORE.read(run)["alarms"],
                }
        self._keep(f"{name}/comparison", comparison)
        self._keep(f"{name}/endings", endings)

    def _runs(self, name: str, label: str, seeds: tuple[int, ...]) -> dict[int, Any]:
        runs = {seed: self.runs / name / folder_name(label, seed) for seed in seeds}
        return {
            seed: _scores(run) | ({"curve": read_json(curve)} if (curve := run / trainers.CURVE).exists() else {})
            for seed, run in runs.items()
        }

    def _builder(self, task: str, split: str) -> Any:
        """`split` is "validation", "test", or "reported", which has the test's problems and no curve."""
        if task == "sums":
            return functools.partial(trainers.on_sums, self.sizes, split)
        task, length = ("maze", 4) if task == LONG else (task, 1)
        if not (model := self.runs / "starts" / task).is_dir():
            starts.pretrain(SMALL_TASKS[task], self.sizes.supervised_steps[task], model)
        return functools.partial(trainers.on_small_task, self.sizes, task, model, split, length)

    def _compare(self, name: str, build: Any, methods: Methods, seeds: tuple[int, ...]) -> Comparison:
        return compare(build, methods, seeds, self.runs / name, workers=self.workers)

    def _keep(self, name: str, content: Any) -> None:
        (path := self.results / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content) + "\n")
