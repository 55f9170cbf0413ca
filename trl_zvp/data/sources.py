"""Open a file, a saved data set or a Hub data set, with every cell of a table as it was written."""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from datasets import Dataset, DatasetDict, Features, Value

from trl_zvp.errors import InputError


class HubSource(NamedTuple):
    id: str
    split: str


ORIGINAL_DAPO = "BytedTsinghua-SIA/DAPO-Math-17k"
SHORT_NAMES = {
    "math": HubSource("DigitalLearningGmbH/MATH-lighteval", "train"),
    "dapo-math-17k": HubSource("open-r1/DAPO-Math-17k-Processed", "train"),
    "dapo-math-17k-original": HubSource(ORIGINAL_DAPO, "train"),
    "numinamath-cot": HubSource("AI-MO/NuminaMath-CoT", "train"),
    "minerva": HubSource("math-ai/minervamath", "test"),
    "amc23": HubSource("math-ai/amc23", "test"),
    "math500": HubSource("HuggingFaceH4/MATH-500", "test"),
    "aime24": HubSource("HuggingFaceH4/aime_2024", "train"),
    "aime25": HubSource("math-ai/aime25", "test"),
    "olympiadbench": HubSource("math-ai/olympiadbench", "test"),
}
_TABLES, _JSON = (".csv", ".tsv"), (".jsonl", ".json", ".ndjson")
_FORMATS = (*_JSON, *_TABLES, ".parquet")


def hub_source(source: str) -> HubSource | None:
    """What a short name stands for. A local file of that name comes first; a folder only if it is a saved data set."""
    return None if Path(source).is_file() or _is_saved(Path(source)) else SHORT_NAMES.get(source.lower())


def open_source(source: str, split: str | None, config: str | None, is_header: Callable[[list[str]], bool]) -> Dataset:
    """Read `source`. `is_header` tells whether a table's row names the wanted columns."""
    path = Path(source).expanduser()
    known = hub_source(source)
    with _explained(source):
        if known:
            return datasets.load_dataset(known.id, config, split=split or known.split)
        if path.is_file() and split not in (None, "train"):
            raise InputError(f"{source} is one file, so it has no split {split!r}. Name that split's own file.")
        if path.is_file():
            return _read_file(path, is_header)
        if _is_saved(path):
            return _one_split(datasets.load_from_disk(str(path)), split, source)
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.is_dir()
        if path.is_dir() or (is_hub_id and path.suffix.lower() not in _FORMATS):
            return _one_split(datasets.load_dataset(source, config, split=split), None, source)
    raise InputError(
        f"{source}: no such file. Give a file ({', '.join(_FORMATS)}), a saved data set, a Hub id, or one of: "
        f"{', '.join(SHORT_NAMES)}."
    )


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _one_split(data: Dataset | DatasetDict, split: str | None, source: str) -> Dataset:
    if isinstance(data, Dataset):
        return data
    split = split or (next(iter(data)) if len(data) == 1 else "train")
    if split not in data:
        raise InputError(f"{source} has no split {split!r}. Its splits are: {', '.join(map(str, data))}.")
    return data[split]


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(f"{source} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except Exception as error:  # datasets passes on whatever Arrow, pandas or the network raised
        raise InputError(f"Can't read {source}: {str(error.__cause__ or error).strip()}") from error


def _read_file(path: Path, is_header: Callable[[list[str]], bool]) -> Dataset:
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"{path}: can't read {suffix or 'extensionless'} files. Use {', '.join(_FORMATS)}.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    if suffix in _JSON:
        return _read_json(path)
    # A copy under a plain name, since datasets takes [ and * in a name for a pattern. No cache, so no stale result.
    with tempfile.TemporaryDirectory() as scratch:
        copy, options = Path(scratch, f"data{suffix}"), {"cache_dir": scratch, "keep_in_memory": True}
        if suffix in _TABLES:
            return _read_table(path, copy, is_header, options)
        return Dataset.from_parquet(str(shutil.copy(path, copy)), **options)


def _read_table(path: Path, copy: Path, is_header: Callable[[list[str]], bool], options: dict[str, Any]) -> Dataset:
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    skipped, separator, names = _find_header(path, lines[:20], is_header)
    _check_rows(path, lines, skipped, separator, names)
    copy.write_text("\n".join(lines[skipped:]), encoding="utf-8")
    # Spreadsheets leave columns without a name at the edges.
    names = [name or f"column_{index + 1}" for index, name in enumerate(names)]
    as_text = Features({name: Value("string") for name in names})
    return Dataset.from_csv(
        str(copy), sep=separator, header=0, names=names, index_col=False, features=as_text, na_filter=False, **options
    )


def _find_header(path: Path, lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the separator, and the column names."""
    rows = [
        (number, separator, [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])])
        for number, line in enumerate(lines)
        for separator in ("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")
    ]
    filled = [row for row in rows if any(row[2])]
    if not filled:
        raise InputError(f"{path} is empty.")
    # A title fills one cell, whatever it says. Without a known header, the caller can say which columns there are.
    candidates = [row for row in filled if is_header(row[2])] or filled
    return next((row for row in candidates if sum(map(bool, row[2])) > 1), candidates[0])


def _check_rows(path: Path, lines: list[str], skipped: int, separator: str, names: list[str]) -> None:
    """pandas pads a short row, drops the end of a long one and mends stray quotes, all in silence."""
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise InputError(f"{path} has more than one column named {twice.pop()!r}. Columns found: {names}.")
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader((line + "\n" for line in lines[skipped:]), delimiter=separator, strict=True)
    rows, line = 0, skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows += 1
                if any(names[len(cells) :]) or any(cells[len(names) :]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Put a cell that holds {separator!r} or a quote in double quotes, and "
            f"double the quotes inside it. Columns found: {names}."
        ) from error
    if rows < 2:
        raise InputError(f"{path} has a header but no rows. Columns found: {names}.")


def _read_json(path: Path) -> Dataset:
    """`Dataset.from_json` changes answers: "025" beside 7 becomes 25, "2024-01-02" a date, and floats lose digits."""
    rows = _json_rows(path)
    if not any(rows):
        raise InputError(f"{path} has no rows.")
    return Dataset.from_list(_one_type(rows), on_mixed_types="use_json")


def _json_rows(path: Path) -> list[dict[str, Any]]:
    text = path.read_text(encoding="utf-8-sig")
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    rows: list[Any] = []
    position = 0
    while (position := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            line = error.lineno if text[position] == "[" else text.count("\n", 0, position) + 1
            found = f" Columns found: {list(rows[0])}." if rows and isinstance(rows[0], dict) else ""
            raise InputError(f"{path}, line {line}: not valid JSON ({error.msg}).{found}") from error
        rows += value if isinstance(value, list) else [value]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{path}, row {number}: expected an object with named fields, found {str(row)[:40]!r}.")
    return rows


def _one_type(values: list[Any]) -> list[Any]:
    """Give all objects the same fields. A field that mixes numbers with text, or holds a huge integer, becomes text."""
    kinds = {type(value) for value in values} - {type(None)}
    if kinds == {dict}:
        names = dict.fromkeys(name for value in values for name in value or ())
        fields = {name: _one_type([(value or {}).get(name) for value in values]) for name in names}
        return [None if v is None else {name: fields[name][i] for name in names} for i, v in enumerate(values)]
    if kinds == {list}:
        items = iter(_one_type([item for value in values for item in value or ()]))
        return [value and [next(items) for _ in value] for value in values]
    huge = any(type(value) is int and abs(value) >= 2**53 for value in values)
    if kinds <= {str, int, float} and (huge or (str in kinds and len(kinds) > 1)):
        return [value if value is None else str(value) for value in values]
    return values
