"""Read the logs, samples and evaluations in run folders."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trl_zvp.errors import InputError
from trl_zvp.store.files import RUN, read_json, stored_results


@dataclass
class Run:
    """A folder from training, from evaluation, or both. A stock `GRPOTrainer` run has only its logs."""

    name: str
    folder: Path
    logs: list[dict[str, Any]] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)
    evaluations: list[dict[str, Any]] = field(default_factory=list)

    def last(self, key: str) -> Any:
        """The latest logged value of a metric, or `None`."""
        return next((log[key] for log in reversed(self.logs) if log.get(key) is not None), None)


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A run for each folder. A folder that only evaluates one of the others joins that run."""
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    if not folders:
        raise InputError("Name at least one run folder.")
    runs = [_read_run(folder, _short_name(folder, folders)) for folder in folders]
    trained = {run.folder: run for run in runs if run.logs}
    for run in runs:
        for results in list(run.evaluations):
            owner = trained.get(Path(results["settings"]["model"]))
            if owner and not run.logs:
                run.evaluations.remove(results)
                owner.evaluations += [] if results in owner.evaluations else [results]
    return [run for run in runs if run.logs or run.evaluations]


def _short_name(folder: Path, folders: list[Path]) -> str:
    """The fewest last parts of the path that no other folder ends with."""
    for depth in range(1, len(folder.parts)):
        if sum(other.parts[-depth:] == folder.parts[-depth:] for other in folders) == 1:
            return "/".join(folder.parts[-depth:])
    return str(folder)


def _read_run(folder: Path, name: str) -> Run:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder.")
    run = Run(name, folder, evaluations=list(stored_results(folder)))
    states = [*folder.glob("trainer_state.json"), *folder.glob("checkpoint-*/trainer_state.json")]
    for path in sorted(states, key=lambda state: state.stat().st_mtime):
        with contextlib.suppress(InputError):  # a crash can leave the newest one cut short
            run.logs = read_json(path).get("log_history", [])
    if RUN.exists(folder):
        run.record = RUN.read(folder)
    if not (run.logs or run.evaluations):
        raise InputError(
            f"{folder} has no readable trainer_state.json with logs, and no results.json of `trl-zvp eval`."
        )
    return run
