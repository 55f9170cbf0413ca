"""Facts about a saved model, adapter or checkpoint that need no loading of its weights."""

import hashlib
from pathlib import Path

from transformers.utils import cached_file

from trl_zvp.errors import InputError
from trl_zvp.store import upgrades
from trl_zvp.store.files import SETUP, TEMPLATE, read_json

# What a saved model or adapter consists of.
MODEL_FILES = (
    *("model*.safetensors", "adapter_model.*", "pytorch_model*.bin", "*model*.index.json"),
    *(f"{kind}config.json" for kind in ("", "adapter_", "generation_", "tokenizer_", "processor_", "*preprocessor_")),
    *("tokenizer.json", "tokenizer.model", "spiece.model", "tekken.json", "*.tiktoken", "vocab.json", "vocab.txt"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.j*", "additional_chat_templates/*"),
    *(TEMPLATE.name, SETUP.name),
)


def weights_folder(folder: Path) -> Path:
    """PEFT saves an adapter that isn't called "default" in a subfolder of its name."""
    setup = SETUP.get(folder)
    if setup and "adapter" not in setup:
        return upgrades.adapter_folder(folder)
    return folder / (setup.get("adapter") or "")


def model_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """A file of a local or Hub model, or `None` if it has none of that name."""
    if name.startswith("adapter_") and Path(model).is_dir():
        model = str(weights_folder(Path(model)))
    try:
        found = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{model!r} is neither a folder nor a model that the Hub gives access to: {str(error).splitlines()[0]}"
        ) from error
    return Path(found) if found else None


def require_model(model: str, revision: str | None = None) -> Path:
    """The config of the model or adapter that `model` names. Raises if it names neither."""
    if config := model_file(model, "adapter_config.json", revision) or model_file(model, "config.json", revision):
        return config
    checkpoints = sorted(path.name for path in Path(model).glob("checkpoint-*"))
    hint = f" Name one of its checkpoints: {', '.join(checkpoints)}." if checkpoints else ""
    raise InputError(f"{model} holds no model: it has neither config.json nor adapter_config.json.{hint}")


def weight_files(folder: Path) -> list[Path]:
    folder = weights_folder(folder)
    return sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])


def saved_update(folder: Path) -> int | None:
    """The number of updates behind the model or checkpoint in `folder`, if a trainer saved it."""
    if SETUP.exists(folder):
        return SETUP.read(folder)["update"]
    return read_json(state)["global_step"] if (state := folder / "trainer_state.json").is_file() else None


def weights_digest(model: str | Path) -> str | None:
    """A digest of a local model's weights, so that results are never credited to other weights at the same path."""
    if not Path(model).is_dir():
        return None
    digest = hashlib.sha256()
    for path in weight_files(Path(model)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
