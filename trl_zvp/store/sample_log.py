"""An evaluation's `samples.jsonl`, which survives interruption and never mixes settings."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from trl_zvp.errors import InputError
from trl_zvp.redaction import without_secrets
from trl_zvp.store.files import EVAL_SETTINGS
from trl_zvp.store.folders import write_text
from trl_zvp.store.record import RunRecord
from trl_zvp.store.sampling import Sampling

# Scores differ for reasons other than the model when one of these does.
_DECISIVE = (
    *Sampling.__dataclass_fields__,
    *("prompt_template", "rewards", "reward_arguments", "reward_weights", "zvp_correctness_reward"),
    *("zvp_reward_threshold", "tools", "max_tool_calling_iterations"),
)
START_FOLDER = "eval-start"  # in a run, for the evaluation of the model that it started from


def evaluation_settings(results: dict[str, Any]) -> dict[str, Any]:
    record = RunRecord.from_json(results)
    return {name: record.settings[name] for name in _DECISIVE} | record.released_code | record.code


def evaluation_record(folder: Path) -> RunRecord | None:
    return RunRecord.from_json(EVAL_SETTINGS.read(folder)) if EVAL_SETTINGS.exists(folder) else None


def stored_benchmarks(folder: Path) -> dict[str, dict[str, Any]]:
    return EVAL_SETTINGS.get(folder).get("benchmarks", {})


class SampleLog:
    """The samples in a folder, by benchmark and problem. A problem counts only once it has all of its samples.

    Args:
        folder: Where the evaluation writes.
        record: All that decides the samples.
        benchmarks: For each name, a `digest` of its problems and their `size`.
    """

    def __init__(self, folder: Path, record: RunRecord, benchmarks: dict[str, dict[str, Any]]) -> None:
        self._path = folder / "samples.jsonl"
        self.samples: dict[str, dict[int, list[dict[str, Any]]]] = defaultdict(dict)
        self.benchmarks = benchmarks
        if self._path.exists() and self._path.stat().st_size:
            if (stored := evaluation_record(folder)) is None:
                raise InputError(f"{self._path} has no {EVAL_SETTINGS.name} beside it. Use another output_dir.")
            if record.settings["weights"]:  # they may have moved
                stored = stored.without("model")
            changes, earlier = list(stored.differences(record).values()), stored_benchmarks(folder)
            for name in benchmarks.keys() & earlier.keys():
                if benchmarks[name]["digest"] != earlier[name]["digest"]:
                    changes.append(f"{name} has other problems")
            if changes:
                raise InputError(
                    f"{folder} holds samples made under other settings: {'; '.join(changes)}. Use another output_dir."
                )
            self.benchmarks = earlier | benchmarks
            self._recover(record.settings["num_samples"])
        public = {name: without_secrets(benchmark) for name, benchmark in self.benchmarks.items()}
        EVAL_SETTINGS.write(folder, record.as_json() | {"benchmarks": public})

    def add(self, samples: list[dict[str, Any]]) -> None:
        """Append all samples of some problems."""
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(sample, default=str) + "\n" for sample in samples)
        self._index(samples)

    def finished(self) -> dict[str, dict[int, list[dict[str, Any]]]]:
        """The benchmarks of which every problem is done."""
        return {name: self.samples[name] for name, b in self.benchmarks.items() if len(self.samples[name]) == b["size"]}

    def _index(self, samples: list[dict[str, Any]]) -> None:
        for sample in samples:
            self.samples[sample["benchmark"]].setdefault(sample["problem_id"], []).append(sample)

    def _recover(self, per_problem: int) -> None:
        # What follows the last line break was being written when the run ended.
        for number, line in enumerate(self._path.read_bytes().split(b"\n")[:-1], 1):
            try:
                self._index([json.loads(line)] if line.strip() else [])
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"{self._path}, line {number}, is damaged. Delete that line and run again.") from error
        for name, problems in self.samples.items():
            self.samples[name] = {key: group for key, group in problems.items() if len(group) == per_problem}
        self.rewrite()

    def rewrite(self) -> None:
        """Make the file hold `samples` as they are now."""
        whole = (sample for problems in self.samples.values() for group in problems.values() for sample in group)
        write_text(self._path, "".join(json.dumps(sample, default=str) + "\n" for sample in whole))
