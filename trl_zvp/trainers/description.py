"""What sets one run apart from another. `train`, `compare` and the report all go by this."""

import hashlib
import json
from typing import Any

from datasets import Dataset

from trl_zvp.choices import Method
from trl_zvp.store.files import Record
from trl_zvp.store.record import DATA, MODEL, RunRecord
from trl_zvp.store.saved_models import model_file, weights_digest
from trl_zvp.task import Task


def data_digest(data: Any) -> str | None:
    """Of every cell of a data set. `None` for a stream, or for images, which would all have to be decoded."""
    if not isinstance(data, Dataset) or {"image", "images"} & set(data.column_names):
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


def input_digests(task: Task, data: Any, model: str, revision: str | None) -> Record:
    """Of a recipe's inputs, which may move as long as their content stays."""
    config = model_file(model, "adapter_config.json", revision) or model_file(model, "config.json", revision)
    # In the Hub's cache, a file lies in the folder of its commit.
    weights = weights_digest(model) or (config and config.parent.name)
    return {"the data": data_digest(data), "the starting model": weights, **task.digests()}
