"""Work through a comparison's runs, seed by seed."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from trl_zvp.commands.compare.experiment import Experiment, is_finished, next_for_recipe
from trl_zvp.commands.compare.factory import CHOOSING, REPORTING, StrPath, TrainerFactory
from trl_zvp.commands.compare.job import Baseline, RunSpec
from trl_zvp.commands.compare.length import RunLength
from trl_zvp.commands.compare.methods import folder_name, parse_methods
from trl_zvp.commands.compare.search import new_searches, run_searches
from trl_zvp.commands.pool import Pool, share_gpus
from trl_zvp.errors import InputError, NoVerdictError, require_choice, require_count, require_number
from trl_zvp.publishing.hub import next_for_model
from trl_zvp.report.page import write_report
from trl_zvp.report.verdicts import (
    Comparison,
    ComparisonPlan,
    RunScore,
    compare_methods,
    has_learned,
    paired_seeds,
    print_comparison,
)
from trl_zvp.store import upgrades
from trl_zvp.store.files import COMPARISON, PLAN, SCORE
from trl_zvp.store.folders import owning
from trl_zvp.trainers.composed import ComposedTrainer

_FILES = ("start", "tuning", "*-seed*", COMPARISON.name, "report.html")
_TRIALS_IN_A_RUN = 4  # the length of a run over that of a trial, with `tune`


def compare(
    config: StrPath | Callable[..., ComposedTrainer] | None = None,
    methods: Sequence[str] | Mapping[str, Mapping[str, object]] = ("grpo", "zvp"),
    seeds: int | Sequence[int] = 3,
    output_dir: StrPath = "runs/compare",
    *,
    build_trainer: Callable[..., ComposedTrainer] | None = None,
    budget: str = "rollouts",
    budget_size: float | None = None,
    benchmarks: StrPath | Sequence[StrPath] = (),
    workers: int | None = None,
    flags: Sequence[str] = (),
    tune: bool = False,
) -> Comparison:
    """Train and score each method on each seed, and print the verdicts. Returns what `comparison.json` holds.

    The same call resumes, and more seeds or methods add to what is there.

    Args:
        config: A recipe's YAML file. A function here is taken for `build_trainer`.
        methods: Names, each perhaps with settings as in `"zvp:zvp_alpha=0.2"`, or a mapping from labels to a `method`
            and its settings. The first is the baseline.
        seeds: How many, counted from 0, or the seeds themselves.
        output_dir: Gets a folder for each run, `comparison.json` and `report.html`.
        build_trainer: In place of a recipe. It takes `**settings`, passes them on to its `ZVPConfig`, and returns a
            new `ZVPTrainer`. It is called in other processes.
        budget: What all runs get the same amount of: `"rollouts"`, `"updates"` or `"seconds"`.
        budget_size: That amount. Unset: the rollouts or updates that GRPO uses in the recipe's own length.
        benchmarks: Held-out problems. Unset: the recipe's or the trainer's evaluation data.
        workers: Runs at a time. Unset: one for each GPU.
        flags: Those of `trl-zvp train`, on top of the recipe.
        tune: First find each method's own learning rate, on another seed and on one half of the held-out problems.
            The comparison is then scored on the other half.
    """
    chosen, folder, seeds = parse_methods(methods), Path(output_dir), _listed(seeds)
    require_choice("budget", budget, ("rollouts", "updates", "seconds"))
    if budget_size is not None or budget == "seconds":
        require_number("budget_size", budget_size, low=1)
    if config and build_trainer:
        raise InputError("Give either a recipe, or a function that builds a trainer.")
    factory = TrainerFactory.of(config or build_trainer, flags, benchmarks, chosen)

    with owning(folder, _FILES, PLAN.name), closing(Pool(share_gpus(workers))) as pool:
        plan: ComparisonPlan = PLAN.get(folder) or ComparisonPlan(methods=[], seeds=[])
        PLAN.write(folder, plan)
        was_tuned = plan.get("tuned") is not None
        if "description" in plan and tune != was_tuned:
            kind = "with" if was_tuned else "without"
            raise InputError(f"{folder} holds a comparison {kind} --tune. Use another output_dir.")
        print("Checking the task and scoring the starting model.", flush=True)
        experiment = Experiment(replace(factory, half=REPORTING if tune else None), chosen, pool)
        baseline = experiment.begin(folder / "start", RunLength(budget, budget_size or 0), plan.get("description"))
        if "looks" not in plan:
            plan["looks"] = upgrades.first_looks(paired_seeds(_scores(folder, plan)))
        plan["description"], plan["budget"] = baseline.record.as_json(), baseline.length
        plan["methods"] = list(dict.fromkeys([*chosen, *plan["methods"]]))
        plan["seeds"] = sorted({*seeds, *plan["seeds"]})
        tuned = plan.get("tuned") or {}
        plan["tuned"] = tuned if tune else None
        PLAN.write(folder, plan)
        if tune and (new := {label: settings for label, settings in chosen.items() if label not in tuned}):
            tuned |= _tuned(replace(experiment, methods=new).on_half(CHOOSING), baseline, folder / "tuning")
            PLAN.write(folder, plan)

        runs = {}
        for seed, label in itertools.product(seeds, chosen):
            if not is_finished(run := folder / folder_name(label, seed)):
                runs[run] = RunSpec(label, chosen[label] | tuned.get(label, {}), seed, baseline.length)
        for score in tqdm(experiment.train(runs), "Comparing", len(runs), unit="run", smoothing=0, disable=not runs):
            _tell(score, folder)
            _summarise(folder, plan)
        for label, count in paired_seeds(_scores(folder, plan)).items():
            plan["looks"][label] = sorted({*plan["looks"].get(label, ()), count})
        PLAN.write(folder, plan)
        comparison = _summarise(folder, plan)
    print_comparison(comparison)
    print(f"\nWrote {write_report([folder], folder)}", _next_step(comparison, factory, folder), sep="\n")
    return comparison


def compare_command(**options: Any) -> None:
    """`trl-zvp compare`, which fails where failed runs leave a method without a verdict."""
    comparison = compare(**options)
    methods, baseline = comparison["methods"], comparison["methods"][comparison["baseline"]]
    for name, method in methods.items():
        difference = method["difference"]
        has_interval = method["scores"] if method is baseline else difference and difference["low"] is not None
        if (method["failed"] or baseline["failed"]) and not has_interval:
            raise NoVerdictError(f"Failed runs leave {name} without a verdict. Mend the cause, and run this again.")


def _tuned(experiment: Experiment, baseline: Baseline, folder: Path) -> dict[str, dict[str, float]]:
    print("Searching each method's learning rate.", flush=True)
    searches = new_searches(experiment, baseline, experiment.score_start(folder / "start"))
    run_searches(experiment, searches, baseline.length._replace(size=baseline.length.size / _TRIALS_IN_A_RUN), folder)
    for search in searches:
        if search.failure:
            raise NoVerdictError(
                f"A trial of {search.label} in {folder} failed: {search.failure}. Mend the cause, and run this again."
            )
    return {search.label: search.settings(search.best) for search in searches}


def _next_step(comparison: Comparison, factory: TrainerFactory, folder: Path) -> str:
    methods = comparison["methods"]
    if any(method["failed"] for method in methods.values()):
        return "Next: mend what failed, and run the same command again."
    if has_learned(comparison):
        means = {label: fmean(method["scores"].values()) for label, method in methods.items() if method["scores"]}
        label = max(means, key=means.__getitem__)
        return next_for_model(folder / folder_name(label, int(next(iter(methods[label]["scores"])))))
    if any(method["tuned"] for method in methods.values()):
        return next_for_recipe(factory, "probe", "probe_model(...)")
    return next_for_recipe(factory, "tune --hours 1 --output_dir runs/tune", "tune(build_trainer, hours=1)")


def _listed(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Sequence):
        require_count("seeds", seeds)
        return list(range(seeds))
    if not seeds or any(type(seed) is not int or seed < 0 for seed in seeds) or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be a count, or different whole numbers from 0 up, not {seeds!r}.")
    return list(seeds)


def _tell(score: RunScore, folder: Path) -> None:
    """A run's own output goes to its log, so say here what the user mustn't miss."""
    label, seed = score["label"], score["seed"]
    if "failed" in score:
        tqdm.write(f"{label} failed on seed {seed}: {score['failed']}")
    elif score["alarms"]:
        log = folder / folder_name(label, seed) / "log.txt"
        tqdm.write(f"Warning: {label} raised {', '.join(score['alarms'])} on seed {seed}. {log} says what to do.")


def _scores(folder: Path, plan: ComparisonPlan) -> dict[str, dict[int, RunScore]]:
    scores: dict[str, dict[int, RunScore]] = {label: {} for label in plan["methods"]}
    for label, seed in itertools.product(plan["methods"], plan["seeds"]):
        if score := SCORE.get(folder / folder_name(label, seed)):
            scores[label][seed] = score
    return scores


def _summarise(folder: Path, plan: ComparisonPlan) -> Comparison:
    comparison = compare_methods(_scores(folder, plan), SCORE.read(folder / "start"), plan)
    kind, size, _ = plan["budget"]
    COMPARISON.write(folder, {**comparison, "budget": {"kind": kind, "size": size}})
    return COMPARISON.read(folder)
