"""The stages of a tuning. Each stores what it found, so that the same command goes on after it."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tqdm.auto import tqdm

from trl_zvp.commands.compare.experiment import Experiment
from trl_zvp.commands.compare.factory import CHOOSING, REPORTING, StrPath, TrainerFactory
from trl_zvp.commands.compare.job import Baseline, RunSpec
from trl_zvp.commands.compare.length import RunLength
from trl_zvp.commands.compare.methods import parse_methods
from trl_zvp.commands.pool import Pool, share_gpus
from trl_zvp.commands.tune.choosing import choose
from trl_zvp.commands.tune.results import write_results
from trl_zvp.errors import InputError, NoVerdictError, require_number
from trl_zvp.report.page import write_report
from trl_zvp.report.rates import Tuning
from trl_zvp.report.verdicts import listed
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.files import SCORE, TUNING
from trl_zvp.store.folders import owning
from trl_zvp.trainers.composed import ComposedTrainer

_FILES = ("trials", "start", "best", "report.html")
_SAVE_EVERY = 5  # seconds


def tune(
    config: StrPath | Callable[..., ComposedTrainer] | None = None,
    methods: Sequence[str] | Mapping[str, Mapping[str, object]] = ("grpo", "zvp"),
    *,
    hours: float,
    output_dir: StrPath = "runs/tune",
    benchmarks: StrPath | Sequence[StrPath] = (),
    workers: int | None = None,
    flags: Sequence[str] = (),
) -> Tuning:
    """Search each method's learning rate, then train the winner for the time that is left. Returns `tuning.json`.

    The same call resumes, and more `hours` go on from a finished model. `config` is a recipe's YAML file, or a function
    that builds a trainer. It and the other arguments are as in `compare`.

    Args:
        hours: For everything, on the clock. The recipe's own length doesn't count.
        output_dir: Gets the model in `best/`, its `recipe.yaml`, `tuning.json` and `report.html`.
    """
    began, chosen, folder = time.monotonic(), parse_methods(methods), Path(output_dir)
    require_number("hours", hours, low=1e-6)
    factory = replace(TrainerFactory.of(config, flags, benchmarks, chosen), half=CHOOSING)
    with owning(folder, _FILES, TUNING.name):
        state = _stored(folder, hours, list(chosen))
        with (
            closing(_Timer(state, folder, began, hours)) as timer,
            closing(Pool(share_gpus(workers), timer.tick)) as pool,
        ):
            experiment = Experiment(factory, chosen, pool)
            baseline = _begin(experiment, state, folder, timer)
            if "summary" in state and hours > state["asked"][0]:
                _reopen(state, folder / "best", timer)
            if "summary" not in state:
                state["asked"] = hours, list(chosen)
                timer.save()
            if "winner" not in state:
                state.update(choose(experiment, baseline, state, folder / "trials", timer.left))
                timer.save()
            if "summary" not in state:
                _train_winner(experiment.on_half(REPORTING), baseline, state, folder, timer)
                write_results(experiment.factory, chosen[state["winner"]], state, folder)
                timer.save()
    print(f"\nWrote {folder / 'best'} and {write_report([folder], folder)}.", *state["summary"], sep="\n")
    return TUNING.read(folder)


def _stored(folder: Path, hours: float, labels: list[str]) -> Tuning:
    state: Tuning = TUNING.get(folder)
    if "plan" not in state:  # nothing is stored yet, or the task was refused
        state = Tuning(asked=(hours, labels), seconds=0.0)
        TUNING.write(folder, state)
    if state["asked"][1] != labels:
        raise InputError(f"{folder} holds a tuning of other methods: {', '.join(state['asked'][1])}. Use another one.")
    return state


class _Timer:
    """Shows the time that is left, and stores the time that is spent, so that a kill loses only seconds of it."""

    def __init__(self, state: Tuning, folder: Path, began: float, hours: float) -> None:
        self._state, self._folder = state, folder
        self._began = began - state["seconds"]
        self.deadline = self._began + 3600 * hours
        layout = "{desc}: {percentage:3.0f}%|{bar}| {postfix[0]} left"
        self._bar = tqdm(None, "Tuning", 3600 * hours, bar_format=layout, postfix=[""], mininterval=5)

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def require(self, seconds: float, overhead: float) -> None:
        if self.left() < seconds:
            least = (time.monotonic() - self._began + 2 * seconds) / 3600
            raise InputError(
                f"Loading and scoring a model takes {overhead:.0f} seconds here, so this needs --hours {least:.3g} or "
                "more. Fewer held-out problems would make scoring quicker."
            )

    def save(self) -> None:
        self._state["seconds"] = time.monotonic() - self._began
        TUNING.write(self._folder, self._state)

    def tick(self) -> None:
        spent = time.monotonic() - self._began
        self._bar.postfix[0] = tqdm.format_interval(max(self.left(), 0))
        self._bar.update(min(spent, self._bar.total) - self._bar.n)
        if "summary" not in self._state and spent - self._state["seconds"] >= _SAVE_EVERY:
            self.save()

    def close(self) -> None:
        self._bar.close()


def _begin(experiment: Experiment, state: Tuning, folder: Path, timer: _Timer) -> Baseline:
    """Check the task and score the starting model, which also shows how long that takes."""
    place, stored = folder / "trials" / "start", state.get("plan", {}).get("description")
    baseline = experiment.begin(place, RunLength("hours", 1), stored)
    if stored is None:
        overhead = baseline.load_seconds + SCORE.read(place)["scoring_seconds"]
        timer.require(3 * overhead + baseline.sampling_seconds, overhead)
        state["plan"] = {"description": baseline.record.as_json()}
        state["overhead"], state["sampling_seconds"] = overhead, baseline.sampling_seconds
    return baseline


def _reopen(state: Tuning, best: Path, timer: _Timer) -> None:
    """Let a finished tuning train on, with the settings that it chose."""
    timer.require(3 * state["overhead"], state["overhead"])
    if last_whole_checkpoint(best, weights_only=True) is None:
        raise InputError(
            f"{best} has no checkpoint to go on from. Use --model_name_or_path {best} in a new output_dir."
        )
    (best / SCORE.name).unlink(missing_ok=True)
    del state["summary"]


def _train_winner(experiment: Experiment, baseline: Baseline, state: Tuning, folder: Path, timer: _Timer) -> None:
    label, best = state["winner"], folder / "best"
    tqdm.write(f"Training {label} with {listed(state['settings'])} for the rest of the time.")
    scoring_seconds = experiment.score_start(folder / "start")["scoring_seconds"]
    state["keep_best"] = state.get("keep_best") or 11 * scoring_seconds < timer.left() / 5
    settings = experiment.methods[label] | state["settings"] | {"keep_best": state["keep_best"]}
    deadline = timer.deadline - 1.5 * state["overhead"]  # for saving, the last score and the report
    spec = RunSpec(label, settings, 0, baseline.length, deadline=deadline)
    if failure := experiment.train_one(best, spec).get("failed"):
        raise NoVerdictError(f"The winner, {label}, failed in {best}: {failure}. The same command goes on.")
