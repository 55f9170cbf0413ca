"""The JSON files that the package stores. Each carries a format version."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_zvp.errors import InputError

FORMAT_VERSION = 1

# The Hub upload skips names that start with "_", which keeps prompts and local paths private.
RUN_FILE = "_run.json"
COMMAND_FILE = "_command.json"
TEMPLATE_FILE = "prompt_template.json"
ROLLOUT_STATE_FILE = "rollout_state.json"
RESULTS_FILE = "results.json"


def write_record(path: Path, data: dict[str, Any]) -> None:
    """Write `data` so that a crash leaves the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"_{path.name}.tmp")
    draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **data}, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def read_json(path: Path) -> Any:
    """Read a JSON file, and name it in the error if it is damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {path}: {error}") from error


def read_record(path: Path) -> dict[str, Any]:
    """Read what `write_record` was given."""
    data = read_json(path)
    version = data.pop("format_version", None) if isinstance(data, dict) else None
    if version is None:
        raise InputError(f"{path} has no format_version, so trl-zvp didn't write it.")
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade trl-zvp.")
    return data


def stored_results(run: Path) -> Iterator[dict[str, Any]]:
    """The results of `trl-zvp eval` in the folder `run` or one folder down. Other tools' results are passed over."""
    for path in sorted([*run.glob(RESULTS_FILE), *run.glob(f"*/{RESULTS_FILE}")]):
        if "format_version" in read_json(path):
            yield read_record(path)


def describe_changes(stored: dict[str, Any], current: dict[str, Any]) -> str:
    """Name the stored settings that have another value now, or return "" if there is none."""
    current = json.loads(json.dumps(current))
    changed = [name for name in stored if stored[name] != current.get(name)]
    return "; ".join(f"{name} was {stored[name]!r}, is now {current.get(name)!r}" for name in changed)
