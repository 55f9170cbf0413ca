"""Take TRL's generation output apart by response, and put a selection of responses together again."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Response:
    """Everything that TRL would otherwise generate or grade a second time."""

    example: dict[str, Any]
    generated: tuple[Any, ...]  # this response's part of each value that `_generate` returns
    rewards: list[float]
    table_cells: dict[str, Any]  # what reward functions gave to `log_extra`


@dataclass
class _Whole:
    """A value that describes a round and no single response: `None`, an empty list, a setting."""

    value: Any


def take_row(value: Any, row: int) -> Any:
    """One response's part of a `_generate` value. The number of those values depends on TRL's version."""
    if isinstance(value, tuple):
        return tuple(take_row(item, row) for item in value)
    if isinstance(value, dict):
        return {key: take_row(item, row) for key, item in value.items()}
    return [value[row]] if isinstance(value, list) and value else _Whole(value)


def join_rows(rows: list[Any]) -> Any:
    """Undo `take_row`."""
    first = rows[0]
    if isinstance(first, tuple):
        return tuple(join_rows(list(items)) for items in zip(*rows, strict=True))
    if isinstance(first, dict):
        return {key: join_rows([row[key] for row in rows]) for key in first}
    return first.value if isinstance(first, _Whole) else [row[0] for row in rows]
