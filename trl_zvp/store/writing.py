"""Replaced by folders.py."""

from contextlib import AbstractContextManager
from pathlib import Path

from trl_zvp.store.folders import owning


def sole_writer(folder: Path, command: str) -> AbstractContextManager[None]:
    return owning(folder)
