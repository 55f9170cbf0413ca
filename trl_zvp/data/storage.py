"""Put Python values into a `Dataset` so that they come out as they went in."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from datasets import Dataset, Json, concatenate_datasets


class _ExactJson(Json):
    """The parser that datasets uses reads 0.3 as 0.30000000000000004, and fails on large integers."""

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> object:
        return None if example_data is None else json.loads(example_data)


def to_dataset(columns: Mapping[str, Sequence[object]]) -> Dataset:
    """Arrow would bend a column's values to one type, so a column without one is stored as JSON."""
    return _read_exactly(Dataset.from_dict({name: _to_arrow(values) for name, values in columns.items()}))


def side_by_side(left: Dataset, right: Dataset) -> Dataset:
    """The columns of both."""
    return _read_exactly(concatenate_datasets([left, right], axis=1))


def _read_exactly(data: Dataset) -> Dataset:
    features: Any = data.info.features
    features.update({name: _ExactJson() for name, feature in features.items() if feature == Json()})
    return data


def _to_arrow(values: Sequence[object]) -> pa.Array:
    if _has_one_type(values):
        return pa.array(values)
    return pa.array([None if value is None else json.dumps(value, default=str) for value in values], pa.json_())


def _has_one_type(values: Sequence[Any]) -> bool:
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {dict}:
        names = values[0].keys()
        same_names = bool(names) and all(value.keys() == names for value in values)
        return same_names and all(_has_one_type([value[name] for value in values]) for name in names)
    if kinds == {list}:
        return _has_one_type([item for value in values for item in value])
    return len(kinds) <= 1 and (kinds != {int} or max(map(abs, values)) < 2**63)
