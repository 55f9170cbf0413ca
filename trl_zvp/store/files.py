"""The JSON files that the package stores, each with a format version of its own."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_zvp.errors import InputError
from trl_zvp.store import upgrades
from trl_zvp.store.folders import write_text

Record = dict[str, Any]


@dataclass(frozen=True)
class StoredFile:
    """To change a file's format, add to its `upgrades` a function that turns the last version into the new one."""

    name: str
    upgrades: tuple[Callable[[Record], Record], ...] = ()

    @property
    def version(self) -> int:
        return 1 + len(self.upgrades)

    def exists(self, folder: Path) -> bool:
        return (folder / self.name).is_file()

    def write(self, folder: Path, data: Mapping[str, object]) -> None:
        write_text(folder / self.name, json.dumps({"format_version": self.version, **data}, indent=1) + "\n")

    def get(self, folder: Path) -> Any:
        """As `read`, but empty where the folder has no such file."""
        return self.read(folder) if self.exists(folder) else {}

    def read(self, folder: Path) -> Any:
        """The content in today's format, whichever release wrote it."""
        path = folder / self.name
        data = read_json(path)
        version = data.pop("format_version", None) if isinstance(data, dict) else None
        if version is None:
            raise InputError(f"{path} has no format_version, so trl-zvp didn't write it.")
        if version not in range(1, self.version + 1):
            raise InputError(
                f"{path} has format version {version}; this release reads 1 to {self.version}. Upgrade trl-zvp."
            )
        for upgrade in self.upgrades[version - 1 :]:
            data = upgrade(data)
        return data


# Where an upgrade is `dict`, the reader does it: `RunRecord.from_json`, or `read_setup` from the files beside it.
RUN = StoredFile("_run.json", (upgrades.first_run,))
COMMAND = StoredFile("_command.json", (upgrades.first_command, dict))
CARD = StoredFile("_card.json")
SETUP = StoredFile("training_setup.json", (dict, upgrades.second_setup))
TASK = StoredFile("_task.json")
TEMPLATE = StoredFile("prompt_template.json")
ROLLOUT_STATE = StoredFile("rollout_state.json")
EVAL_SETTINGS = StoredFile("eval_settings.json", (dict,))  # its version is that of samples.jsonl too
RESULTS = StoredFile("results.json", (dict,))
HELD_OUT = StoredFile("held_out.json")
SCORE = StoredFile("_score.json")
CLOCK = StoredFile("_clock.json")
TUNING = StoredFile("tuning.json", (dict,))
PLAN = StoredFile("_plan.json", (dict,))
COMPARISON = StoredFile("comparison.json")


def read_json(path: Path) -> Any:
    """Read a JSON file, and name it in the error if it is damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {path}: {error}") from error


def stored_results(run: Path) -> Iterator[Record]:
    """The results of `trl-zvp eval` in the folder `run` or one folder down. Other tools' results are passed over."""
    for path in sorted([*run.glob(RESULTS.name), *run.glob(f"*/{RESULTS.name}")]):
        if "format_version" in read_json(path):
            yield RESULTS.read(path.parent)
