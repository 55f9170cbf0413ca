"""What `compare` and `tune` share: jobs that go on from what their folders hold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from trl_zvp.commands.compare import job
from trl_zvp.commands.compare.factory import Settings, TrainerFactory
from trl_zvp.commands.compare.length import RunLength
from trl_zvp.commands.pool import Failure, Pool
from trl_zvp.errors import InputError
from trl_zvp.redaction import next_command
from trl_zvp.report.verdicts import RunScore
from trl_zvp.store.files import SCORE
from trl_zvp.store.record import RunRecord


def is_finished(folder: Path) -> bool:
    return SCORE.exists(folder) and "failed" not in SCORE.read(folder)


def next_for_recipe(factory: TrainerFactory, command: str, in_python: str) -> str:
    name, *options = command.split()
    return next_command(name, *factory.flags, *options) if factory.flags else f"Next: {in_python}"


@dataclass
class Experiment:
    """The user's trainer, the methods to try on it, and the workers that do so."""

    factory: TrainerFactory
    methods: dict[str, Settings]
    pool: Pool

    def on_half(self, half: int) -> "Experiment":
        return replace(self, factory=replace(self.factory, half=half))

    def begin(self, folder: Path, length: RunLength, stored: Mapping[str, object] | None) -> job.Baseline:
        """Check the task against its `stored` record, if it has one, and score the starting model in `folder`."""
        if stored is None:  # a score may be left from a call that ended before it stored its record
            (folder / SCORE.name).unlink(missing_ok=True)
        baseline = self._start(folder, length, None if stored is None else RunRecord.from_json(stored))
        self.factory = replace(self.factory, stored_defaults=baseline.stored_defaults)
        if baseline.uses_vllm_server and len(self.pool.workers) > 1:
            tqdm.write("The runs go one at a time, since a vLLM server holds the weights of one model.")
            del self.pool.workers[1:]
        return baseline

    def score_start(self, folder: Path) -> RunScore:
        if not SCORE.exists(folder):
            self._start(folder, RunLength("hours", 1), None)
        return SCORE.read(folder)

    def _start(self, folder: Path, length: RunLength, stored: RunRecord | None) -> job.Baseline:
        outcome = self.pool.run_one(partial(job.start, self.factory, self.methods, length, folder, stored), folder)
        if isinstance(outcome, Failure):
            raise InputError(f"{outcome.message} Nothing was trained. The traceback is in {folder / 'log.txt'}.")
        return outcome

    def train(self, runs: Mapping[Path, job.RunSpec]) -> Iterator[RunScore]:
        """Those that aren't finished, which includes any that failed before. If one fails, the others go on."""
        due = {folder: spec for folder, spec in runs.items() if not is_finished(folder)}
        jobs = {folder: partial(job.run, self.factory, spec, folder) for folder, spec in due.items()}
        for folder, outcome in self.pool.run(jobs):
            if isinstance(outcome, Failure):
                reason = f"{outcome.message} (see {folder.name}/log.txt)"
                outcome = RunScore(label=due[folder].label, seed=due[folder].seed, failed=reason)
            SCORE.write(folder, outcome)
            yield outcome

    def train_one(self, folder: Path, spec: job.RunSpec) -> RunScore:
        return next(self.train({folder: spec}), None) or SCORE.read(folder)
