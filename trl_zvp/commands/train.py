"""`trl-zvp train`: run a recipe, and resume it after a crash. A folder is never given to another run unasked."""

import copy
import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import NamedTuple

from trl_zvp import defaults
from trl_zvp.commands.assembly import Assembly
from trl_zvp.config import LENGTH, MonitoredGRPOConfig
from trl_zvp.errors import InputError
from trl_zvp.method.gains import Gain
from trl_zvp.publishing import card, hub
from trl_zvp.recipe import Recipe, parse_recipe
from trl_zvp.redaction import next_command
from trl_zvp.store import files
from trl_zvp.store.checkpoints import checkpoint_fault, last_whole_checkpoint
from trl_zvp.store.files import COMMAND
from trl_zvp.store.folders import matching, owning, require_absent
from trl_zvp.store.record import RunRecord, command_record, trainer_record
from trl_zvp.store.saved_models import MODEL_FILES, weight_files
from trl_zvp.trainers.composed import ComposedTrainer

logger = logging.getLogger(__name__)

# The beginnings of the settings that a checkpoint's optimiser and weights bring with them.
_IN_CHECKPOINT = re.compile("learning_rate|weight_decay|adam_|optim|use_peft|lora_r|lora_target|use_dora|sft_")
_RECORDS = (files.RUN, files.CARD, files.TASK, files.HELD_OUT)
_WRITTEN = (*MODEL_FILES, *(file.name for file in _RECORDS), "README.md", "trainer_state.json", "training_args.bin")
_REPLACE = "Use another output_dir, or pass --overwrite true to replace it"


class _Plan(NamedTuple):
    assembly: Assembly
    record: RunRecord
    changes: dict[str, str]  # from the run that it goes on from


def train(flags: Sequence[str]) -> None:
    """Train, save the model in `output_dir`, and push it if the recipe says so."""
    recipe = parse_recipe(flags)
    args, run = recipe.args, Path(recipe.args.output_dir)
    if args.push_to_hub:
        hub.require_token(args.hub_token)
    named = _named_checkpoint(args)
    with owning(run) if args.process_index == 0 else nullcontext():
        found = last_whole_checkpoint(run, args.world_size, args.save_only_model)
        checkpoint, plan, replace = named or found, None, False
        is_own = checkpoint is not None and checkpoint.resolve().parent == run.resolve()
        if found or weight_files(run):
            plan, is_finished = _plan(recipe, run), _is_finished(args)
            obstacle = _obstacle(args, plan.changes, found, is_own, is_finished)
            if recipe.task.overwrite:
                replace = is_finished or obstacle is not None
            elif obstacle:
                raise InputError(obstacle)
            elif is_finished:
                return _leave_finished(args)
        elif not COMMAND.exists(run):
            require_absent(run, _WRITTEN)
        if replace and Path(recipe.model.model_name_or_path).resolve().is_relative_to(run.resolve()):
            raise InputError(f"The starting model lies in {run}, so that folder can't be overwritten.")
        if replace and is_own:
            checkpoint = None
        if plan is None or replace or not is_own:
            plan = _plan(recipe, checkpoint and checkpoint.resolve().parent)
        _require_resumable(checkpoint, plan.changes)

        trainer = plan.assembly.trainer()
        trainer.accelerator.wait_for_everyone()  # every process has read the folder as it was
        if replace and args.should_save:
            _clear(run)
        length = RunRecord({name: getattr(args, name) for name in LENGTH})
        with closing(trainer):
            _train_and_save(trainer, plan.record | length, checkpoint)
    if args.should_log:
        _conclude(trainer)


def _named_checkpoint(args: MonitoredGRPOConfig) -> Path | None:
    if str(args.resume_from_checkpoint).lower() in ("none", "true", "false"):
        return None
    checkpoint = Path(args.resume_from_checkpoint)
    if fault := checkpoint_fault(checkpoint, args.world_size, args.save_only_model):
        raise InputError(f"Can't resume from {checkpoint}: {fault}.")
    return checkpoint


def _plan(recipe: Recipe, origin: Path | None) -> _Plan:
    """To go on from the run in `origin`, what the recipe leaves unset is as that run began."""
    recipe = Recipe(copy.copy(recipe.task), copy.copy(recipe.args), recipe.model)
    stored = command_record(origin) if origin else None
    if origin and (began := stored or trainer_record(origin)):
        defaults.keep_stored_defaults(recipe.args, began.settings)
        recipe.task.recipe_version = recipe.task.recipe_version or began.settings.get("recipe_version")
    assembly = Assembly(recipe)
    record = assembly.record()
    return _Plan(assembly, record, stored.differences(record) if stored else {})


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
            return f"{run} holds another run: {shown}. {_REPLACE}."
        flags = "--resume_from_checkpoint true and more max_steps" if is_finished else "--resume_from_checkpoint true"
        return f"{run} holds another run: {shown}. {_REPLACE}, or {flags} to go on with the new settings."
    if found and wanted == "false":
        return f"{run} holds checkpoints, which a fresh run would mix with its own. {_REPLACE}."
    if not found and not is_finished:
        return f"{run} holds a finished model, and no checkpoint to go on from. {_REPLACE}."
    if not COMMAND.exists(run) and not is_asked:
        return (
            f"{run} holds a run that this command didn't describe, so its settings can't be compared. {_REPLACE}, or "
            "--resume_from_checkpoint true to go on from it."
        )
    return None


def _require_resumable(checkpoint: Path | None, changes: dict[str, str]) -> None:
    if fixed := [text for name, text in changes.items() if _IN_CHECKPOINT.match(name)]:
        raise InputError(
            f"Can't resume from {checkpoint}, whose optimiser would keep the old values: {'; '.join(fixed)}. To train "
            f"on from its weights, pass --model_name_or_path {checkpoint} and another output_dir."
        )
    if changes:
        logger.warning("Going on with new settings: %s.", "; ".join(changes.values()))


def _train_and_save(trainer: ComposedTrainer, record: RunRecord, checkpoint: Path | None) -> None:
    args, run = trainer.args, Path(trainer.args.output_dir)
    if args.should_save:
        COMMAND.write(run, record.as_json() | {"finished": None})
    if checkpoint:
        logger.info("Resuming from %s.", checkpoint)
    args.eval_on_start |= trainer.eval_dataset is not None and checkpoint is None
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    logs = (log for log in trainer.state.log_history if log["step"] == trainer.state.global_step)
    is_scored = any("eval_accuracy" in log for log in logs) and not args.load_best_model_at_end
    if trainer.eval_dataset is not None and not is_scored:
        trainer.evaluate()
        trainer.save_state()
    logger.info("Saving the model in %s.", run)
    trainer.save_without_pushing()
    if args.should_save:
        COMMAND.write(run, record.as_json() | {"finished": trainer.state.global_step})
    if args.push_to_hub:
        trainer.push_to_hub()


def _conclude(trainer: ComposedTrainer) -> None:
    """Say what the run gained, and name the next command."""
    args, run, gain = trainer.args, Path(trainer.args.output_dir), trainer.gain_over_start()
    if gain is None:
        logger.info(next_command("eval", "--model_name_or_path", run, "--benchmarks", "FILE"))
        return
    stages = files.HELD_OUT.get(run).get("stages", {})
    if "sft" in stages and (supervised := Gain.of(stages["start"], stages["sft"])):
        scores = map(gain.shown, (gain.before, supervised.after, gain.after))
        logger.info("Held-out %s: %s at the start, %s after the supervised stage, %s at the end.", gain.metric, *scores)
    logger.info("%s\nSampling: %s.", gain, args.sampling)
    if args.load_best_model_at_end:
        logger.info("These problems also chose the checkpoint, which flatters it a little.")
    logger.info(hub.next_for_model(run, trainer.hub_model_id) if gain.low > 0 else next_command("report", run))


def _leave_finished(args: MonitoredGRPOConfig) -> None:
    run = Path(args.output_dir)
    logger.warning("%s holds this run, and it is finished. Raise max_steps or max_hours to go on. %s.", run, _REPLACE)
    if args.push_to_hub and args.should_save:  # the upload may be what failed
        hub.push_run(run, args.hub_model_id or run.resolve().name, private=args.hub_private_repo, token=args.hub_token)
    logger.info(next_command("report", run))


def _clear(run: Path) -> None:
    """Remove the checkpoints, the model and the records. Evaluations stay, and are known by their weights."""
    for checkpoint in run.glob("checkpoint-[0-9]*/"):
        shutil.rmtree(checkpoint)
    kept = {run / "README.md"} if card.is_foreign(run) else set()
    for path in {*weight_files(run), *matching(run, _WRITTEN)} - kept:
        path.unlink(missing_ok=True)
