"""Give a source's images the column and the type in which TRL looks for them."""

import hashlib
import os
from pathlib import Path

from datasets import Dataset, Features, Image, IterableDataset, List

from trl_zvp.data.columns import is_blank, same_names
from trl_zvp.data.storage import side_by_side
from trl_zvp.errors import InputError

IMAGE_COLUMNS = ("image", "images")
_Stored = str | bytes | dict[str, str | bytes | None]  # a path, a file's content, or both as datasets stores them


def has_images(data: Dataset | IterableDataset) -> bool:
    return any(name in (data.column_names or ()) for name in IMAGE_COLUMNS)


def with_images(data: Dataset, source: str) -> Dataset:
    """`data` with its images, if it has any, as `image` or `images`. Paths start from the folder of `source`."""
    typed = [name for name, kind in data.features.items() if isinstance(getattr(kind, "feature", kind), Image)]
    named = [name for wanted in IMAGE_COLUMNS for name in same_names(data.column_names, wanted)]
    found = typed or named
    if len(found) > 1:
        raise InputError(f"{source} has images in the columns {found}. Keep one, or list them in one column `images`.")
    if not found:
        return data
    (name,) = found
    others = data.remove_columns([name])
    for shadow in set(IMAGE_COLUMNS).intersection(others.column_names):  # such as MathVista's file names
        others = others.rename_column(shadow, f"original_{shadow}")
    if typed:
        wanted = "image" if isinstance(data.features[name], Image) else "images"
        return side_by_side(others, data.select_columns([name]).rename_columns({name: wanted}))
    cells = data[name][:]
    if all(map(is_blank, cells)):
        return others
    rows = [
        [_located(image, source, f"{source}, row {row + 1}, column {name!r}") for image in _as_list(cell)]
        for row, cell in enumerate(cells)
    ]
    if all(len(images) == 1 for images in rows) and not isinstance(cells[0], list):
        column = Dataset.from_dict({"image": [images[0] for images in rows]}, Features(image=Image()))
    else:
        column = Dataset.from_dict({"images": rows}, Features(images=List(Image())))
    return side_by_side(others, column)


def _as_list(cell: _Stored | list[_Stored] | None) -> list[_Stored]:
    if cell is None or is_blank(cell):
        return []
    return cell if isinstance(cell, list) else [cell]


def _content_or_path(image: _Stored) -> str | bytes | None:
    return image.get("bytes") or image.get("path") if isinstance(image, dict) else image


def _located(image: _Stored, source: str, where: str) -> str | bytes:
    found = _content_or_path(image)
    if isinstance(found, bytes):
        return found
    path = Path(source).expanduser().parent / str(found).strip()
    if not os.path.isfile(path):  # unlike `Path.is_file`, it takes a text of any length
        raise InputError(
            f"{where}: {str(found)[:60]!r} is no image file. Give its path from the data's folder. If the column holds "
            "something else, rename it, since TRL takes `image` and `images` for pictures."
        )
    return str(path.absolute())


def image_digests(data: Dataset) -> list[list[object]]:
    """For each column of images, what tells each row's images from others. None is decoded."""
    columns: list[list[object]] = []
    for name in sorted(set(IMAGE_COLUMNS).intersection(data.column_names)):
        batches = data.select_columns([name]).with_format("arrow").iter(100)
        cells = (cell for batch in batches for cell in batch[name].to_pylist())
        columns.append([[_digest(image) for image in _as_list(cell)] for cell in cells])
    return columns


def _digest(image: _Stored) -> str | None:
    found = _content_or_path(image)
    return hashlib.sha256(found).hexdigest() if isinstance(found, bytes) else found
