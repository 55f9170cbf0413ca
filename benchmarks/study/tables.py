"""The study's CSV files. A run counts as done once its row is in its last table."""

import csv
from pathlib import Path
from typing import Any

Rows = dict[str, list[dict[str, Any]]]


def read(folder: Path, table: str) -> list[dict[str, str]]:
    path = folder / f"{table}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def matches(row: dict[str, Any], key: dict[str, Any]) -> bool:
    return all(str(row[name]) == str(value) for name, value in key.items())


def store(folder: Path, key: dict[str, Any], added: Rows) -> None:
    """Put in a run's rows, in place of any that an interrupted attempt left."""
    for table, rows in added.items():
        new = [key | {name: round(v, 5) if isinstance(v, float) else v for name, v in row.items()} for row in rows]
        draft = folder / f"_{table}.tmp"
        with draft.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(new[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows([*(row for row in read(folder, table) if not matches(row, key)), *new])
        draft.replace(folder / f"{table}.csv")
