"""The rewards and held-out data of a run, and whether its record may be trusted to name code."""

import hmac
import json
import secrets
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from trl_zvp.store.files import TASK, Record


def _key_file() -> Path:
    return Path(constants.HF_HOME, "trl-zvp", "signing_key")


def _signature(task: Record) -> str | None:
    with suppress(OSError):
        return hmac.new(_key_file().read_bytes(), json.dumps(task, sort_keys=True).encode(), "sha256").hexdigest()
    return None


def write_task(folder: Path, task: Record) -> None:
    """A downloaded folder looks like any other, so the record is signed with a key that stays on this machine."""
    with suppress(OSError):  # the key exists, or can't: then `eval` asks for the rewards
        _key_file().parent.mkdir(parents=True, exist_ok=True)
        _key_file().touch(0o600, exist_ok=False)
        _key_file().write_bytes(secrets.token_bytes())
    TASK.write(folder, {"task": task, "signature": _signature(task)})


def local_task(model: str) -> Record | None:
    """The task of a run that was trained here. `None` for any other model."""
    folder = Path(model).absolute()
    if not TASK.exists(folder) or folder.parent.name == "snapshots" or (folder / ".cache" / "huggingface").exists():
        return None
    record = TASK.read(folder)
    return record["task"] if record["signature"] and record["signature"] == _signature(record["task"]) else None
