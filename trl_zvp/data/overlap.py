"""Tell when two rows are the same problem or two data sets the same, and hold problems out of a data set."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence

from datasets import Dataset

from trl_zvp.data.conversations import is_conversation, message_text
from trl_zvp.data.images import IMAGE_COLUMNS, has_images, image_digests
from trl_zvp.errors import InputError

_HELD_OUT_SPLIT = re.compile(r"(?:(?P<split>.+)/)?held_out:(?P<count>[1-9]\d*)")


def problem_keys(data: Dataset, whole_rows: bool = False, asked: Sequence[list[object]] | None = None) -> list[str]:
    """A key for each row. Rows are the same problem where they ask the same words about the same images.

    Case and the amount of white space don't count. `asked` holds the columns that make up the question, by default the
    prompts. An environment may make its question from any column, so with one, compare `whole_rows`.
    """
    if whole_rows or (asked is None and "prompt" not in data.column_names):
        asked = [data[name][:] for name in sorted(data.column_names) if name not in IMAGE_COLUMNS]
    elif asked is None:
        asked = [data["prompt"][:]]
    return [_key(cells) for cells in zip(*asked, *image_digests(data), strict=True)]


def _key(cells: Sequence[object]) -> str:
    words = "\0".join(" ".join(_text(cell).casefold().split()) for cell in cells)
    return hashlib.blake2b(unicodedata.normalize("NFC", words).encode(errors="replace"), digest_size=12).hexdigest()


def _text(cell: object) -> str:
    return " ".join(map(message_text, cell)) if is_conversation(cell) else str(cell)


def data_digest(data: object) -> str | None:
    """Of every cell of a data set. `None` for a stream, or for images, which would all have to be decoded."""
    if not isinstance(data, Dataset) or has_images(data):
        return None
    digest = hashlib.sha256()
    for rows in data.with_format(None).iter(1000):
        digest.update(json.dumps(rows, sort_keys=True, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()[:16]


def held_out_split(split: str | None, count: int) -> str:
    """The name under which the loader gives `count` problems that are held out of `split`."""
    return f"{split}/held_out:{count}" if split else f"held_out:{count}"


def parse_split(name: str | None) -> tuple[str | None, int | None]:
    """The source's own split, and how many of its problems `name` holds out, if it does."""
    if found := _HELD_OUT_SPLIT.fullmatch(name or ""):
        return found["split"], int(found["count"])
    return name, None


def held_out_rows(source: str, keys: dict[int, str], count: int) -> list[int]:
    """The first row of each of the `count` problems with the lowest keys.

    The choice is as good as random. Yet no seed, no order of the rows and no added row can bring in a problem that was
    left for training before.
    """
    firsts = {key: row for row, key in reversed(keys.items())}
    if count >= len(firsts):
        raise InputError(
            f"{source} has {len(firsts)} different problems, so holding out {count} leaves none to train on. Lower "
            "held_out_problems."
        )
    return sorted(firsts[key] for key in sorted(firsts)[:count])
