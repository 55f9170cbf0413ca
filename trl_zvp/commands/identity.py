"""One description of a run: every setting that changes training, and fingerprints of its inputs."""

import dataclasses
import json

from trl_zvp.choices import METHODS
from trl_zvp.code_digests import code_digest, logic_digest
from trl_zvp.commands.assembly import Assembly
from trl_zvp.config import LENGTH
from trl_zvp.store.files import Record
from trl_zvp.store.record import RunRecord
from trl_zvp.store.saved_models import model_file, weights_digest
from trl_zvp.trainers.description import input_digests, training_record

_HELD_OUT = ("eval_dataset_name", "dataset_test_split", "max_eval_problems", "overwrite", "pass_rates")
_THROUGH_THE_DATA = ("held_out_problems", "train_on_held_out", "damaged_latex", "options_count_from")
# A file or folder may move, as long as its content stays.
PATHS = {"dataset_name": "the data", "model_name_or_path": "the starting model"}


def recipe_record(assembly: Assembly) -> RunRecord:
    """Call this before the trainer is built, which changes some of the settings."""
    task, args, model = assembly.recipe
    method = METHODS[task.method].with_settings(args)
    settings = dataclasses.asdict(task) | dataclasses.asdict(model) | args.defining_settings(method)
    name, revision = model.model_name_or_path, model.model_revision
    config = model_file(name, "adapter_config.json", revision) or model_file(name, "config.json", revision)
    # In the Hub's cache, a file lies in the folder of its commit.
    weights = weights_digest(name) or (config and config.parent.name)
    return training_record(settings, assembly.task, method, assembly.train_dataset, weights).without(
        *_HELD_OUT, *_THROUGH_THE_DATA
    )


def describe(assembly: Assembly) -> Record:
    """Call this before the trainer is built, which changes some of the settings."""
    task, args, model = assembly.recipe
    method = METHODS[task.method].with_settings(args)
    settings = dataclasses.asdict(task) | dataclasses.asdict(model) | args.defining_settings(method)
    settings |= {name: getattr(args, name) for name in LENGTH}
    fingerprints = input_digests(assembly.task, assembly.train_dataset, model.model_name_or_path, model.model_revision)
    fingerprints["the advantage rule's code"] = code_digest(method.rule)
    fingerprints["what the advantage rule uses"] = logic_digest(method.rule)
    settings = {name: value for name, value in settings.items() if name not in _HELD_OUT}
    return json.loads(json.dumps({"settings": settings, "fingerprints": fingerprints, "finished": None}, default=str))
