"""`training_setup.json`: the one record, beside each saved model, of its task and its training.

Its `local` part names code and files on this machine. A downloaded folder looks like any other, so that part is signed
with a key that stays here, and is read only if the signature holds.
"""

import hmac
import json
import secrets
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from trl_zvp.store import upgrades
from trl_zvp.store.files import COMMAND, RUN, SETUP, TASK, TEMPLATE, Record, StoredFile
from trl_zvp.store.saved_models import model_file


def _key_file() -> Path:
    return Path(constants.HF_HOME, "trl-zvp", "signing_key")


def _signature(local: Record) -> str | None:
    with suppress(OSError):
        return hmac.new(_key_file().read_bytes(), json.dumps(local, sort_keys=True).encode(), "sha256").hexdigest()
    return None


def _signed(model: str, local: Record | None, signature: str | None) -> Record:
    folder = Path(model).absolute()
    downloaded = not folder.is_dir() or folder.parent.name == "snapshots" or (folder / ".cache/huggingface").exists()
    return local if local and signature and not downloaded and signature == _signature(local) else {}


def write_setup(folder: Path, setup: Record) -> None:
    with suppress(OSError):  # the key exists, or can't: then `eval` asks for the rewards
        _key_file().parent.mkdir(parents=True, exist_ok=True)
        _key_file().touch(0o600, exist_ok=False)
        _key_file().write_bytes(secrets.token_bytes())
    setup = json.loads(json.dumps(setup, default=str))
    SETUP.write(folder, setup | {"signature": _signature(setup["local"])})
    for replaced in (TEMPLATE, TASK):
        (folder / replaced.name).unlink(missing_ok=True)


def read_setup(model: str, revision: str | None = None) -> Record:
    """The record of a local or Hub model, whichever release trained it. Parts that it didn't store are absent."""

    def stored(file: StoredFile) -> Record:
        path = model_file(model, file.name, revision)
        return file.read(path.parent) if path else {}

    setup = stored(SETUP)
    if "task" in setup:
        return setup | {"local": _signed(model, setup.get("local"), setup.pop("signature", None))}
    folder = Path(model)
    run = folder.parent if folder.name.startswith("checkpoint-") else folder
    task, command, trained = (
        file.read(place) if file.exists(place) else {} for file, place in ((TASK, folder), (COMMAND, run), (RUN, run))
    )
    local = _signed(model, task.get("task"), task.get("signature"))
    return dict(upgrades.setup_from_four_files(setup, stored(TEMPLATE), local, command, trained))
