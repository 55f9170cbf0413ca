"""`training_setup.json`: the one record, beside each saved model, of its task and its training.

Its `local` part names code and files on this machine. A downloaded folder looks like any other, so that part is signed
with a key that stays here, and is read only if the signature holds.
"""

import hmac
import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from huggingface_hub import constants

from trl_zvp.store import upgrades
from trl_zvp.store.files import COMMAND, RUN, SETUP, TASK, TEMPLATE, Record, StoredFile
from trl_zvp.store.fingerprint import Fingerprint
from trl_zvp.store.saved_models import model_file


class BaseRecord(TypedDict, total=False):
    """Where an adapter's base model is."""

    is_local: bool
    in_memory: bool  # no files held its weights when it was trained on
    kept: str | None  # the folder in the run in which it was saved then
    resized_to: int | None  # the rows of its embeddings, if its files have another number
    revision: str | None


class Setup(TypedDict, total=False):
    """A run of an earlier release has only some of these, and a model that we didn't train has none."""

    update: int
    state: Record  # as much of the trainer's as a reward may read
    architecture: str | None  # the class that was trained
    dtype: str
    quantization: Record | None
    adapter: str | None  # its name, unless that is "default"
    base: BaseRecord | None
    sampling: Record
    task: Record  # these two are from `Task.record`
    local: Record
    fingerprint: Fingerprint | None


def _key_file() -> Path:
    return Path(constants.HF_HOME, "trl-zvp", "signing_key")


def _signature(local: object) -> str | None:
    with suppress(OSError):
        return hmac.new(_key_file().read_bytes(), json.dumps(local, sort_keys=True).encode(), "sha256").hexdigest()
    return None


def _signed(model: str, local: Record | None, signature: str | None) -> Record:
    folder = Path(model).absolute()
    downloaded = not folder.is_dir() or folder.parent.name == "snapshots" or (folder / ".cache/huggingface").exists()
    return local if local and signature and not downloaded and signature == _signature(local) else {}


def write_setup(folder: Path, setup: Setup) -> None:
    with suppress(OSError):  # the key exists, or can't: then `eval` asks for the rewards
        _key_file().parent.mkdir(parents=True, exist_ok=True)
        _key_file().touch(0o600, exist_ok=False)
        _key_file().write_bytes(secrets.token_bytes())
    plain = json.loads(json.dumps(setup, default=str))
    SETUP.write(folder, plain | {"signature": _signature(plain["local"])})


def read_setup(model: str, revision: str | None = None) -> Setup:
    """The record of a local or Hub model, whichever release trained it."""

    def stored(file: StoredFile) -> Any:
        path = model_file(model, file.name, revision)
        return file.read(path.parent) if path else {}

    setup = stored(SETUP)
    if "task" in setup:
        setup["local"] = _signed(model, setup.get("local"), setup.pop("signature", None))
        return setup
    folder = Path(model)
    run, task = folder.parent if folder.name.startswith("checkpoint-") else folder, TASK.get(folder)
    local = _signed(model, task.get("task"), task.get("signature"))
    return upgrades.setup_from_four_files(setup, stored(TEMPLATE), local, COMMAND.get(run), RUN.get(run))
