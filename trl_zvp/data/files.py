"""Read a JSON, CSV or Parquet file, with every cell as it was written."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset
from pyarrow import parquet

from trl_zvp.data.conversations import is_conversation
from trl_zvp.data.layouts import is_header
from trl_zvp.data.storage import to_dataset
from trl_zvp.errors import InputError

FORMATS = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet")
_LONGEST_LINE, _LONGEST_HEADER = 20_000_000, 100_000  # of a table, in characters


class OpenedSource(NamedTuple):
    """Rows, and what their origin says about how to check them."""

    data: Dataset
    split: str | None = None
    separator: str | None = None  # of a table


def read_file(path: Path, wanted: Sequence[str]) -> OpenedSource:
    """The readers of datasets change answers ("025" becomes 25) and mend broken rows in silence. Python's don't.

    A table's header is the row that names one of the `wanted` columns or, without any, those of a layout.
    """
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise InputError(f"{path}: can't read {suffix or 'extensionless'} files. Use {', '.join(FORMATS)}.")
    if suffix == ".parquet":
        return OpenedSource(Dataset(parquet.read_table(path)))
    if not (text := path.read_text(encoding="utf-8-sig")).strip():
        raise InputError(f"{path} is empty.")
    if "json" in suffix:
        return OpenedSource(to_dataset(_read_json(path, text)))
    return _read_table(path, text, wanted)


def _read_table(path: Path, text: str, wanted: Sequence[str]) -> OpenedSource:
    csv.field_size_limit(2**31 - 1)
    lines = re.findall(".*\n", text + "\n")
    for number, line in enumerate(lines, 1):
        if len(line) > _LONGEST_LINE:
            raise InputError(f"{path}, line {number} has {len(line):,} characters. The limit is {_LONGEST_LINE:,}.")
    heads = [
        (number, separator, [c.strip() for c in next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator))])
        for number, line in enumerate(lines[:20])
        for separator in ("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")
    ]
    # A title fills one cell, whatever it says. Without a known header, the caller can say which columns there are.
    skipped, separator, names = max(
        heads, key=lambda head: (is_header(head[2], wanted), min(sum(map(bool, head[2])), 2))
    )
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path} has more than one column named {twice[0]!r}. Columns found: {names}.")
    is_spaced = f"{separator} " in lines[skipped]  # else a cell's first space belongs to it
    reader = csv.reader(lines[skipped + 1 :], delimiter=separator, skipinitialspace=is_spaced, strict=True)
    rows, number = [], skipped + 2
    try:
        for cells in reader:
            if "".join(cells).strip() and (any(names[len(cells) :]) or any(cells[len(names) :])):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
            if len(cells) > 1 or "".join(cells).strip():
                rows.append(cells + [""] * (len(names) - len(cells)))
            number = skipped + reader.line_num + 2
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. Put a cell that holds {separator!r} or a quote in double quotes, and "
            f"double the quotes inside it. Columns found: {names}."
        ) from error
    # Spreadsheets leave columns without a name at the edges.
    columns = {name or f"column_{index + 1}": [row[index] for row in rows] for index, name in enumerate(names)}
    return OpenedSource(to_dataset(columns), separator=separator)


def _read_json(path: Path, text: str) -> dict[str, list[Any]]:
    decoder, start, position = json.JSONDecoder(), re.compile(r"\S"), 0
    rows: list[Any] = []
    while found := start.search(text, position):
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            line = error.lineno if found[0] == "[" else text.count("\n", 0, found.start()) + 1
            columns = f" Columns found: {list(rows[0])}." if rows and isinstance(rows[0], dict) else ""
            cure = " In JSON, double every backslash: \\\\sqrt." if "escape" in error.msg else ""
            raise InputError(f"{path}, line {line}: not valid JSON ({error.msg}).{cure}{columns}") from error
        rows += value if isinstance(value, list) and not is_conversation(value) else [value]
    rows = [{"conversations": row} if is_conversation(row) else row for row in rows]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{path}, row {number}: expected an object with named fields, found {str(row)[:40]!r}.")
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
