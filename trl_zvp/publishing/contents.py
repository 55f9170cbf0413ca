"""Which files are published, and in what form."""

import copy
import io
import json
import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from transformers import TrainingArguments

from trl_zvp.publishing.card import hub_id
from trl_zvp.redaction import without_secrets
from trl_zvp.store.files import SETUP, read_json
from trl_zvp.store.saved_models import MODEL_FILES, weights_folder

Files = dict[str, Path | bytes]

# What loading the model needs. Samples, completions, logs and whatever else lies in the folder stay at home.
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "processing_*.py")
_PUBLISHED = (*MODEL_FILES, *_CODE, "LICENSE*", "NOTICE*")


def model_files(folder: Path, card: ModelCard) -> Files:
    """The files of the model saved in `folder`, by their names in the repository."""
    # A named adapter lies in a subfolder, and goes where `from_pretrained` looks.
    paths = {
        path.relative_to(place).as_posix(): path
        for place in (folder, weights_folder(folder))
        for pattern in _PUBLISHED
        for path in place.glob(pattern)
    }
    files = {name: _without_paths(path) for name, path in sorted(paths.items())}
    base = SETUP.get(folder).get("base") or {}
    if base.get("is_local") or base.get("in_memory"):  # its name might pass for a Hub id
        config = read_json(paths["adapter_config.json"]) | {"base_model_name_or_path": None, "revision": None}
        files["adapter_config.json"] = json.dumps(config, indent=2).encode()
    return files | {"README.md": str(card).encode()}


def checkpoint_files(folder: Path) -> Files:
    """All that resuming needs, for a `hub_strategy` that asks for it."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith("_"))
    kept = (path for path in paths if path.name not in ("README.md", "training_args.bin"))
    return {path.relative_to(folder).as_posix(): _without_paths(path) for path in kept}


def storable_arguments(args: TrainingArguments) -> TrainingArguments:
    """The Trainer pickles its arguments into `training_args.bin`. A setting that is left out has its default there."""
    storable = copy.copy(args)
    storable.__dict__ = without_secrets(vars(args))
    return storable


def pickled_arguments(args: TrainingArguments) -> bytes:
    """`training_args.bin` for the Hub, with each absolute path cut to its last part."""

    def cut(value: object) -> Any:
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items()}
        return Path(value).name if isinstance(value, str | os.PathLike) and os.path.isabs(value) else value

    public = storable_arguments(args)
    public.__dict__ = cut(vars(public))
    torch.save(public, buffer := io.BytesIO())
    return buffer.getvalue()


def _without_paths(path: Path) -> Path | bytes:
    if path.name == SETUP.name:
        return json.dumps({k: v for k, v in read_json(path).items() if k not in ("local", "signature")}).encode()
    if not path.name.endswith(("config.json", "trainer_state.json")):
        return path
    content = read_json(path)
    endings = ("_path", "_file", "_dir", "_checkpoint")
    places = {key: value for key, value in content.items() if isinstance(value, str) and key.endswith(endings)}
    public = {key: hub_id(value) for key, value in places.items()}
    return path if public == places else json.dumps(content | public, indent=2).encode()
