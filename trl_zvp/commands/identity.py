"""One description of a run: every setting that changes training, and fingerprints of its inputs."""

import dataclasses
import json
import logging
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from accelerate import PartialState

from trl_zvp.choices import METHODS
from trl_zvp.code_digests import code_digest, logic_digest
from trl_zvp.commands.assembly import Assembly
from trl_zvp.config import LENGTH, MonitoredGRPOConfig
from trl_zvp.store.files import COMMAND, Record, changed, describe_change
from trl_zvp.store.record import RunRecord
from trl_zvp.store.saved_models import model_file, weights_digest
from trl_zvp.trainers.description import input_digests, training_record

logger = logging.getLogger(__name__)

_HELD_OUT = ("eval_dataset_name", "dataset_test_split", "max_eval_problems", "overwrite", "pass_rates")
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
    return training_record(settings, assembly.task, method, assembly.train_dataset, weights).without(*_HELD_OUT)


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


def stored_description(run: Path) -> Record | None:
    """What the folder says of its run. Format version 1 kept most settings only in its pickled arguments."""
    if not COMMAND.exists(run):
        return None
    stored = COMMAND.read(run)
    pickles = [*run.glob("training_args.bin"), *run.glob("checkpoint-*/training_args.bin")]
    if not stored["fingerprints"] and pickles:
        try:
            args = _unpickle(pickles[0])
            older = args.defining_settings(METHODS[stored["settings"]["method"]])
        except Exception as error:  # a pickle from other versions of the libraries fails in many ways
            logger.warning("Can't read %s (%s), so only the run's main settings are compared.", pickles[0], error)
        else:
            unknown = ("model_init_kwargs", "zvp_reward_threshold", "responses_per_update")
            stored["settings"] = {name: value for name, value in older.items() if name not in unknown} | stored[
                "settings"
            ]
    return stored


def _unpickle(path: Path) -> MonitoredGRPOConfig:
    """Builds nothing but the libraries' settings, so that a folder can't run code."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    found = [resolve_name(name) for name in names if name.startswith(("trl_zvp.", "transformers.", "accelerate."))]
    kinds: list[Any] = [
        k for k in found if isinstance(k, type) and (dataclasses.is_dataclass(k) or issubclass(k, Enum | PartialState))
    ]
    with torch.serialization.safe_globals(kinds):
        return torch.load(path, weights_only=True)


def differences(stored: Record, current: Record) -> dict[str, str]:
    """For each setting or input that differs, the run's length aside, a phrase that says how."""
    before, now = stored["settings"], current["settings"]
    inputs = changed(stored["fingerprints"], current["fingerprints"])
    moved = [name for name, what in PATHS.items() if what in stored["fingerprints"] and what not in inputs]
    names = [name for name in changed(before, now) if name not in (*LENGTH, *moved)]
    found = {name: describe_change(name, before, now) for name in names}
    return found | {what: f"{what} has changed" for what in inputs}
