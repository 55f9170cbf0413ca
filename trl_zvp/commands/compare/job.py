"""What a worker does for a comparison: check the task and score the starting model, or train and score one run."""

import itertools
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from trl_zvp import defaults
from trl_zvp.callbacks.alarms import Alarms
from trl_zvp.callbacks.budget import Budget
from trl_zvp.choices import Method
from trl_zvp.commands.compare.factory import BuiltTrainer, Settings, TrainerFactory
from trl_zvp.commands.compare.length import RunLength
from trl_zvp.commands.compare.scoring import SCORING_SETTINGS, score
from trl_zvp.config import MonitoredGRPOConfig
from trl_zvp.data.overlap import data_digest
from trl_zvp.errors import InputError
from trl_zvp.report.verdicts import RunScore
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.files import ROLLOUT_STATE, SCORE
from trl_zvp.store.record import RunRecord
from trl_zvp.store.upgrades import RECIPE_VERSION
from trl_zvp.trainers.checks import require_fitting_data
from trl_zvp.trainers.composed import ComposedTrainer

GRPO: Settings = dict(Method()._asdict())


class Baseline(NamedTuple):
    """What the user's own trainer shows of a comparison."""

    record: RunRecord
    length: RunLength
    stored_defaults: Settings
    uses_vllm_server: bool
    has_supervised_stage: bool
    load_seconds: float
    sampling_seconds: float  # for the responses of one update, or 0 where the start was scored before


class RunSpec(NamedTuple):
    """A trial is scored but not saved. A `deadline`, by `time.monotonic`, replaces the size of `length`."""

    label: str
    settings: Settings
    seed: int
    length: RunLength
    is_trial: bool = False
    deadline: float | None = None


def start(
    factory: TrainerFactory, methods: Mapping[str, Settings], length: RunLength, folder: Path, stored: RunRecord | None
) -> Baseline:
    """Refuse bad input, and any change from the `stored` record. Score the starting model unless that is done."""
    if stored is not None:
        factory = replace(factory, stored_defaults=_stored_defaults(factory, folder, stored))
    if factory.build_trainer is None:  # before the trainer, since a new config resets accelerate's state
        factory.check(methods)
    began = time.monotonic()
    built = factory.build(GRPO, 0, folder, with_record=True)
    load_seconds = time.monotonic() - began
    with closing(built.trainer) as trainer:
        args = trainer.args
        if factory.build_trainer is not None:
            factory.check(methods, args)
        for label, settings in methods.items():
            if args.use_vllm and (names := sorted(SCORING_SETTINGS & settings.keys())):
                raise InputError(f"The method {label} sets {names[0]}, so with vLLM it can't be scored as others are.")
        length = length.settled(trainer)
        record = _record(built, methods, length)
        if stored is not None:
            if changes := "; ".join(stored.differences(record).values()):
                raise InputError(f"output_dir holds another comparison: {changes}. Use another one.")
            record = stored | record
        sampling_seconds = 0.0
        if not SCORE.exists(folder):
            require_fitting_data(trainer, "train_dataset", trainer.train_dataset)
            start_score = score(built, 0)
            sampling_seconds = _time_sampling(trainer)
            SCORE.write(folder, start_score)
        length.apply(trainer)  # it may not pay for one update
    return Baseline(
        record=record,
        length=length,
        stored_defaults=factory.stored_defaults,
        uses_vllm_server=args.use_vllm and args.vllm_mode == "server",
        has_supervised_stage=trainer.has_supervised_stage,
        load_seconds=load_seconds,
        sampling_seconds=sampling_seconds,
    )


def _time_sampling(trainer: ComposedTrainer) -> float:
    """A reward that fails on the training data does so here, before any run."""
    args, began = trainer.args, time.monotonic()
    prompts = min(args.generation_batch_size // trainer.num_generations, 8)
    responses = trainer.sample_groups(list(itertools.islice(trainer.train_dataset, prompts))).lengths.numel()
    in_an_update = args.train_batch_size * args.gradient_accumulation_steps / args.num_iterations
    return (time.monotonic() - began) * in_an_update / responses


def _stored_defaults(factory: TrainerFactory, folder: Path, stored: RunRecord) -> Settings:
    """Nothing where the defaults are still the same, since some of them follow a method's own settings."""
    reading: Settings = {}
    if factory.build_trainer is None:
        task, args, _ = factory.recipe(GRPO)
        version = stored.settings["recipe_version"]
        if task.recipe_version is None and version != RECIPE_VERSION:
            reading["recipe_version"] = version
    else:
        with closing(factory.build(GRPO, 0, folder).trainer) as trainer:
            args = trainer.args
    kept = defaults.stored_defaults(args, stored.settings)
    if all(getattr(args, name) == value for name, value in kept.items()):
        return reading
    return reading | kept


def _record(built: BuiltTrainer, methods: Mapping[str, Settings], length: RunLength) -> RunRecord:
    args, rules = built.trainer.args, {}
    # GRPO's own record leaves out what only another method reads.
    settings = {name: value for name, value in vars(args).items() if name.startswith(("zvp_", "greso_", "fill_"))}
    settings |= {"budget": [length.kind, length.size], "num_generations_eval": built.trainer.num_generations_eval}
    for label, own in methods.items():
        rule = own["advantage_rule"]
        settings[f"the method {label}"] = own
        rules[f"the rule of {label}"] = [rule if callable(rule) else Method(str(rule)).rule]
    inputs = {"the held-out data": [data_digest(data) for data in built.held_out.values()]}
    return built.record | RunRecord(settings, inputs) | RunRecord.of_code(rules)


def run(factory: TrainerFactory, spec: RunSpec, folder: Path) -> RunScore:
    """Train one method on one seed, from its last checkpoint if it has one, then save and score it."""
    built = factory.build(spec.settings | {"run_name": folder.name}, spec.seed, folder)
    with closing(built.trainer) as trainer:
        args, reward_weights = trainer.args, trainer.reward_weights.clone()
        checkpoint = last_whole_checkpoint(folder, weights_only=args.save_only_model)
        spec.length.apply(trainer, spec.is_trial)
        if spec.is_trial:
            args.save_strategy, args.eval_strategy = SaveStrategy.NO, IntervalStrategy.NO
            args.keep_best = args.load_best_model_at_end = args.eval_on_start = False
            trainer.eval_dataset = None  # a supervised stage would score it twice
            trainer.add_callback(watch := _TrialWatch(trainer.alarms, trainer.budget))
        if spec.deadline is not None:
            seconds_trained = ROLLOUT_STATE.read(checkpoint)["seconds"] if checkpoint else 0.0
            args.max_hours = (seconds_trained + max(spec.deadline - time.monotonic(), 1)) / 3600
            args.save_strategy, args.save_steps = SaveStrategy.STEPS, 0.1
            args.save_total_limit = args.save_total_limit or 2
        trainer.train(str(checkpoint) if checkpoint else None)
        if not spec.is_trial:
            trainer.save_model()

        flags = []
        if not spec.length.is_spent(trainer):
            flags.append("stopped before its budget was spent")
        if args.load_best_model_at_end:
            flags.append("loaded its best checkpoint, which the held-out problems chose")
        result = RunScore(label=spec.label, seed=spec.seed, alarms=list(trainer.alarms.fired), flags=flags)
        result["seconds"], result["updates"] = trainer.budget.update_seconds, trainer.state.global_step
        result["rollouts"], result["generated_tokens"] = trainer.rollouts, trainer.generated_tokens
        if spec.is_trial:
            result["sft_seconds"] = watch.sft_seconds
        trainer.reward_weights = reward_weights  # a callback may have changed them
        if SCORING_SETTINGS & spec.settings.keys():
            trainer.optimizer = None  # its memory is needed for a second model
            built = factory.build(GRPO, spec.seed, folder)
            built.trainer.sample_from(trainer.model)
            built.trainer.state = trainer.state
        return result | score(built, spec.seed)


class _TrialWatch(TrainerCallback):
    """Notes the time that went before RL began, and stops a trial once its reward has clearly fallen."""

    def __init__(self, alarms: Alarms, budget: Budget) -> None:
        self._alarms, self._budget = alarms, budget

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.sft_seconds = self._budget.update_seconds

    def on_step_end(self, args: MonitoredGRPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_training_stop |= "fell" in self._alarms.fired
