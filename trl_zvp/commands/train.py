"""`trl-zvp train`: run a recipe, and resume it after a crash. A folder is never given to another run unasked."""

import dataclasses
import logging
import shutil
from contextlib import nullcontext
from pathlib import Path

from transformers import TrainerState

from trl_zvp.commands import identity
from trl_zvp.commands.assembly import Assembly
from trl_zvp.config import LENGTH
from trl_zvp.errors import InputError
from trl_zvp.publishing import hub
from trl_zvp.recipe import Recipe
from trl_zvp.store import files
from trl_zvp.store.checkpoints import checkpoint_fault, last_whole_checkpoint
from trl_zvp.store.files import COMMAND, Record
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.saved_models import weight_files
from trl_zvp.store.writing import sole_writer
from trl_zvp.trainers.presets import MonitoredGRPOTrainer

logger = logging.getLogger(__name__)

# The beginnings of the settings that a checkpoint's optimiser and weights bring with them.
_IN_THE_CHECKPOINT = (
    "learning_rate",
    "weight_decay",
    "adam_",
    "optim",
    "use_peft",
    "lora_r",
    "lora_target",
    "use_dora",
)
_WORDS = ("none", "true", "false")  # any other resume_from_checkpoint is a path
_REPLACE = "Use another output_dir, or pass --overwrite true to replace it"


def train(recipe: Recipe) -> MonitoredGRPOTrainer:
    """Train, save the model in `output_dir`, and push it if the recipe says so."""
    args, run = recipe.args, Path(recipe.args.output_dir)
    if args.push_to_hub:
        hub.require_token(args.hub_token)
    wanted = args.resume_from_checkpoint
    if str(wanted).lower() not in _WORDS and (
        fault := checkpoint_fault(Path(wanted), args.world_size, args.save_only_model)
    ):
        raise InputError(f"Can't resume from {wanted}: {fault}.")
    with sole_writer(run, "train") if args.process_index == 0 else nullcontext():
        assembly = Assembly(recipe)
        current, stored = identity.describe(assembly), identity.stored_description(run)
        checkpoint, replace = None, False
        try:
            checkpoint = _starting_checkpoint(recipe, stored, current)
        except _Occupied:
            if not recipe.task.overwrite:
                raise
            replace = True
        if stored and not replace and _is_finished(run, stored, current):
            if not recipe.task.overwrite:
                return _finished_run(assembly)
            checkpoint, replace = None, True
        if replace and Path(recipe.model.model_name_or_path).resolve().is_relative_to(run.resolve()):
            raise InputError(f"The starting model lies in {run}, so that folder can't be overwritten.")

        trainer = assembly.trainer()
        trainer.accelerator.wait_for_everyone()  # every process has read the folder as it was
        if args.should_save:
            if replace:
                _clear(run)
            COMMAND.write(run, current)
        logger.info("Method: %s.%s", trainer.method, f" Resuming from {checkpoint}." if checkpoint else "")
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
            COMMAND.write(run, current | {"finished": trainer.state.global_step})
        if args.push_to_hub:
            trainer.push_to_hub()
    if (gain := trainer.gain_over_start()) and args.should_log:
        chosen = " These problems also chose the checkpoint, which flatters it a little." * args.load_best_model_at_end
        logger.info("%s%s\nSampling: %s.", gain, chosen, Sampling.of(vars(args)))
    return trainer


class _Occupied(InputError):
    """The folder holds something that `overwrite` may replace."""


def _is_finished(run: Path, stored: Record, current: Record) -> bool:
    """Whether the recipe asks for no more updates than the saved model has."""
    if stored["finished"] is None or not weight_files(run):
        return False
    before, now = ([record["settings"].get(name) for name in LENGTH] for record in (stored, current))
    by_epochs = max(before[0], now[0]) <= 0 and now[1] <= before[1] and not (before[3] or now[3])
    by_hours = before[:3] == now[:3] and now[3] and now[3] <= (before[3] or 0)
    return before == now or by_epochs or bool(by_hours) or 0 < now[0] <= stored["finished"]


def _starting_checkpoint(recipe: Recipe, stored: Record | None, current: Record) -> Path | None:
    args, run = recipe.args, Path(recipe.args.output_dir)
    wanted = str(args.resume_from_checkpoint).lower()
    found = last_whole_checkpoint(run, args.world_size, args.save_only_model)
    checkpoint = found if wanted in _WORDS else Path(args.resume_from_checkpoint)
    is_own = checkpoint is not None and checkpoint.resolve().parent == run.resolve()
    asked = is_own and wanted not in ("none", "false")
    changes = identity.differences(stored, current) if stored else {}
    finished = stored is not None and _is_finished(run, stored, current)

    if changes and (found or weight_files(run)) and (finished or not asked):
        can_go_on = found and not any(name.startswith(_IN_THE_CHECKPOINT) for name in changes)
        go_on = f", or --resume_from_checkpoint true{' and more max_steps' * finished} to go on with the new settings"
        shown = changes["method"] if "method" in changes else "; ".join(changes.values())
        raise _Occupied(f"{run} holds another run: {shown}. {_REPLACE}{go_on if can_go_on else ''}.")
    if found and wanted == "false":
        raise _Occupied(f"{run} holds checkpoints, which a fresh run would mix with its own. {_REPLACE}.")
    if weight_files(run) and not finished and not found:
        raise _Occupied(f"{run} holds a finished model, and no checkpoint to go on from. {_REPLACE}.")
    if stored is None and (found or weight_files(run)) and not asked:
        raise _Occupied(
            f"{run} holds a run that this command didn't describe, so its settings can't be compared. {_REPLACE}, or "
            "--resume_from_checkpoint true to go on from it."
        )

    origin = stored if is_own else checkpoint and identity.stored_description(checkpoint.resolve().parent)
    changes = identity.differences(origin, current) if checkpoint and origin else {}
    if fixed := [text for name, text in changes.items() if name.startswith(_IN_THE_CHECKPOINT)]:
        raise InputError(
            f"Can't resume from {checkpoint}, whose optimiser would keep the old values: {'; '.join(fixed)}. To train "
            f"on from its weights, pass --model_name_or_path {checkpoint} and another output_dir."
        )
    if changes:
        logger.warning("Going on with new settings: %s.", "; ".join(changes.values()))
    return checkpoint


def _finished_run(assembly: Assembly) -> MonitoredGRPOTrainer:
    """A trainer that holds the saved model. The folder stays as it is."""
    task, args, model = assembly.recipe
    logger.warning(
        "%s holds this run, and it is finished. Raise max_steps or max_hours to go on. %s.", args.output_dir, _REPLACE
    )
    if args.push_to_hub and args.should_save:  # the upload may be what failed
        hub.push_run(
            args.output_dir,
            args.hub_model_id or Path(args.output_dir).resolve().name,
            private=args.hub_private_repo,
            token=args.hub_token,
        )
    assembly.recipe = Recipe(
        task, args, dataclasses.replace(model, model_name_or_path=args.output_dir, model_revision="main")
    )
    trainer = assembly.trainer()
    trainer.state = TrainerState.load_from_json(Path(args.output_dir, "trainer_state.json"))
    return trainer


def _clear(run: Path) -> None:
    """Remove the checkpoints, the model and the records. Evaluations stay, and are known by their weights."""
    for checkpoint in run.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    records = [file.name for file in (files.RUN, files.CARD, files.TASK, files.SETUP, files.TEMPLATE)]
    others = ["README.md", "adapter_config.json", "config.json", "model.safetensors.index.json", "trainer_state.json"]
    for path in [*weight_files(run), *(run / name for name in records + others)]:
        path.unlink(missing_ok=True)
