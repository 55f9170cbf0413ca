"""Read a recipe's YAML, and refuse what would hang or mislead."""

from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from trl_zvp.errors import InputError

_LARGEST, _DEEPEST = 1_000_000, 30  # a recipe's characters with its aliases written out, and its levels


def read_config(path: Path, _seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A YAML file's settings, on top of those of the file that its `extends` names."""
    if path.resolve() in _seen:
        raise InputError(f"{path} extends itself.")
    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError(f"it has more than {_LARGEST:,} bytes")
        text = path.read_bytes()
        _require_plain(yaml.compose(text, yaml.SafeLoader))
        values = yaml.safe_load(text)
    except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Can't read the config file {path}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"The config file {path} must hold lines of the form `setting: value`.")
    parent = values.pop("extends", None)
    return values if parent is None else read_config(path.parent / str(parent), (*_seen, path.resolve())) | values


def _require_plain(root: yaml.Node | None) -> None:
    """PyYAML takes the last of two equal keys in silence, and lets a few aliases stand for billions of values."""
    waiting, size = [(root, 0)] if root else [], 0
    while waiting:
        node, depth = waiting.pop()
        size += 1 + len(node.value)
        if size > _LARGEST or depth > _DEEPEST:
            raise ValueError("it is nested too deeply, or its aliases stand for too many values")
        if isinstance(node, yaml.MappingNode):
            keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            if twice := [key for key, count in keys.items() if count > 1]:
                raise ValueError(f"it sets {twice[0]} more than once. Keep one of them")
            waiting += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
