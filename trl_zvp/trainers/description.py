"""What sets one run apart from another. `train`, `compare` and the report all go by this."""

import hashlib
import json

from datasets import Dataset

from trl_zvp.choices import Method
from trl_zvp.data.images import IMAGE_COLUMNS
from trl_zvp.store.record import DATA, MODEL, RunRecord
from trl_zvp.task import Task


def data_digest(data: object) -> str | None:
    """Of every cell of a data set. `None` for a stream, or for images, which would all have to be decoded."""
    if not isinstance(data, Dataset) or set(IMAGE_COLUMNS) & set(data.column_names):
        return None
    digest = hashlib.sha256()
    for rows in data.with_format(None).iter(1000):
        digest.update(json.dumps(rows, sort_keys=True, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()[:16]


def training_record(
    settings: dict[str, object], task: Task, method: Method, data: object, weights: str | None
) -> RunRecord:
    """`weights` tells the starting model from any other."""
    rule = RunRecord.of_code({"the advantage rule's code": [method.rule]})
    return RunRecord(settings, {DATA: data_digest(data), MODEL: weights}) | task.code_record() | rule
