"""Each comparison of PROTOCOL.md, as calls of `compare`. Its results are copied to where they are committed."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.study import starts, trainers
from benchmarks.study.plan import CANDIDATES, CURES, FROZEN, METHODS, Methods, Plan
from trl_zvp import compare
from trl_zvp.commands.compare.methods import folder_name
from trl_zvp.store.files import SCORE, read_json

CURVES = {name.rpartition("/")[2]: f"eval_{name}" for name in ("acc@8", "pass@8", "entropy", "completions/mean_length")}


def searched(comparison: dict[str, Any], name: str) -> dict[float, float]:
    """A method's mean score at each learning rate that it tried, lowest rate first."""
    trials = {label.partition(" at "): method["scores"] for label, method in comparison["methods"].items()}
    return dict(sorted((float(rate), fmean(s.values())) for (own, _, rate), s in trials.items() if own == name))


def best_rate(comparison: dict[str, Any], name: str) -> float:
    scores = searched(comparison, name)
    return max(scores, key=scores.__getitem__)


@dataclass(frozen=True)
class Study:
    """`runs` holds the starting models and `compare`'s folders, and `results` what the page is written from."""

    plan: Plan
    runs: Path
    results: Path
    workers: int

    def start(self, regime: str) -> None:
        if not (self._model(regime)).is_dir():
            starts.pretrain(self.plan.supervised_steps[regime], self._model(regime))
        self._keep(regime, "start.json", starts.describe(self._model(regime), self.plan.scored_problems // 4))

    def search(self, regime: str) -> None:
        """Each method tries three rates, then the next one beyond its best for as long as that lies at an end."""
        methods, middle = METHODS | CANDIDATES, self.plan.middle_rate[regime]
        build = functools.partial(trainers.on_maze, self.plan, self._model(regime), "validation", False)
        trials: Methods = {}
        due = [(name, middle * factor) for name in methods for factor in (1, 0.5, 2)]
        while due:
            trials |= {f"{name} at {rate:g}": methods[name] | {"learning_rate": rate} for name, rate in due}
            comparison = self._compare(f"{regime}/search", build, trials, self.plan.search_seeds)
            due = []
            for name in methods:
                scores, best = searched(comparison, name), best_rate(comparison, name)
                if best in (min(scores), max(scores)) and list(scores.values()).count(scores[best]) == 1:
                    due.append((name, best / 2 if best == min(scores) else best * 2))

    def rollouts(self, regime: str) -> None:
        name = f"{regime}/rollouts"
        comparison = self._test(regime, "rollouts", None)
        curves = {
            label: {
                seed: [
                    {"rollouts": log["rollouts"]} | {curve: round(log[key], 4) for curve, key in CURVES.items()}
                    for log in logs
                    if "eval_pass@8" in log
                ]
                for seed, logs in seeds.items()
            }
            for label, seeds in self._logs(name, comparison).items()
        }
        self._keep(name, "curves.json", curves)

    def seconds(self, regime: str) -> None:
        """Every method gets the seconds that GRPO took for its rollouts."""
        grpo = read_json(self.results / regime / "rollouts" / "comparison.json")["methods"]["grpo"]
        self._test(regime, "seconds", max(round(grpo["cost"]["seconds"]), 1))

    def sums(self) -> None:
        name, build = "sums", functools.partial(trainers.on_sums, self.plan)
        self._compare(name, build, CURES, self.plan.sums_seeds)
        comparison = self._compare(
            name, build, CURES | {"zvp": METHODS["zvp"]}, self.plan.sums_seeds[: self.plan.seeds]
        )
        endings: dict[str, dict[str, Any]] = {label: {} for label in comparison["methods"]}
        for label, seeds in self._logs(name, comparison).items():
            for seed, logs in seeds.items():
                last = [log for log in logs if "reward" in log][-4:]
                endings[label][seed] = {
                    "reward": fmean(log["reward"] for log in last),
                    "length": fmean(log["completions/mean_length"] for log in last),
                    "warned": "collapse" in SCORE.read(self.runs / name / folder_name(label, int(seed)))["alarms"],
                }
        self._keep(name, "endings.json", endings)

    def _model(self, regime: str) -> Path:
        return self.runs / regime / "model"

    def _test(self, regime: str, budget: str, size: int | None) -> dict[str, Any]:
        search = read_json(self.results / regime / "search" / "comparison.json")
        chosen = METHODS | {name: settings for name, settings in CANDIDATES.items() if name == FROZEN}
        methods = {name: settings | {"learning_rate": best_rate(search, name)} for name, settings in chosen.items()}
        main = {name: settings for name, settings in methods.items() if name in ("grpo", "zvp", FROZEN)}
        build = functools.partial(trainers.on_maze, self.plan, self._model(regime), "test", budget == "rollouts")
        call = functools.partial(self._compare, f"{regime}/{budget}", build, budget=budget, budget_size=size)
        call(methods, self.plan.seeds)
        return call(main, self.plan.main_seeds)

    def _compare(self, name: str, build: Any, methods: Methods, seeds: Any, **options: Any) -> dict[str, Any]:
        comparison = compare(build, methods, seeds, self.runs / name, workers=self.workers, **options)
        self._keep(name, "comparison.json", comparison)
        return comparison

    def _logs(self, name: str, comparison: dict[str, Any]) -> dict[str, dict[str, Any]]:
        def read(label: str, seed: str) -> Any:
            return read_json(self.runs / name / folder_name(label, int(seed)) / "trainer_state.json")["log_history"]

        return {label: {seed: read(label, seed) for seed in m["scores"]} for label, m in comparison["methods"].items()}

    def _keep(self, name: str, file: str, content: Any) -> None:
        (self.results / name).mkdir(parents=True, exist_ok=True)
        (self.results / name / file).write_text(json.dumps(content, indent=None if "curves" in file else 1) + "\n")
