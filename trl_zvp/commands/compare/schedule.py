"""Work through a comparison's runs, seed by seed."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from trl_zvp.commands.compare import job
from trl_zvp.commands.compare.methods import folder_name, parse_methods
from trl_zvp.commands.compare.process import Child
from trl_zvp.errors import InputError, require_choice, require_count, require_number
from trl_zvp.recipe import parse_recipe
from trl_zvp.report.page import write_report
from trl_zvp.report.verdicts import judge_methods, print_comparison
from trl_zvp.store.files import COMPARISON, PLAN, SCORE, Record
from trl_zvp.store.saved_models import weight_files
from trl_zvp.store.writing import sole_writer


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
    """
    if callable(config):
        config, build_trainer = None, config
    chosen, folder = parse_methods(methods), Path(output_dir)
    flags = [*(["--config", os.fspath(config)] if config else []), *flags]
    sources = [
        os.fspath(source) for source in ([benchmarks] if isinstance(benchmarks, str | os.PathLike) else benchmarks)
    ]
    gpus = (
        os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if "CUDA_VISIBLE_DEVICES" in os.environ
        else map(str, range(64))
    )
    devices: list[str | None] = list(gpus)[: torch.cuda.device_count()] or [None]  # type: ignore[assignment]
    workers = len(devices) if workers is None else workers
    seeds = _listed(seeds)
    require_count("workers", workers)
    require_choice("budget", budget, ("rollouts", "updates", "seconds"))
    if budget_size is not None or budget == "seconds":
        require_number("budget_size", budget_size, low=1)
    if bool(flags) == bool(build_trainer):
        raise InputError("Give either a recipe, or a function that builds a trainer.")
    if flags:
        for settings in chosen.values():  # each fault that needs no process to find
            task = parse_recipe(flags, "trl-zvp compare", settings, training=False).task
        if not (sources or task.eval_dataset_name or task.dataset_test_split):
            raise InputError("There is no evaluation data. Set eval_dataset_name in the recipe, or give --benchmarks.")

    with sole_writer(folder, "compare"):
        if not PLAN.exists(folder) and (
            weight_files(folder) or any(folder.glob("*-seed*/")) or COMPARISON.exists(folder)
        ):
            raise InputError(f"{folder} holds something else than this comparison. Use another output_dir.")
        stored = PLAN.read(folder) if PLAN.exists(folder) else {"description": None, "methods": [], "seeds": []}
        if not PLAN.exists(folder):
            (folder / "start" / SCORE.name).unlink(missing_ok=True)
        work = job.Source(flags, build_trainer, sources)
        print("Checking the task and scoring the starting model.", flush=True)
        call = functools.partial(
            job.start, work, chosen, job.Budget(budget, budget_size), folder / "start", stored["description"]
        )
        plan = _checked_start(Child(call, folder / "start" / "log.txt", devices[0]))
        plan["methods"] = list(dict.fromkeys([*chosen, *stored["methods"]]))
        plan["seeds"] = sorted({*seeds, *stored["seeds"]})
        PLAN.write(folder, plan)

        todo = [
            (label, seed, functools.partial(job.run, work, label, settings, seed, job.Budget(*plan["budget"]), run))
            for seed in seeds
            for label, settings in chosen.items()
            if not SCORE.exists(run := folder / folder_name(label, seed)) or "failed" in SCORE.read(run)
        ]
        _work_through(todo, [devices[slot % len(devices)] for slot in range(workers)], folder, plan)
        comparison = _summarise(folder, plan)
        print_comparison(comparison)
        print(f"\nWrote {write_report([folder], folder)}")
    return comparison


def _listed(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Sequence):
        require_count("seeds", seeds)
        return list(range(seeds))
    if not seeds or any(type(seed) is not int or seed < 0 for seed in seeds) or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be a count, or different whole numbers from 0 up, not {seeds!r}.")
    return list(seeds)


def _checked_start(child: Child) -> Record:
    try:
        outcome = child.outcome()
    finally:
        child.stop()
    if "error" in outcome:
        where = "" if outcome["bad_input"] else f" Nothing was trained. The traceback is in {child.log}."
        raise InputError(outcome["error"] + where)
    return outcome["result"]


def _work_through(todo: list[Any], free: list[str | None], folder: Path, plan: Record) -> None:
    """A run that fails is recorded as such, and the others go on."""
    running: dict[Child, tuple[str, int]] = {}
    with tqdm(total=len(todo), desc="Comparing", unit="run", smoothing=0, disable=not todo) as progress:
        try:
            while todo or running:
                while todo and free:
                    label, seed, call = todo.pop(0)
                    running[Child(call, folder / folder_name(label, seed) / "log.txt", free.pop(0))] = label, seed
                    progress.set_postfix_str("; ".join(f"{label}, seed {seed}" for label, seed in running.values()))
                time.sleep(0.2)
                for child in [child for child in running if child.process.poll() is not None]:
                    (label, seed), outcome = running.pop(child), child.outcome()
                    _record(label, seed, outcome, child.log)
                    free.append(child.gpu)
                    _summarise(folder, plan)
                    progress.update()
        finally:
            for child in running:
                child.stop()


def _record(label: str, seed: int, outcome: Record, log: Path) -> None:
    """A run's own output goes to its log, so say here what the user mustn't miss."""
    if "error" in outcome:
        score = {"label": label, "seed": seed, "failed": f"{outcome['error']} (see {log.parent.name}/{log.name})"}
        tqdm.write(f"{label} failed on seed {seed}: {score['failed']}")
    else:
        score = outcome["result"]
        if score["alarms"]:
            tqdm.write(f"Warning: {label} raised {', '.join(score['alarms'])} on seed {seed}. {log} says what to do.")
    SCORE.write(log.parent, score)


def _summarise(folder: Path, plan: Record) -> Record:
    places = {label: {seed: folder / folder_name(label, seed) for seed in plan["seeds"]} for label in plan["methods"]}
    runs = {
        label: {seed: SCORE.read(run) for seed, run in seeds.items() if SCORE.exists(run)}
        for label, seeds in places.items()
    }
    budget = {"kind": plan["budget"][0], "size": plan["budget"][1]}
    COMPARISON.write(folder, judge_methods(runs, SCORE.read(folder / "start")) | {"budget": budget})
    return COMPARISON.read(folder)
