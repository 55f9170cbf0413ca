"""The record of a recipe's run."""

import dataclasses

from trl_zvp.choices import METHODS
from trl_zvp.commands.assembly import Assembly
from trl_zvp.store.record import RunRecord
from trl_zvp.store.saved_models import model_file, weights_digest
from trl_zvp.trainers.description import training_record

# These change no training, or only through the data, whose digest is compared.
_NOT_COMPARED = (
    *("eval_dataset_name", "dataset_test_split", "max_eval_problems", "overwrite", "pass_rates"),
    *("held_out_problems", "train_on_held_out", "damaged_latex", "options_count_from"),
)


def recipe_record(assembly: Assembly) -> RunRecord:
    """Call this before the trainer is built, which changes some of the settings."""
    task, args, model = assembly.recipe
    method = METHODS[task.method].with_settings(args)
    settings = dataclasses.asdict(task) | dataclasses.asdict(model) | args.defining_settings(method)
    name, revision = model.model_name_or_path, model.model_revision
    config = model_file(name, "adapter_config.json", revision) or model_file(name, "config.json", revision)
    assert config is not None
    weights = weights_digest(name) or config.parent.name  # in the Hub's cache, the folder of its commit
    return training_record(settings, assembly.task, method, assembly.train_dataset, weights).without(*_NOT_COMPARED)
