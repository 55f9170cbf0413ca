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
    return _from_three_files(model, setup, stored(TEMPLATE))


def _from_three_files(model: str, setup: Record, template: Record) -> Record:
    """Version 1 spread the task over three files, and the release before it kept only a template and the command."""
    folder = Path(model)
    run = folder.parent if folder.name.startswith("checkpoint-") else folder
    record = TASK.read(folder) if TASK.exists(folder) else {}
    local = _signed(model, record.get("task"), record.get("signature"))
    command = COMMAND.read(run)["settings"] if COMMAND.exists(run) else {}
    names = setup.pop("rewards", None) or command.get("reward_funcs")
    if not (names or template):
        return {}
    settings = local.get("rewards", {})
    paths, reward_model = settings.pop("reward_funcs", None), settings.pop("reward_model_name_or_path", None)
    code = [{"role": "reward_funcs", "name": name, "ours": name == "math_reward"} for name in names or ()]
    if reward_model:
        paths, code[-1]["role"] = [*paths, reward_model], "reward_model_name_or_path"
    settings["chat_template_kwargs"] = template.get("chat_template_kwargs")
    task = {"code": code, "settings": settings, "template": template.get("template")}
    stored = RUN.read(run).get("setup", {}) if RUN.exists(run) else {}
    return setup | {
        "base": {"revision": stored.get("model_init_kwargs", {}).get("revision") or command.get("model_revision")},
        "task": task | {"from_recipe": local.get("from_recipe", False)},
        "sampling": stored,
        "local": local and {"paths": paths, "folder": local["folder"], "held_out": local["data"]},
    }
