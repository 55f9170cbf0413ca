"""Work through runs, each in a process of its own."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from trl_zvp.commands.compare.process import Child
from trl_zvp.errors import InputError, require_count
from trl_zvp.store.files import SCORE, Record


class Pool:
    """`workers` runs at a time, by default one for each GPU. `on_wait` is called while they run."""

    def __init__(self, workers: int | None) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (visible.split(",") if visible else list(map(str, range(64))))[: torch.cuda.device_count()]
        devices: list[str | None] = [*gpus] or [None]
        require_count("workers", count := len(devices) if workers is None else workers)
        self.slots = [devices[slot % len(devices)] for slot in range(count)]
        self.on_wait: Callable[[], Any] = lambda: None

    def start(self, call: Callable[[], Record], folder: Path) -> Record:
        """The result of `job.start`. Its failure is the user's to mend."""
        ((_, outcome),) = self._outcomes({folder: call})
        if "error" in outcome:
            where = "" if outcome["bad_input"] else f" Nothing was trained. The traceback is in {folder / 'log.txt'}."
            raise InputError(outcome["error"] + where)
        if outcome["result"]["own"]["one_server"] and len(self.slots) > 1:
            tqdm.write("The runs go one at a time, since a vLLM server holds the weights of one model.")
            del self.slots[1:]
        return outcome["result"]

    def run(self, runs: Mapping[Path, tuple[str, int, Callable[[], Record]]]) -> Iterator[Record]:
        """Takes each run's label, seed and call. One that fails is recorded as such, and the others go on."""
        for folder, outcome in self._outcomes({folder: call for folder, (_, _, call) in runs.items()}):
            label, seed, _ = runs[folder]
            failure = {"label": label, "seed": seed, "failed": f"{outcome.get('error')} (see {folder.name}/log.txt)"}
            SCORE.write(folder, score := outcome.get("result", failure))
            yield score

    def _outcomes(self, calls: dict[Path, Callable[[], Record]]) -> Iterator[tuple[Path, Record]]:
        running: dict[Child, Path] = {}
        free, waiting = list(self.slots), list(calls)
        try:
            while waiting or running:
                while waiting and free:
                    folder = waiting.pop(0)
                    running[Child(calls[folder], folder / "log.txt", free.pop(0))] = folder
                time.sleep(0.2)
                self.on_wait()
                for child in [child for child in running if child.process.poll() is not None]:
                    free.append(child.gpu)
                    yield running.pop(child), child.outcome()
        finally:
            for child in running:
                child.stop()
