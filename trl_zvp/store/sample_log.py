"""An evaluation's `samples.jsonl`, which survives interruption and never mixes settings."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trl_zvp.errors import InputError
from trl_zvp.store.files import EVAL_SETTINGS, describe_changes
from trl_zvp.store.sampling import Sampling

# What the settings were before they were stored.
EARLIER_SETTINGS: dict[str, Any] = dict.fromkeys(["model_revision", "chat_template", "quantization", "reward_details"])
EARLIER_SETTINGS |= {"rewards": ["math_reward"], "tools": None, "base_model": None} | asdict(Sampling())
# Scores differ for reasons other than the model when one of these does.
_DECISIVE = (*Sampling.__dataclass_fields__, "prompt_template", "rewards", "reward_details", "tools")
START_FOLDER = "eval-start"  # in a run, for the evaluation of the model that it started from


def evaluation_settings(results: dict[str, Any]) -> dict[str, Any]:
    return {name: (EARLIER_SETTINGS | results["settings"])[name] for name in _DECISIVE}


def stored_benchmarks(folder: Path) -> dict[str, dict[str, Any]]:
    return EVAL_SETTINGS.read(folder)["benchmarks"] if EVAL_SETTINGS.exists(folder) else {}


class SampleLog:
    """The samples in a folder, by benchmark and problem. A problem counts only once it has all of its samples.

    Args:
        folder: Where the evaluation writes.
        settings: All that decides the samples.
        benchmarks: For each name, a `digest` of its problems and their `size`.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], benchmarks: dict[str, dict[str, Any]]) -> None:
        self._path = folder / "samples.jsonl"
        self.samples: dict[str, dict[int, list[dict[str, Any]]]] = defaultdict(dict)
        self.benchmarks = benchmarks
        if self._path.exists() and self._path.stat().st_size:
            if not EVAL_SETTINGS.exists(folder):
                raise InputError(f"{self._path} has no {EVAL_SETTINGS.name} beside it. Use another output_dir.")
            stored = EVAL_SETTINGS.read(folder)
            if settings["weights"] and settings["weights"] == stored["settings"]["weights"]:
                del stored["settings"]["model"]  # the same weights may have moved
            other = [
                name
                for name, data in benchmarks.items()
                if stored["benchmarks"].get(name, data)["digest"] != data["digest"]
            ]
            changes = [
                describe_changes(EARLIER_SETTINGS | stored["settings"], settings),
                *(f"{name} has other problems" for name in other),
            ]
            if any(changes):
                raise InputError(
                    f"{folder} holds samples made under other settings: {'; '.join(filter(None, changes))}. Use "
                    "another output_dir."
                )
            self.benchmarks = stored["benchmarks"] | benchmarks
            self._recover(settings["num_samples"])
        EVAL_SETTINGS.write(folder, {"settings": settings, "benchmarks": self.benchmarks})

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
        draft = self._path.with_name("_samples.tmp")
        draft.write_text("".join(json.dumps(sample, default=str) + "\n" for sample in whole), encoding="utf-8")
        draft.replace(self._path)
