"""The one way to write a folder: one command at a time, whole results or none, and never over another's file."""

import errno
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trl_zvp.errors import InputError

_LOCK, _DRAFT, _WHOLE = "_lock", "_draft", "_whole"


@contextmanager
def owning(folder: Path, writes: Iterable[str] = (), mark: str | None = None) -> Iterator[None]:
    """Be the only command that writes to `folder`. The operating system holds the lock, so it ends with the process.

    Args:
        writes: Glob patterns of all that the command writes in the folder. Whatever matches one of them is refused,
        mark: unless a file of this name shows that the command has been here before. Write that file first.
    """
    if folder.is_file():
        raise InputError(f"output_dir {folder} is a file.")
    is_new = not folder.exists()
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another command is writing to {folder}. Wait for it, or use another output_dir.") from None
    with lock, naming_a_full_disk(folder):
        try:
            _move_in(folder)
            if mark is None or not (folder / mark).exists():
                require_absent(folder, writes)
            yield
        finally:
            with suppress(OSError):  # Windows can't delete an open file, so there filelock does it afterwards
                (folder / _LOCK).unlink()
                if is_new:
                    folder.rmdir()  # only if nothing was written


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def require_absent(folder: Path, patterns: Iterable[str]) -> None:
    if found := matching(folder, patterns):
        names = ", ".join(str(path.relative_to(folder)) for path in found[:5])
        raise InputError(f"{folder} already holds {names}, which this command would replace. Use another output_dir.")


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write in. Its files move into `folder` only once the block has written them all."""
    draft = folder / _DRAFT
    _move_in(folder)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with naming_a_full_disk(folder):
            draft.mkdir(parents=True)
            yield draft
        draft.rename(folder / _WHOLE)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _move_in(folder)


def _move_in(folder: Path) -> None:
    """Move a finished draft's files into place. If a kill interrupts that, the next command does the rest."""
    whole = folder / _WHOLE
    if not whole.is_dir():
        return
    mode = whole.stat().st_mode & 0o666  # as the user's umask says; safetensors writes files that only the owner reads
    files = [path for path in whole.rglob("*") if path.is_file()]
    # Nothing takes the folder for a model until its config is there.
    for path in sorted(files, key=lambda path: path.name in ("config.json", "adapter_config.json")):
        target = folder / path.relative_to(whole)
        target.parent.mkdir(exist_ok=True, parents=True)
        with suppress(OSError):  # some mounted drives have no modes
            path.chmod(mode)
        path.replace(target)
    shutil.rmtree(whole)


def write_text(path: Path, text: str) -> None:
    """A crash leaves the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"_{path.name}.tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """safetensors and torch each report it in their own way, and torch doesn't give the cause."""
    try:
        yield
    except Exception as error:
        if not re.search("No space left|quota exceeded|file write failed|unexpected pos|iostream error", str(error)):
            raise
        message = f"Can't finish saving in {folder}: the disk is full. Free some space, and run this again."
        raise OSError(errno.ENOSPC, message) from error
