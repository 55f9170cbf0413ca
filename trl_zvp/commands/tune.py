"""`trl-zvp tune`: turn a recipe and some hours into the best model, and say whether it learned."""

import functools
import math
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard
from tqdm.auto import tqdm

from trl_zvp.choices import METHODS, Method
from trl_zvp.commands.compare import job
from trl_zvp.commands.compare.methods import parse_methods
from trl_zvp.commands.compare.pool import Pool
from trl_zvp.commands.compare.search import Search, search
from trl_zvp.commands.compare.source import CHOOSING, REPORTING, Source
from trl_zvp.config import LENGTH
from trl_zvp.errors import InputError, NoVerdictError, require_number
from trl_zvp.method.gains import Gain
from trl_zvp.publishing import scores
from trl_zvp.recipe import as_settings
from trl_zvp.report.page import write_report
from trl_zvp.store.files import SCORE, TUNING, Record
from trl_zvp.store.setup import read_setup
from trl_zvp.store.writing import sole_writer

_SEARCH_SHARE = 0.5  # of the hours, at most
_TRIALS = 6  # that the time is planned for, for each method
_FEW_UPDATES = 10
_SAVE_EVERY = 5  # seconds


def tune(
    config: str | os.PathLike[str] | Callable[..., Any] | None = None,
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]] = ("grpo", "zvp"),
    *,
    hours: float,
    output_dir: str | os.PathLike[str] = "runs/tune",
    benchmarks: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    workers: int | None = None,
    flags: Sequence[str] = (),
) -> dict[str, Any]:
    """Search each method's learning rate, then train the winner for the time that is left. Returns `tuning.json`.

    The same call resumes. `config` is a recipe's YAML file, or a function that builds a trainer. It and the other
    arguments are as in `compare`.

    Args:
        hours: For everything, on the clock. The recipe's own length doesn't count.
        output_dir: Gets the model in `best/`, its `recipe.yaml`, `tuning.json` and `report.html`.
    """
    began, chosen, folder, pool = time.monotonic(), parse_methods(methods), Path(output_dir), Pool(workers)
    require_number("hours", hours, low=1e-6)
    source = Source.of(config, None, flags, benchmarks, chosen)
    bar = "{desc}: {percentage:3.0f}%|{bar}| {postfix[0]} left"
    with (
        sole_writer(folder, "tune"),
        tqdm(None, "Tuning", 3600 * hours, bar_format=bar, postfix=[""], mininterval=5) as progress,
    ):
        if not TUNING.exists(folder) and any(path.is_dir() and path.name != "trials" for path in folder.iterdir()):
            raise InputError(f"{folder} holds something else than this tuning. Use another output_dir.")
        state: Record = {"seconds": 0.0, "asked": [hours, list(chosen)]}
        state |= TUNING.read(folder) if TUNING.exists(folder) else {}
        if state["asked"] != [hours, list(chosen)]:
            raise InputError(f"{folder} holds a tuning with other hours or methods: {state['asked']}. Use another one.")
        began -= state["seconds"]

        def left() -> float:
            return 3600 * hours - (time.monotonic() - began)

        saved: Record = {}

        def tick() -> None:
            spent = time.monotonic() - began
            progress.postfix[0] = tqdm.format_interval(max(left(), 0))
            progress.update(min(spent, 3600 * hours) - progress.n)
            now = state | {"seconds": spent // _SAVE_EVERY * _SAVE_EVERY}
            if "plan" in state and "summary" not in state and now != saved:
                TUNING.write(folder, now)
                saved.update(now)

        pool.on_wait = tick
        _start(source, chosen, state, folder, pool, 3600 * hours)
        if "summary" not in state:
            _search_and_train(source, chosen, state, folder, pool, left)
            state["seconds"] = 3600 * hours - left()
            TUNING.write(folder, state)
    write_report([folder], folder)
    print(
        f"\nWrote {folder / 'best'}, {folder / 'recipe.yaml'} and {folder / 'report.html'}.",
        *state["summary"],
        sep="\n",
    )
    return TUNING.read(folder)


def _start(source: Source, methods: dict[str, Record], state: Record, folder: Path, pool: Pool, seconds: float) -> None:
    """Check the task, score the starting model, and plan the trials by how long that took."""
    began, place = time.monotonic(), folder / "trials" / "start"
    stored = state.get("plan", {}).get("description")
    if stored is None:
        (place / SCORE.name).unlink(missing_ok=True)
    call = functools.partial(job.start, replace(source, half=CHOOSING), methods, job.Budget("hours", 1), place, stored)
    plan, overhead = pool.start(call, place), time.monotonic() - began
    if stored is None:
        waves = math.ceil(len(methods) / len(pool.slots))
        if seconds < (least := (4 + 2 * waves) * overhead):
            raise InputError(
                f"Loading and scoring a model takes {overhead:.0f} seconds here, so tuning needs --hours "
                f"{least / 3600 * 1.3:.2g} or more. Fewer held-out problems would make scoring quicker."
            )
        trial = max(_SEARCH_SHARE * seconds / (_TRIALS * waves) - overhead, overhead / 2)
        state |= {"plan": plan, "overhead": overhead, "trial_seconds": trial, "wave": waves * (trial + overhead)}


def _search_and_train(
    source: Source, methods: dict[str, Record], state: Record, folder: Path, pool: Pool, left: Callable[[], float]
) -> None:
    seconds, overhead, updates = 3600 * state["asked"][0], state["overhead"], state["plan"]["budget"][2]
    if "winner" not in state:
        budget = job.Budget("hours", state["trial_seconds"] / 3600, updates)
        searches = search(
            replace(source, half=CHOOSING),
            methods,
            state["plan"]["own"],
            budget,
            folder / "trials",
            pool,
            lambda: left() - state["wave"] / 2 > (1 - _SEARCH_SHARE) * seconds,
        )
        state |= _choose(searches, (left() - 3 * overhead) / state["trial_seconds"])
    label, best, start = state["winner"], folder / "best", folder / "start"
    tqdm.write(f"Training {label} with {_listed(state['settings'])} for the rest of the time.")
    source = replace(source, half=REPORTING)
    if not SCORE.exists(start):
        pool.start(functools.partial(job.start, source, {}, job.Budget("hours", 1), start, None), start)
    # Left over for loading, saving, the last score and the report.
    state.setdefault("final_seconds", max(left() - 2 * overhead, state["trial_seconds"]))
    can_afford_ten = 10 * SCORE.read(start)["scoring_seconds"] < state["final_seconds"] / 5
    settings = methods[label] | state["settings"] | {"keep_best": can_afford_ten}
    budget = job.Budget("hours", float(f"{state['final_seconds'] / 3600:.4g}"), updates)
    if not SCORE.exists(best) or "failed" in SCORE.read(best):
        list(pool.run({best: (label, 0, functools.partial(job.run, source, label, settings, 0, budget, best))}))
    if "failed" in (score := SCORE.read(best)):
        raise NoVerdictError(f"The winner, {label}, failed in {best}: {score['failed']}. The same command goes on.")

    gain = Gain.of(SCORE.read(start)["by_problem"], score["by_problem"])
    assert gain is not None
    own = scores.Score("held out", gain.metric, gain.after, score["sampling"], gain.before)
    scores.publish(ModelCard.load(best / "README.md"), best, [own])
    _write_recipe(source, settings, score["updates"], folder)
    state |= {"gain": gain._asdict(), "summary": list(_summary(state, gain, score, source, folder))}


def _choose(searches: dict[str, Search], times_as_long: float) -> Record:
    metric = "reward" if any(each.metric == "reward" for each in searches.values()) else "accuracy"
    trials = {label: each.trials[each.best] for label, each in searches.items()}
    sound = {label: trial[metric] for label, trial in trials.items() if "failed" not in trial}
    if not sound:
        raise NoVerdictError(f"Every trial failed. The first: {next(iter(trials.values()))['failed']}")
    # A trial whose reward fell was stopped early, perhaps before its score showed the harm.
    sound = {label: sound[label] for label in sound if searches[label].value(trials[label]) > -math.inf} or sound
    winner = searches[max(sound, key=sound.__getitem__)]
    return {
        "winner": winner.label,
        "settings": winner.for_a_run(times_as_long),
        "metric": metric,
        "start": winner.start[metric],
        "trials": [trial for each in searches.values() for trial in each.record(metric)],
        "rivals": [label for label, score in sound.items() if max(sound.values()) - score <= winner.noise],
        "cut_short": winner.next_trial() is not None,
    }


def _listed(settings: Record) -> str:
    return " and ".join(f"{name} {value:g}" for name, value in settings.items())


def _write_recipe(source: Source, settings: Record, updates: int, folder: Path) -> None:
    """The recipe with the winner's settings. For a script it holds only those."""
    own = (
        {name: value for name, value in as_settings(source.flags).items() if name not in LENGTH} if source.flags else {}
    )
    settings = dict(settings)
    if (name := Method(*(str(settings[kind]) for kind in Method._fields)).name) in METHODS and source.flags:
        settings = {"method": name} | {key: value for key, value in settings.items() if key not in Method._fields}
        own = {key: value for key, value in own.items() if key not in Method._fields}
    if source.benchmarks:
        own |= {"eval_dataset_name": source.benchmarks[0], "dataset_test_split": None}
    recipe = own | settings | {"max_steps": updates, "seed": 0, "output_dir": str(folder / "again")}
    plain = {key: getattr(value, "__name__", value) for key, value in recipe.items()}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(plain, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _summary(state: Record, gain: Gain, score: Record, source: Source, folder: Path) -> Iterator[str]:
    if (most := max(trial["updates"] or 0 for trial in state["trials"])) < _FEW_UPDATES:
        yield f"No trial had time for more than {most} updates, so the rate is little more than a guess."
    elif state["cut_short"]:
        yield "The time for the search ran out before it had tried both sides of the best setting."
    if score["alarms"]:
        yield f"The long run raised {', '.join(score['alarms'])}. {folder / 'best' / 'log.txt'} says what to do."
    level = [label for label in state["rivals"] if label != state["winner"]]
    yield (
        f"The winner is {state['winner']} with {_listed(state['settings'])}, trained for {score['updates']:,} updates."
        + f" The trials could not tell it from {' or '.join(level)}." * bool(level)
    )
    yield f"{gain} Nothing was chosen by these problems. Sampling: {score['sampling']}."
    best = shlex.quote(str(folder / "best"))
    base = read_setup(str(folder / "best")).get("base")
    if gain.low <= 0:
        check = f"trl-zvp probe {shlex.join(source.flags)}" if source.flags else "probe_model(...)"
        yield f"Nothing beat the start. Give it more hours, or see whether the model ever earns a reward: {check}"
    elif base and base["is_local"]:
        yield f"Next: trl-zvp export {best} --output_dir {shlex.quote(str(folder / 'merged'))}"
    else:
        yield f"Next: trl-zvp push {best} --hub_model_id USER/NAME"
