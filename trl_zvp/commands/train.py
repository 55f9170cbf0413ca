"""`trl-zvp train`: run a recipe, and resume it after a crash."""

import logging
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path

from trl_zvp.commands.run_folder import REPLACE, clear_run, plan_run
from trl_zvp.config import LENGTH, MonitoredGRPOConfig
from trl_zvp.method.gains import Gain
from trl_zvp.publishing import hub
from trl_zvp.recipe import parse_recipe
from trl_zvp.redaction import next_command
from trl_zvp.store import files
from trl_zvp.store.files import COMMAND
from trl_zvp.store.folders import owning
from trl_zvp.store.record import RunRecord
from trl_zvp.trainers.composed import ComposedTrainer

logger = logging.getLogger(__name__)


def train(flags: Sequence[str]) -> None:
    """Train, save the model in `output_dir`, and push it if the recipe says so."""
    recipe = parse_recipe(flags)
    args, run = recipe.args, Path(recipe.args.output_dir)
    if args.push_to_hub:
        hub.require_token(args.hub_token)
    with owning(run) if args.process_index == 0 else nullcontext():
        if (plan := plan_run(recipe)) is None:
            return _leave_finished(args)
        length = RunRecord({name: getattr(args, name) for name in LENGTH})  # the trainer may change it
        with closing(plan.assembly.trainer()) as trainer:
            trainer.accelerator.wait_for_everyone()  # every process has read the folder as it was
            if plan.replaces and args.should_save:
                clear_run(run)
            _train_and_save(trainer, plan.record | length, plan.checkpoint)
    if args.should_log:
        _conclude(trainer)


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
    if not args.should_save:
        return
    run = Path(args.output_dir)
    logger.warning("%s holds this run, and it is finished. Raise max_steps or max_hours to go on. %s.", run, REPLACE)
    if args.push_to_hub:  # the upload may be what failed
        hub.push_run(run, args.hub_model_id or run.resolve().name, private=args.hub_private_repo, token=args.hub_token)
    logger.info(next_command("report", run))
