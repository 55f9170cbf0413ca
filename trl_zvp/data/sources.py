"""Open a file, a saved data set or a Hub data set, with every cell of a table as it was written."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
from datasets import Dataset, DatasetDict
from pyarrow import parquet

from trl_zvp.data.conversations import is_conversation
from trl_zvp.errors import InputError

ORIGINAL_DAPO = "BytedTsinghua-SIA/DAPO-Math-17k"
SHORT_NAMES = {
    "math": ("DigitalLearningGmbH/MATH-lighteval", ["train", "test"]),
    "dapo-math-17k": ("open-r1/DAPO-Math-17k-Processed", ["train"]),
    "dapo-math-17k-original": (ORIGINAL_DAPO, ["train"]),
    "numinamath-cot": ("AI-MO/NuminaMath-CoT", ["train", "test"]),
    "minerva": ("math-ai/minervamath", ["test"]),
    "amc23": ("math-ai/amc23", ["test"]),
    "math500": ("HuggingFaceH4/MATH-500", ["test"]),
    "aime24": ("HuggingFaceH4/aime_2024", ["train"]),
    "aime25": ("math-ai/aime25", ["test"]),
    "olympiadbench": ("math-ai/olympiadbench", ["test"]),
}
_FORMATS = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet")


class Source(NamedTuple):
    data: Dataset
    split: str | None = None


def hub_source(source: str) -> tuple[str, list[str]] | None:
    """A short name's id and splits. A local file of that name comes first; a folder only if it is a saved data set."""
    return None if Path(source).is_file() or _is_saved(Path(source)) else SHORT_NAMES.get(source.lower())


def open_source(
    source: str,
    split: str | None,
    default_splits: Sequence[str],
    config: str | None,
    is_header: Callable[[list[str]], bool],
) -> Source:
    """Read `source`. `is_header` tells whether a table's row names the wanted columns."""
    path = Path(source).expanduser()
    try:
        if known := hub_source(source):
            split = split or _default_split(known[1], default_splits)
            return Source(datasets.load_dataset(known[0], config, split=split), split)
        if path.is_file() and split not in (None, "train"):
            raise InputError(f"{source} is one file, so it has no split {split!r}. Name that split's own file.")
        if path.is_file():
            return Source(_read_file(path, is_header))
        if _is_saved(path):
            return _one_split(datasets.load_from_disk(str(path)), split, default_splits, source)
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.is_dir()
        if path.is_dir() or (is_hub_id and path.suffix.lower() not in _FORMATS):
            return _one_split(datasets.load_dataset(source, config, split=split), split, default_splits, source)
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(f"{source} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except Exception as error:  # datasets passes on whatever Arrow, pandas or the network raised
        raise InputError(f"Can't read {source}: {str(error.__cause__ or error).strip()}") from error
    raise InputError(
        f"{source}: no such file. Give a file ({', '.join(_FORMATS)}), a saved data set, a Hub id, or one of: "
        f"{', '.join(SHORT_NAMES)}."
    )


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _default_split(splits: Sequence[str], preferred: Sequence[str]) -> str:
    return splits[0] if len(splits) == 1 else next((name for name in preferred if name in splits), preferred[0])


def _one_split(data: Dataset | DatasetDict, split: str | None, default_splits: Sequence[str], source: str) -> Source:
    if isinstance(data, Dataset):
        return Source(data, str(data.split) if data.split else split)
    splits = [str(name) for name in data]
    split = split or _default_split(splits, default_splits)
    if split not in splits:
        raise InputError(f"{source} has no split {split!r}. Its splits are: {', '.join(splits)}.")
    return Source(data[split], split)


def _read_file(path: Path, is_header: Callable[[list[str]], bool]) -> Dataset:
    """The readers of datasets change answers ("025" becomes 25) and mend broken rows in silence. Python's don't."""
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"{path}: can't read {suffix or 'extensionless'} files. Use {', '.join(_FORMATS)}.")
    if suffix == ".parquet":
        return Dataset(parquet.read_table(path))
    if not (text := path.read_text(encoding="utf-8-sig")).strip():
        raise InputError(f"{path} is empty.")
    columns = _read_json(path, text) if "json" in suffix else _read_table(path, text, is_header)
    return Dataset.from_dict({name: _to_arrow(values) for name, values in columns.items()})


def _read_table(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> dict[str, list[Any]]:
    csv.field_size_limit(2**31 - 1)
    lines = re.findall(".*\n", text + "\n")
    heads = [
        (number, separator, [cell.strip() for cell in next(csv.reader([line], delimiter=separator))])
        for number, line in enumerate(lines[:20])
        for separator in ("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")
    ]
    # A title fills one cell, whatever it says. Without a known header, the caller can say which columns there are.
    skipped, separator, names = max(heads, key=lambda head: (is_header(head[2]), min(sum(map(bool, head[2])), 2)))
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise InputError(f"{path} has more than one column named {twice.pop()!r}. Columns found: {names}.")
    reader = csv.reader(lines[skipped + 1 :], delimiter=separator, strict=True)
    rows, line = [], skipped + 2
    try:
        for cells in reader:
            if "".join(cells).strip() and (any(names[len(cells) :]) or any(cells[len(names) :])):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
            if len(cells) > 1 or "".join(cells).strip():
                rows.append(cells + [""] * (len(names) - len(cells)))
            line = skipped + reader.line_num + 2
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Put a cell that holds {separator!r} or a quote in double quotes, and "
            f"double the quotes inside it. Columns found: {names}."
        ) from error
    # Spreadsheets leave columns without a name at the edges.
    return {name or f"column_{index + 1}": [row[index] for row in rows] for index, name in enumerate(names)}


def _read_json(path: Path, text: str) -> dict[str, list[Any]]:
    decoder, start, position = json.JSONDecoder(), re.compile(r"\S"), 0
    rows: list[Any] = []
    while found := start.search(text, position):
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            line = error.lineno if found[0] == "[" else text.count("\n", 0, found.start()) + 1
            columns = f" Columns found: {list(rows[0])}." if rows and isinstance(rows[0], dict) else ""
            raise InputError(f"{path}, line {line}: not valid JSON ({error.msg}).{columns}") from error
        rows += value if isinstance(value, list) and not is_conversation(value) else [value]
    rows = [{"conversations": row} if is_conversation(row) else row for row in rows]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{path}, row {number}: expected an object with named fields, found {str(row)[:40]!r}.")
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _to_arrow(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # the values have no one type
        return pa.array([json.dumps(str(v) if type(v) in (int, float) else v) for v in values], pa.json_())
