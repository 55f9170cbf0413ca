"""`trl-zvp train`: run a recipe, and resume it after a crash."""

import logging
from pathlib import Path
from typing import Any

from trl_zvp.choices import METHODS
from trl_zvp.commands.assembly import trainer_arguments
from trl_zvp.errors import InputError
from trl_zvp.publishing import hub
from trl_zvp.recipe import Recipe
from trl_zvp.store.checkpoints import checkpoint_fault, last_whole_checkpoint
from trl_zvp.store.files import COMMAND, describe_changes
from trl_zvp.trainers.presets import DynamicSamplingTrainer, GRESOTrainer, MonitoredGRPOTrainer, ZVPTrainer

logger = logging.getLogger(__name__)

TRAINERS = {t.method: t for t in (ZVPTrainer, MonitoredGRPOTrainer, DynamicSamplingTrainer, GRESOTrainer)}
# With another value of one of these it is another experiment. Its length, logging and hardware may change.
_DEFINING = ("seed", "data_seed", "learning_rate", "num_generations", "generation_batch_size", "reward_weights")
_FREE = ("entropy_backend", "max_rollouts", "max_sampling_rounds", "pack_tokens")


def train(recipe: Recipe) -> MonitoredGRPOTrainer:
    """Train, save the model in `output_dir`, and push it if the recipe says so."""
    args, run = recipe.args, Path(recipe.args.output_dir)
    if run.is_file():
        raise InputError(f"output_dir {run} is a file.")
    if args.push_to_hub:
        hub.require_token(args.hub_token)
    if recipe.task.method not in TRAINERS:
        args.advantage_rule = args.advantage_rule or recipe.task.method
    identity = _identity(recipe)
    checkpoint = _starting_checkpoint(recipe, identity)
    trainer = TRAINERS.get(recipe.task.method, MonitoredGRPOTrainer)(**trainer_arguments(recipe))
    if args.should_save:
        COMMAND.write(run, identity)
    if checkpoint:
        logger.info("Resuming from %s.", checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if trainer.eval_dataset is not None and args.eval_strategy == "no":
        trainer.evaluate()
        trainer.save_state()
    logger.info("Saving the model in %s.", run)
    trainer.save_model()
    return trainer


def _identity(recipe: Recipe) -> dict[str, Any]:
    task, args, model = recipe
    own = args.settings_of(METHODS[task.method].with_settings(args))
    return {
        **{name: getattr(model, name) for name in ("model_name_or_path", "use_peft", "lora_r")},
        **{name: getattr(task, name) for name in ("method", "dataset_name", "max_problems", "prompt_template")},
        "reward_funcs": task.reward_funcs,
        **{name: getattr(args, name) for name in _DEFINING},
        **{name: value for name, value in own.items() if name not in _FREE},
    }


def _starting_checkpoint(recipe: Recipe, identity: dict[str, Any]) -> Path | None:
    args, run = recipe.args, Path(recipe.args.output_dir)
    wanted = args.resume_from_checkpoint
    word = str(wanted).lower()
    if word not in ("none", "true", "false"):
        if fault := checkpoint_fault(Path(wanted), args.world_size, args.save_only_model):
            raise InputError(f"Can't resume from {wanted}: {fault}.")
        return Path(wanted)

    found = last_whole_checkpoint(run, args.world_size, args.save_only_model)
    if word == "false" and found:
        raise InputError(f"{run} holds checkpoints, which a fresh run would mix with its own. Use another output_dir.")
    if word == "none" and (found or any(run.glob("*.safetensors"))) and COMMAND.exists(run):
        stored = COMMAND.read(run)
        if stored["method"] != identity["method"]:
            stored = {"method": stored["method"]}
        if changes := describe_changes(stored, identity):
            raise InputError(
                f"{run} holds another run: {changes}. Use another output_dir, or pass --resume_from_checkpoint true "
                "to go on from that run with the new settings."
            )
    return found
