"""Work through a comparison's runs, seed by seed."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from trl_zvp.commands.compare import job
from trl_zvp.commands.compare.methods import folder_name, parse_methods
from trl_zvp.commands.compare.pool import Pool
from trl_zvp.commands.compare.search import search
from trl_zvp.commands.compare.source import CHOOSING, REPORTING, Source
from trl_zvp.errors import InputError, NoVerdictError, require_choice, require_count, require_number
from trl_zvp.report.page import write_report
from trl_zvp.report.verdicts import judge_methods, paired_seeds, print_comparison
from trl_zvp.store.files import COMPARISON, PLAN, SCORE, Record
from trl_zvp.store.saved_models import weight_files
from trl_zvp.store.writing import sole_writer

_TRIALS_IN_A_RUN = 4  # the length of a run over that of a trial, with `tune`


def compare(
    config: str | os.PathLike[str] | Callable[..., Any] | None = None,
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]] = ("grpo", "zvp"),
    seeds: int | Sequence[int] = 3,
    output_dir: str | os.PathLike[str] = "runs/compare",
    *,
    build_trainer: Callable[..., Any] | None = None,
    budget: str = "rollouts",
    budget_size: float | None = None,
    benchmarks: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    workers: int | None = None,
    flags: Sequence[str] = (),
    tune: bool = False,
) -> dict[str, Any]:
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
    chosen, folder, pool, seeds = parse_methods(methods), Path(output_dir), Pool(workers), _listed(seeds)
    require_choice("budget", budget, ("rollouts", "updates", "seconds"))
    if budget_size is not None or budget == "seconds":
        require_number("budget_size", budget_size, low=1)
    source = replace(Source.of(config, build_trainer, flags, benchmarks, chosen), half=REPORTING if tune else None)

    with sole_writer(folder, "compare"):
        is_used = weight_files(folder) or any(folder.glob("*-seed*/")) or COMPARISON.exists(folder)
        if is_used and not PLAN.exists(folder):
            raise InputError(f"{folder} holds something else than this comparison. Use another output_dir.")
        stored = PLAN.read(folder) if PLAN.exists(folder) else {"description": None, "methods": [], "seeds": []}
        if not PLAN.exists(folder):
            (folder / "start" / SCORE.name).unlink(missing_ok=True)
        elif tune == (stored.get("tuned") is None):
            raise InputError(f"{folder} holds a comparison with{'out' * tune} --tune. Use another output_dir.")
        print("Checking the task and scoring the starting model.", flush=True)
        call = functools.partial(
            job.start, source, chosen, job.Budget(budget, budget_size), folder / "start", stored["description"]
        )
        plan = pool.start(call, folder / "start")
        plan["methods"] = list(dict.fromkeys([*chosen, *stored["methods"]]))
        plan["seeds"] = sorted({*seeds, *stored["seeds"]})
        # A comparison from an earlier release has been looked at once.
        plan["looks"] = stored.get("looks") or {label: [n] for label, n in paired_seeds(_runs(folder, stored)).items()}
        plan["tuned"] = stored.get("tuned", {}) if tune else None
        PLAN.write(folder, plan)
        if tune and (new := {label: settings for label, settings in chosen.items() if label not in plan["tuned"]}):
            plan["tuned"] |= _tuned(source, new, plan, folder / "tuning", pool)
            PLAN.write(folder, plan)

        size, todo = job.Budget(*plan["budget"]), {}
        for seed, label in itertools.product(seeds, chosen):
            if not SCORE.exists(run := folder / folder_name(label, seed)) or "failed" in SCORE.read(run):
                settings = chosen[label] | (plan["tuned"] or {}).get(label, {})
                todo[run] = label, seed, functools.partial(job.run, source, label, settings, seed, size, run)
        for score in tqdm(pool.run(todo), "Comparing", len(todo), unit="run", smoothing=0, disable=not todo):
            _tell(score, folder)
            _summarise(folder, plan)
        for label, count in paired_seeds(_runs(folder, plan)).items():
            plan["looks"][label] = sorted({*plan["looks"].get(label, ()), count})
        PLAN.write(folder, plan)
        comparison = _summarise(folder, plan)
        print_comparison(comparison)
        print(f"\nWrote {write_report([folder], folder)}")
    return comparison


def compare_command(**options: Any) -> None:
    """`trl-zvp compare`, which fails where failed runs leave a method without a verdict."""
    comparison = compare(**options)
    methods, baseline = comparison["methods"], comparison["methods"][comparison["baseline"]]
    for name, method in methods.items():
        has_interval = method["scores"] if method is baseline else (method["difference"] or {}).get("low") is not None
        if (method["failed"] or baseline["failed"]) and not has_interval:
            raise NoVerdictError(f"Failed runs leave {name} without a verdict. Mend the cause, and run this again.")


def _tuned(source: Source, methods: dict[str, Record], plan: Record, folder: Path, pool: Pool) -> dict[str, Record]:
    print("Searching each method's learning rate.", flush=True)
    source, (kind, size, updates) = replace(source, half=CHOOSING), plan["budget"]
    if not SCORE.exists(folder / "start"):
        pool.start(
            functools.partial(job.start, source, {}, job.Budget(kind, size), folder / "start", None), folder / "start"
        )
    searches = search(source, methods, plan["own"], job.Budget(kind, size / _TRIALS_IN_A_RUN, updates), folder, pool)
    return {label: each.for_a_run(_TRIALS_IN_A_RUN) for label, each in searches.items()}


def _listed(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Sequence):
        require_count("seeds", seeds)
        return list(range(seeds))
    if not seeds or any(type(seed) is not int or seed < 0 for seed in seeds) or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be a count, or different whole numbers from 0 up, not {seeds!r}.")
    return list(seeds)


def _tell(score: Record, folder: Path) -> None:
    """A run's own output goes to its log, so say here what the user mustn't miss."""
    label, seed = score["label"], score["seed"]
    if "failed" in score:
        tqdm.write(f"{label} failed on seed {seed}: {score['failed']}")
    elif score["alarms"]:
        log = folder / folder_name(label, seed) / "log.txt"
        tqdm.write(f"Warning: {label} raised {', '.join(score['alarms'])} on seed {seed}. {log} says what to do.")


def _runs(folder: Path, plan: Record) -> dict[str, dict[int, Record]]:
    places = {label: {seed: folder / folder_name(label, seed) for seed in plan["seeds"]} for label in plan["methods"]}
    return {
        label: {seed: SCORE.read(run) for seed, run in seeds.items() if SCORE.exists(run)}
        for label, seeds in places.items()
    }


def _summarise(folder: Path, plan: Record) -> Record:
    verdicts = judge_methods(_runs(folder, plan), SCORE.read(folder / "start"), plan)
    COMPARISON.write(folder, verdicts | {"budget": {"kind": plan["budget"][0], "size": plan["budget"][1]}})
    return COMPARISON.read(folder)
