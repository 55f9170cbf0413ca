"""The methods of a comparison: each a label, and the settings that make it."""

import re
import zlib
from collections.abc import Mapping, Sequence

import yaml

from trl_zvp.choices import METHODS
from trl_zvp.config import LENGTH
from trl_zvp.errors import InputError, require_choice
from trl_zvp.recipe_keys import scalar
from trl_zvp.redaction import without_secrets

_SET_BY_COMPARE = ("seed", "data_seed", "output_dir", *LENGTH, "push_to_hub")


def parse_methods(methods: str | Sequence[str] | Mapping[str, Mapping[str, object]]) -> dict[str, dict[str, object]]:
    """From texts such as `zvp:zvp_alpha=0.2,tied_groups=fill`, or from labels with their `method` and settings."""
    if isinstance(methods, Mapping):
        labelled = [(label, dict(settings)) for label, settings in methods.items()]
    else:
        labelled = [(text, _parse(text)) for text in ([methods] if isinstance(methods, str) else methods)]
    parsed = {}
    for label, settings in labelled:
        if label in METHODS:
            settings.setdefault("method", label)
        name = settings.pop("method", "grpo" if "advantage_rule" in settings else None)
        require_choice("method", name, METHODS)
        label = without_secrets(label)
        if label in parsed:
            raise InputError(f"The method {label} is named twice.")
        if fixed := [key for key in _SET_BY_COMPARE if key in settings]:
            raise InputError(f"The method {label} sets {fixed[0]}, which must be the same for all methods.")
        parsed[label] = METHODS[str(name)]._asdict() | settings
    if not parsed:
        raise InputError("Name at least one method.")
    return parsed


def _parse(text: str) -> dict[str, object]:
    name, _, changes = text.partition(":")
    if name.endswith(".py"):
        return {"advantage_rule": text}
    settings: dict[str, object] = {"method": name}
    for change in filter(None, re.split(r",(?=\s*\w+=)", changes)):
        key, equals, value = change.strip().partition("=")
        try:
            settings[key] = scalar(yaml.safe_load(value))
        except yaml.YAMLError:
            equals = ""
        if not equals:
            raise InputError(f"Can't read the method {text!r}. Write NAME:setting=value,setting=value.")
    return settings


def folder_name(label: str, seed: int) -> str:
    """Safe on any file system, and different for labels that differ only in case or punctuation."""
    slug = re.sub(r"[^a-z0-9_]+", "-", label.lower()).strip("-")[:60]
    return f"{slug}-seed{seed}" if slug == label else f"{slug}-{zlib.crc32(label.encode()):08x}-seed{seed}"
