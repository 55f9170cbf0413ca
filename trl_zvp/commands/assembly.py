"""Turn a recipe into a trainer. Rewards and data are checked before any model loads."""

import inspect
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from trl import get_peft_config, get_quantization_config

from trl_zvp.choices import METHODS
from trl_zvp.data.columns import Column, worked_responses
from trl_zvp.data.context import context_size, require_fit
from trl_zvp.data.escapes import refuse_damage
from trl_zvp.data.overlap import held_out_split
from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.templates import settle_template
from trl_zvp.errors import InputError
from trl_zvp.evaluation.benchmarks import read_held_out
from trl_zvp.evaluation.config import LAYOUT
from trl_zvp.grading.calls import require_columns
from trl_zvp.method.classifier import correctness_columns
from trl_zvp.recipe import ModelArguments, Recipe, TaskArguments
from trl_zvp.store.loading import SavedModel
from trl_zvp.store.record import RunRecord
from trl_zvp.store.saved_models import require_model, weights_digest
from trl_zvp.store.upgrades import RECIPE_VERSION
from trl_zvp.task import ROLES, SETTINGS, Task, code_of
from trl_zvp.trainers.composed import ComposedTrainer

logger = logging.getLogger(__name__)

# A recipe's name for each, and PEFT's.
_ADAPTER_SETTINGS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_PART_OF_ADAPTER = re.compile(r"\.(?:base_layer|lora_|original_module|modules_to_save)")
# These change no training, or only through the data, whose digest is compared.
_NOT_COMPARED = (
    *("eval_dataset_name", "dataset_test_split", "max_eval_problems", "overwrite", "pass_rates"),
    *("held_out_problems", "train_on_held_out", "damaged_latex", "options_count_from"),
)


def task_options(recipe: Recipe) -> dict[str, Any]:
    """The recipe's code and its settings, as arguments of `evaluate_model`."""
    code = {role: getattr(recipe.task, role) or [] for role in ROLES}
    return code | {name: getattr(recipe.args, name) for name in SETTINGS}


def _code(recipe: Recipe) -> Task:
    """The task as far as it needs no model and no data."""
    options = task_options(recipe)
    task = Task(code_of(**{role: options.pop(role) for role in ROLES}), options, from_recipe=True)
    names, environment = task.reward_names, task.arguments()["environment_factory"]
    if len(weights := options["reward_weights"] or names) != len(names):
        raise InputError(f"There are {len(weights)} reward_weights for the reward_funcs {names}.")
    is_factory = environment and not inspect.isclass(environment)  # TRL will look at what it makes
    if not (names or is_factory or hasattr(environment, "get_reward")):
        raise InputError("Nothing gives a reward. Set reward_funcs, or give the environment a get_reward method.")
    if not environment:  # TRL names an environment's reward
        correctness_columns(names, options["zvp_correctness_reward"])
    return task


def layout_options(task: TaskArguments) -> dict[str, Any]:
    """How the recipe's sources are read, for training and for scoring alike."""
    return {name: getattr(task, name) for name in LAYOUT}


def held_out_options(recipe: Recipe) -> dict[str, Any]:
    """The recipe's held-out data, as arguments of `evaluate_model`. Its `benchmarks` may be `None`."""
    task, source = recipe.task, recipe.task.held_out_source
    split = task.dataset_test_split
    if task.held_out_problems:
        split = held_out_split(task.dataset_train_split, task.held_out_problems)
    return {
        "benchmarks": os.path.abspath(source) if source and os.path.exists(source) else source,
        "split": split,
        "config_name": task.dataset_config if source == task.dataset_name else None,
        "max_problems": task.max_eval_problems,
        **layout_options(task),
    }


def _require_same_adapter(settings: ModelArguments, adapter: PeftModel) -> None:
    """An adapter that is trained further keeps its shape, so the recipe may ask for no other."""
    clashes = ["use_peft is false"] if "use_peft" in settings.given and not settings.use_peft else []
    for name in sorted(settings.given.intersection(_ADAPTER_SETTINGS)):
        wanted, found = getattr(settings, name), getattr(adapter.active_peft_config, _ADAPTER_SETTINGS[name], None)
        if wanted == "all-linear":  # PEFT stores the layers' names in its place
            is_same = not _has_plain_linear_layers(adapter)
        elif isinstance(wanted, list):
            is_same = set(wanted) == set(found or ())
        else:
            is_same = wanted in (None, found)
        if not is_same:
            clashes.append(f"{name} is {wanted!r} where the adapter has {found!r}")
    if clashes:
        raise InputError(
            f"{settings.model_name_or_path} is an adapter, which is trained further as it is, but "
            f"{'; '.join(clashes)}. Remove that from the recipe, or merge the adapter with `trl-zvp export` and start "
            "from the result."
        )


def _has_plain_linear_layers(adapter: PeftModel) -> bool:
    """Whether a linear layer other than the head has no adapter."""
    head = adapter.get_output_embeddings()
    return any(
        isinstance(module, torch.nn.Linear) and module is not head and not _PART_OF_ADAPTER.search(name)
        for name, module in adapter.named_modules()
    )


class Assembly:
    """A recipe's rewards, data and tokenizer, which are quick to load and to find fault with.

    The recipe's held-out problems are left out of the training data, and so are those of the `benchmarks`.
    """

    def __init__(self, recipe: Recipe, benchmarks: Sequence[str] = ()) -> None:
        self.recipe = task, args, _ = recipe
        task.recipe_version = task.recipe_version or RECIPE_VERSION
        self.task = _code(recipe)
        own = held_out_options(recipe)
        source = own["benchmarks"]
        if source is None and args.eval_strategy != "no":
            raise InputError(
                "eval_strategy is set, but none of eval_dataset_name, dataset_test_split and held_out_problems."
            )
        self._held_out = {name: self._read_held_out(name) for name in filter(None, [source, *benchmarks])}
        train = self._read_training()

        has_images = any(problems.has_images for problems in (train, *self._held_out.values()))
        self.processing_class, self.tokenizer = self.saved.processing_class(has_images, task.chat_template)
        self._context = context_size(self.saved.config())
        self.template = settle_template(
            task.prompt_template,
            self.tokenizer,
            self.task.is_math,
            task.system_prompt,
            as_chat=task.keep_chat_template or self.task.is_agent or has_images,
            chat_template=task.chat_template if task.recipe_version > 1 else None,
        )
        self.train_dataset = self._dataset(str(task.dataset_name), train)
        self.eval_dataset = self.held_out(source) if source else None
        if args.sft_column:
            responses = worked_responses(self.train_dataset, args.sft_column)
            if task.damaged_latex != "keep":
                refuse_damage("The training data", [Column(args.sft_column, responses)])
        # `eval` scores a run on mathematics by the paper's benchmarks, unless it has held out its own problems.
        own = own if task.held_out_problems or not self.task.is_math else {}
        self.task = replace(self.task, template=self.template, held_out=own, data=str(task.dataset_name))
        if task.held_out_problems and not (task.train_on_held_out or task.environment_factory):
            self.task = replace(self.task, lowest_trained_key=min(train.keys))

    @property
    def saved(self) -> SavedModel:
        _, args, model = self.recipe
        return SavedModel(model.model_name_or_path, model.model_revision, args.trust_remote_code)

    def _reading(self) -> dict[str, Any]:
        task, args, _ = self.recipe
        return layout_options(task) | {
            "seed": args.data_seed or 0,
            "math_answers": self.task.is_math,
            "template": task.prompt_template,
            "whole_rows": bool(task.environment_factory),
        }

    def _read_held_out(self, source: str) -> Problems:
        task, options = self.recipe.task, held_out_options(self.recipe)
        if source != options.pop("benchmarks"):
            options |= {"split": None, "config_name": None}
        deduplicate = None if task.eval_dataset_name else task.deduplicate
        return read_held_out(source, deduplicate=deduplicate, **options | self._reading())

    def _read_training(self) -> Problems:
        task = self.recipe.task
        held_out = {key for problems in self._held_out.values() for key in problems.keys}
        problems = read_problems(
            str(task.dataset_name),
            split=task.dataset_train_split,
            config_name=task.dataset_config,
            max_problems=task.max_problems,
            deduplicate=task.deduplicate,
            without=() if task.train_on_held_out or task.recipe_version == 1 else held_out,
            **self._reading(),
        )
        if problems.left_out:
            message = "%s: training on %d rows, and leaving out %d whose problems are held out."
            logger.info(message, task.dataset_name, len(problems.rows), problems.left_out)
        return problems

    def _dataset(self, source: str, problems: Problems) -> Dataset:
        data = problems.with_template(self.template)
        for code in self.task.of_role("reward_funcs"):
            require_columns(code.value, code.name, data.column_names)
        prompts = zip(problems.rows, data["prompt"][:], strict=True)
        require_fit(source, prompts, self.tokenizer, self.recipe.args.chat_template_kwargs, self._context)
        return data

    def held_out(self, source: str) -> Dataset:
        """Held-out problems for this task, as a trainer takes them."""
        return self._dataset(source, self._held_out.get(source) or self._read_held_out(source))

    def record(self) -> RunRecord:
        """Call this before the trainer is built, which changes some of the settings."""
        task, args, model = self.recipe
        method, name = METHODS[task.method].with_settings(args), model.model_name_or_path
        settings = asdict(task) | asdict(model) | args.defining_settings(method)
        commit = require_model(name, model.model_revision).parent.name  # that is its folder in the Hub's cache
        record = self.task.training_record(settings, method, self.train_dataset, weights_digest(name) or commit)
        return record.without(*_NOT_COMPARED)

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for any of the trainers."""
        task, args, model = self.recipe
        name, revision = model.model_name_or_path, model.model_revision
        arguments = {
            "model": name,
            **self.task.arguments(),
            "args": args,
            "train_dataset": self.train_dataset,
            "eval_dataset": self.eval_dataset,
            "processing_class": self.processing_class,
        }
        options = {"revision": revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
        options = {key: value for key, value in options.items() if value is not None} | (args.model_init_kwargs or {})
        quantization = get_quantization_config(model)
        if (saved := self.saved).base:  # go on training that adapter
            options |= {"device_map": None} if args.world_size > 1 else {}
            options |= {"quantization_config": quantization} if quantization else {}
            adapter = saved.load(trainable=True, **options)
            if task.recipe_version != 1:
                _require_same_adapter(model, adapter)
            return arguments | {"model": adapter}
        unused = sorted(model.given.intersection(_ADAPTER_SETTINGS))
        if unused and "use_peft" not in model.given and task.recipe_version != 1:
            raise InputError(f"{', '.join(unused)} can't apply without an adapter. Set use_peft to true or to false.")
        if quantization and not model.use_peft:
            raise InputError("Quantised weights can't be trained. Set use_peft: true for QLoRA.")
        args.model_init_kwargs = options
        return arguments | {"peft_config": get_peft_config(model), "quantization_config": quantization}

    def trainer(self) -> ComposedTrainer:
        """The recipe's trainer, which knows its task for a later `eval`."""
        task, args, _ = self.recipe
        args.__dict__.update(METHODS[task.method].with_settings(args)._asdict())
        trainer = ComposedTrainer(**self.arguments())
        trainer.task = self.task
        return trainer
