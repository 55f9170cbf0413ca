"""One writer for a folder, and a plain word when its disk is full."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trl_zvp.errors import InputError


@contextmanager
def sole_writer(folder: Path, command: str) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    if folder.is_file():
        raise InputError(f"output_dir {folder} is a file.")
    try:
        held = FileLock(folder / f"_{command}.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another `{command}` is writing to {folder}. Wait for it, or use another output_dir."
        ) from None
    with held:
        yield


@contextmanager
def naming_a_full_disk(folder: str) -> Iterator[None]:
    """safetensors and torch each report it in their own way, and torch doesn't give the cause."""
    try:
        yield
    except Exception as error:
        if not re.search("No space left|quota exceeded|file write failed|unexpected pos|iostream error", str(error)):
            raise
        message = f"Can't finish saving in {folder}: the disk is full. Free some space, and resume."
        raise OSError(errno.ENOSPC, message) from error
