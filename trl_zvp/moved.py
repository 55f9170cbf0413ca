"""Keeps the import paths of earlier releases working."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "advantages": "method.rules.zvp",
    "arithmetic": "data.arithmetic",
    "checkpoints": "store.checkpoints",
    "demo": "commands.demo",
    "evaluate": "evaluation.evaluate",
    "generation": "generation.vllm",
    "groups": "method.groups",
    "hub": "publishing.hub",
    "metrics": "method.scores",
    "probe": "evaluation.probe",
    "rollouts": "method.rollouts",
    "train": "commands.train",
    **{f"trainers.{name}": "trainers.presets" for name in ("dynamic_sampling", "greso", "monitored", "zvp")},
}


class MovedModules:
    """An import hook that answers an old path with the module at the new one."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and path in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"{__package__}.{MOVED[module.__name__.partition('.')[2]]}")
