"""Whether `train` begins, resumes or replaces the run in a folder. A folder is never given to another run unasked."""

import copy
import logging
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from trl_zvp import defaults
from trl_zvp.commands.assembly import Assembly
from trl_zvp.config import LENGTH, MonitoredGRPOConfig
from trl_zvp.errors import InputError
from trl_zvp.publishing import card
from trl_zvp.recipe import Recipe
from trl_zvp.store import files
from trl_zvp.store.checkpoints import checkpoint_fault, last_whole_checkpoint
from trl_zvp.store.files import COMMAND
from trl_zvp.store.folders import matching, require_absent
from trl_zvp.store.record import RunRecord, command_record, trainer_record
from trl_zvp.store.saved_models import MODEL_FILES, weight_files

logger = logging.getLogger(__name__)

# The beginnings of the settings that a checkpoint's optimiser and weights bring with them.
_IN_CHECKPOINT = re.compile("learning_rate|weight_decay|adam_|optim|use_peft|lora_r|lora_target|use_dora|sft_")
_RECORDS = (files.RUN, files.CARD, files.TASK, files.HELD_OUT)
_WRITTEN = (*MODEL_FILES, *(file.name for file in _RECORDS), "README.md", "trainer_state.json", "training_args.bin")
REPLACE = "Use another output_dir, or pass --overwrite true to replace it"


class RunPlan(NamedTuple):
    assembly: Assembly
    record: RunRecord
    changes: dict[str, str]  # from the run that it goes on from
    checkpoint: Path | None
    replaces: bool = False  # whether the folder is cleared first


def plan_run(recipe: Recipe) -> RunPlan | None:
    """`None` if the folder holds this run, finished. It raises where the user must choose, and changes no file."""
    args, run = recipe.args, Path(recipe.args.output_dir)
    named, found = _named_checkpoint(args), last_whole_checkpoint(run, args.world_size, args.save_only_model)
    if not (found or weight_files(run)):
        if not COMMAND.exists(run):
            require_absent(run, _WRITTEN)
        return _from_elsewhere(recipe, named)

    checkpoint = named or found
    is_own = checkpoint is not None and checkpoint.resolve().parent == run.resolve()
    plan, is_finished = _as_begun_in(run, recipe, checkpoint), _is_finished(args)
    obstacle = _obstacle(args, plan.changes, found, is_own, is_finished)
    if recipe.task.overwrite and (obstacle or is_finished):
        if Path(recipe.model.model_name_or_path).resolve().is_relative_to(run.resolve()):
            raise InputError(f"The starting model lies in {run}, so that folder can't be overwritten.")
        return _from_elsewhere(recipe, None if is_own else named)._replace(replaces=True)
    if obstacle:
        raise InputError(obstacle)
    if is_finished:
        return None
    return _resumable(plan) if is_own else _from_elsewhere(recipe, named)


def _named_checkpoint(args: MonitoredGRPOConfig) -> Path | None:
    if str(args.resume_from_checkpoint).lower() in ("none", "true", "false"):
        return None
    checkpoint = Path(args.resume_from_checkpoint)
    if fault := checkpoint_fault(checkpoint, args.world_size, args.save_only_model):
        raise InputError(f"Can't resume from {checkpoint}: {fault}.")
    return checkpoint


def _from_elsewhere(recipe: Recipe, checkpoint: Path | None) -> RunPlan:
    """A new run, or one that goes on from another folder's checkpoint."""
    if checkpoint:
        return _resumable(_as_begun_in(checkpoint.resolve().parent, recipe, checkpoint))
    assembly = Assembly(recipe)
    return RunPlan(assembly, assembly.record(), {}, None)


def _as_begun_in(origin: Path, recipe: Recipe, checkpoint: Path | None) -> RunPlan:
    """What the recipe leaves unset is as the run in `origin` began."""
    recipe, stored = Recipe(copy.copy(recipe.task), copy.copy(recipe.args), recipe.model), command_record(origin)
    if began := stored or trainer_record(origin):
        defaults.keep_stored_defaults(recipe.args, began.settings)
        recipe.task.recipe_version = recipe.task.recipe_version or began.settings.get("recipe_version")
    assembly = Assembly(recipe)
    record = assembly.record()
    return RunPlan(assembly, record, stored.differences(record) if stored else {}, checkpoint)


def _resumable(plan: RunPlan) -> RunPlan:
    if fixed := [text for name, text in plan.changes.items() if _IN_CHECKPOINT.match(name)]:
        raise InputError(
            f"Can't resume from {plan.checkpoint}, whose optimiser would keep the old values: {'; '.join(fixed)}. To "
            f"train on from its weights, pass --model_name_or_path {plan.checkpoint} and another output_dir."
        )
    if plan.changes:
        logger.warning("Going on with new settings: %s.", "; ".join(plan.changes.values()))
    return plan


def _is_finished(args: MonitoredGRPOConfig) -> bool:
    """Whether the recipe asks for no more updates than the saved model has."""
    run = Path(args.output_dir)
    stored = COMMAND.get(run)
    if stored.get("finished") is None or not weight_files(run):
        return False
    before = stored["settings"]
    differing = {name for name in LENGTH if before.get(name) != getattr(args, name)}
    if not differing or 0 < args.max_steps <= stored["finished"]:
        return True
    if args.max_hours or before.get("max_hours"):
        return differing == {"max_hours"} and 0 < (args.max_hours or 0) <= (before.get("max_hours") or 0)
    return max(before["max_steps"], args.max_steps) <= 0 and args.num_train_epochs <= before["num_train_epochs"]


def _obstacle(
    args: MonitoredGRPOConfig, changes: dict[str, str], found: Path | None, is_own: bool, is_finished: bool
) -> str | None:
    """Why training can't go on in a folder that holds a model or the checkpoint `found`."""
    run, wanted = Path(args.output_dir), str(args.resume_from_checkpoint).lower()
    is_asked = is_own and wanted not in ("none", "false")
    if changes and (is_finished or not is_asked):
        shown = changes.get("method") or "; ".join(changes.values())
        if not found or any(_IN_CHECKPOINT.match(name) for name in changes):
            return f"{run} holds another run: {shown}. {REPLACE}."
        flags = "--resume_from_checkpoint true and more max_steps" if is_finished else "--resume_from_checkpoint true"
        return f"{run} holds another run: {shown}. {REPLACE}, or {flags} to go on with the new settings."
    if found and wanted == "false":
        return f"{run} holds checkpoints, which a fresh run would mix with its own. {REPLACE}."
    if not found and not is_finished:
        return f"{run} holds a finished model, and no checkpoint to go on from. {REPLACE}."
    if not COMMAND.exists(run) and not is_asked:
        return (
            f"{run} holds a run that this command didn't describe, so its settings can't be compared. {REPLACE}, or "
            "--resume_from_checkpoint true to go on from it."
        )
    return None


def clear_run(run: Path) -> None:
    """Remove the checkpoints, the model and the records. Evaluations stay, and are known by their weights."""
    for checkpoint in run.glob("checkpoint-[0-9]*/"):
        shutil.rmtree(checkpoint)
    kept = {run / "README.md"} if card.is_foreign(run) else set()
    for path in {*weight_files(run), *matching(run, _WRITTEN)} - kept:
        path.unlink(missing_ok=True)
