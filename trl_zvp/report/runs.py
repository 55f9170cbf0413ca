"""Read the logs, samples and evaluations in run folders."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from trl_zvp.errors import InputError
from trl_zvp.publishing.scores import Score, logged
from trl_zvp.report.verdicts import ComparisonPlan, RunScore
from trl_zvp.store.files import HELD_OUT, PLAN, RESULTS, RUN, SCORE, TUNING, Record, read_json, stored_results
from trl_zvp.store.record import RunRecord, command_record, trainer_record
from trl_zvp.store.sample_log import START_FOLDER
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.saved_models import weights_digest


@dataclass
class Run:
    """A folder from training, from evaluation, or both. A stock `GRPOTrainer` run has only its logs."""

    name: str
    folder: Path
    logs: list[Record] = field(default_factory=list)
    notes: Record = field(default_factory=dict)  # `_run.json`: its alarms, samples and sampling
    evaluations: list[Record] = field(default_factory=list)
    score: RunScore = field(default_factory=RunScore)  # from `compare`
    problems: Record = field(default_factory=dict)  # `held_out.json`: each one's scores, stage by stage
    keeps_best: bool = False  # whether the held-out problems chose its checkpoint

    def last(self, key: str) -> float | None:
        """The latest logged value of a metric, or `None`."""
        return next((log[key] for log in reversed(self.logs) if log.get(key) is not None), None)

    @cached_property
    def record(self) -> RunRecord:
        """What decided its training. A run of the first release tells less, and one of `GRPOTrainer` nothing."""
        return trainer_record(self.folder) or RunRecord()

    @property
    def method(self) -> str | None:
        return self.notes.get("method")

    @property
    def seed(self) -> int | None:
        return self.score.get("seed", self.record.settings.get("seed"))

    @cached_property
    def reward_names(self) -> list[str]:
        return sorted({m[1] for log in self.logs for name in log if (m := re.fullmatch("rewards/(.*)/mean", name))})

    @cached_property
    def model(self) -> str | None:
        """The one that it started from. For a run that goes on from an adapter, only the command knows that."""
        command = command_record(self.folder) or RunRecord()
        return command.settings.get("model_name_or_path") or self.record.settings.get("model")

    @cached_property
    def start_evaluation(self) -> Record:
        return RESULTS.get(self.folder if self.folder.name == START_FOLDER else self.folder / START_FOLDER)

    @cached_property
    def plan(self) -> ComparisonPlan:
        """Of the comparison that it belongs to, or empty."""
        return PLAN.get(self.folder.parent) if "label" in self.score else {}

    @cached_property
    def _weights(self) -> str | None:
        return weights_digest(self.folder)

    def is_current(self, results: Record) -> bool:
        """Whether an evaluation is of the weights that the folder holds now."""
        return results["settings"]["weights"] == self._weights

    def held_out(self) -> list[Score]:
        """The held-out scores that were logged for the last update."""
        sampling = str(Sampling.of(self.notes["sampling"])) if "sampling" in self.notes else ""
        return logged(self.logs, self.logs[-1]["step"], sampling) if self.logs else []


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A run for each folder, or for each of a comparison's. One that only evaluates another joins it."""
    if any(folder.is_dir() for folder in folders):  # as `runs/*` gives them
        folders = [folder for folder in folders if not folder.is_file()]
    folders = list(dict.fromkeys(each for folder in folders for each in _expanded(folder.resolve())))
    if not folders:
        raise InputError("Name at least one run folder.")
    runs = [_read_run(folder, _short_name(folder, folders)) for folder in folders]
    trained = {run.folder: run for run in runs if run.logs}
    for run in runs:
        for results in list(run.evaluations):
            owner = trained.get(Path(results["settings"]["model"]))
            if owner and not run.logs:
                run.evaluations.remove(results)
                if results not in owner.evaluations:
                    owner.evaluations.append(results)
    return [run for run in runs if run.logs or run.evaluations or run.score]


def _expanded(folder: Path) -> list[Path]:
    if TUNING.exists(folder):
        return [folder / "best"]
    if PLAN.exists(folder):
        return sorted(path.parent for path in folder.glob(f"*/{SCORE.name}"))
    return [] if PLAN.exists(folder.parent) and not (SCORE.exists(folder) or RUN.exists(folder)) else [folder]


def _short_name(folder: Path, folders: list[Path]) -> str:
    """The fewest last parts of the path that no other folder ends with."""
    for depth in range(1, len(folder.parts)):
        if sum(other.parts[-depth:] == folder.parts[-depth:] for other in folders) == 1:
            return "/".join(folder.parts[-depth:])
    return str(folder)


def _read_run(folder: Path, name: str) -> Run:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder.")
    run = Run(name, folder, notes=RUN.get(folder), score=SCORE.get(folder), problems=HELD_OUT.get(folder))
    run.evaluations = list(stored_results(folder))
    states = [*folder.glob("trainer_state.json"), *folder.glob("checkpoint-*/trainer_state.json")]
    for path in sorted(states, key=lambda state: state.stat().st_mtime):
        with contextlib.suppress(InputError):  # a crash can leave the newest one cut short
            state = read_json(path)
            run.logs, run.keeps_best = state.get("log_history", []), state.get("best_metric") is not None
    if not (run.logs or run.evaluations or run.score):
        raise InputError(
            f"{folder} has no readable trainer_state.json with logs, and no results.json of `trl-zvp eval`."
        )
    return run
