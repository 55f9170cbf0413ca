"""Train in worker processes. A worker serves job after job, and each job finds it as a new process would be."""

import gc
import linecache
import logging
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import cloudpickle
import torch

import trl_zvp.trainers.composed  # noqa: F401  # so that `_LIBRARIES` has them all
from trl_zvp.errors import InputError, require_count
from trl_zvp.redaction import without_secrets
from trl_zvp.workers import Worker, WorkerDied

T = TypeVar("T")

# loky replaces a worker that has grown by 300 MB, as every trainer's does. `_serve` looks for real leaks.
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}
_LEFT_BY_VLLM = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "VLLM_PORT")

# These two are a worker's own.
_LIBRARIES = {name.partition(".")[0] for name in sys.modules}
_is_reusable = True


class Failure(NamedTuple):
    """Why a job gave no result."""

    message: str
    is_bad_input: bool = False


def share_gpus(workers: int | None) -> list[str | None]:
    """The GPU of each worker. By default there is one worker for each GPU."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    gpus: list[str | None] = [*visible.split(",")[:count]] or [None]
    if workers is None:
        return gpus
    require_count("workers", workers)
    return [gpus[index % len(gpus)] for index in range(workers)]


class Pool:
    """A worker for each of `gpus`, where `None` sees them all. `on_wait` is called every second while jobs run."""

    def __init__(self, gpus: Sequence[str | None], on_wait: Callable[[], object] = lambda: None) -> None:
        own = [{} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus]
        self.workers = [Worker(_ENVIRONMENT | environment) for environment in own]
        self.on_wait = on_wait

    def run(self, jobs: Mapping[Path, Callable[[], T]]) -> Iterator[tuple[Path, T | Failure]]:
        """Each job's folder and outcome, as it ends. Its output goes to `log.txt` in that folder."""
        free, waiting = list(self.workers), list(jobs)
        running: dict[Future[tuple[T | Failure, bool]], tuple[Worker, Path]] = {}
        try:
            while waiting or running:
                while waiting and free:
                    worker, folder = free.pop(0), waiting.pop(0)
                    running[_submit(worker, jobs[folder], folder)] = worker, folder
                done, _ = wait(running, timeout=1, return_when=FIRST_COMPLETED)
                self.on_wait()
                for future in done:
                    worker, folder = running.pop(future)
                    try:
                        outcome, is_reusable = worker.result(future)
                    except WorkerDied as error:
                        outcome, is_reusable = Failure(str(error)), False
                    if not is_reusable:
                        worker.close()
                    free.append(worker)
                    yield folder, outcome
        finally:
            for worker, _ in running.values():
                worker.close()

    def run_one(self, job: Callable[[], T], folder: Path) -> T | Failure:
        """An `InputError` in the job is raised here."""
        ((_, outcome),) = self.run({folder: job})
        if isinstance(outcome, Failure) and outcome.is_bad_input:
            raise InputError(outcome.message)
        return outcome

    def close(self) -> None:
        """End the processes. A later job starts a new one."""
        for worker in self.workers:
            worker.close()


def retire_worker() -> None:
    """For a job that changes its process for good: the next job gets a new one."""
    global _is_reusable
    _is_reusable = False


def _submit(worker: Worker, job: Callable[[], T], folder: Path) -> Future[tuple[T | Failure, bool]]:
    folder.mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name not in _LEFT_BY_VLLM}
    environment |= worker.environment | {"MASTER_PORT": "0"}  # runs can't share a port, and TRL finds a free one for 0
    # A notebook's source is nowhere else, and the record of a run needs it.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    context = os.getcwd(), list(sys.path), environment, cells
    # The worker unpickles the job itself, so that the user's imports see this path, and their errors reach the log.
    return worker.submit(partial(_serve, cloudpickle.dumps(job), folder, *context))


def _serve(
    job: bytes, folder: Path, cwd: str, path: list[str], environment: dict[str, str], cells: Mapping[str, tuple]
) -> tuple[T | Failure, bool]:
    """The job's outcome, and whether this process can take another, having given back the memory of every model."""
    os.chdir(cwd)
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(environment)
    linecache.cache.update(cells)
    with (folder / "log.txt").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trl_zvp").setLevel(logging.INFO)

    layers = WeakSet[torch.nn.Module]()
    noting = torch.nn.modules.module.register_module_parameter_registration_hook(lambda layer, *_: layers.add(layer))
    with noting, warnings.catch_warnings():  # each job's log gets its own warnings
        outcome: T | Failure = _outcome(job)
    _forget_users_modules({cwd, path[0], *(set(sys.path) - set(path))})
    gc.collect()
    gc.freeze()  # the next collection needn't walk the libraries' objects
    try:
        torch.cuda.empty_cache()
    except RuntimeError:  # an error in a CUDA kernel spoils its process
        retire_worker()
    return outcome, _is_reusable and not layers


def _outcome(job: bytes) -> T | Failure:
    try:
        return pickle.loads(job)()
    except (Exception, SystemExit) as error:  # argparse exits
        print(without_secrets(traceback.format_exc()), file=sys.stderr)
        if isinstance(error, InputError):
            return Failure(without_secrets(str(error)), is_bad_input=True)
        return Failure(without_secrets(" ".join("".join(traceback.format_exception_only(error)).split())))


def _forget_users_modules(folders: set[str]) -> None:
    """Those in `folders`. A reward may keep a count or a model in its module, and the next run must not find it."""
    roots, forgotten = {Path(folder).resolve() for folder in folders}, set()
    for name in sys.modules.keys() - _LIBRARIES:
        spec = None if "." in name else getattr(sys.modules[name], "__spec__", None)
        if spec is not None:
            places = spec.submodule_search_locations or [spec.origin or ""]
            if any(os.path.isabs(place) and Path(place).resolve().parent in roots for place in places):
                forgotten.add(name)
    for name in list(sys.modules):
        if name.partition(".")[0] in forgotten:
            del sys.modules[name]
