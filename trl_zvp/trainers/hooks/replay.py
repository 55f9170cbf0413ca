"""Take the output of TRL's `_generate` apart into episodes, and put a selection of them together again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trl_zvp.method.rollouts import Episode


class _Whole(NamedTuple):
    """A value that describes a batch and no single response: `None`, an empty list, a setting."""

    value: object


def take_row(value: object, row: int) -> object:
    """One response's part of a value."""
    if isinstance(value, dict):
        return {key: take_row(item, row) for key, item in value.items()}
    return [value[row]] if isinstance(value, list) and len(value) > row else _Whole(value)


def _join(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _join([row[key] for row in rows]) for key in rows[0]}
    if all(isinstance(row, _Whole) for row in rows):
        return rows[0].value
    return [None if isinstance(row, _Whole) else row[0] for row in rows]


def as_generated(episodes: Sequence[Episode]) -> tuple[Any, ...]:
    """What `_generate` would have returned. The number of its values after the first four depends on TRL's version."""
    prompts, responses, masks, completions = map(list, zip(*(episode[:4] for episode in episodes), strict=True))
    rest = map(_join, zip(*(episode.rest for episode in episodes), strict=True))
    return prompts, responses, None if masks[0] is None else masks, completions, *rest
