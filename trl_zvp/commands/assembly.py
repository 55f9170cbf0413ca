"""Turn a recipe into a trainer. Rewards and data are checked before any model loads."""

import inspect
import os
from dataclasses import replace
from typing import Any

from trl import get_peft_config, get_quantization_config

from trl_zvp.data.context import context_size, require_fit
from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.templates import settle_template
from trl_zvp.errors import InputError
from trl_zvp.evaluation.benchmarks import read_held_out
from trl_zvp.grading.calls import require_columns
from trl_zvp.method.classifier import correctness_columns
from trl_zvp.recipe import Recipe
from trl_zvp.store.loading import SavedModel
from trl_zvp.task import ROLES, SETTINGS, Task, code_of
from trl_zvp.trainers import presets

TRAINERS = {
    t.method: t
    for t in (presets.ZVPTrainer, presets.MonitoredGRPOTrainer, presets.DynamicSamplingTrainer, presets.GRESOTrainer)
}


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


def held_out_options(recipe: Recipe) -> dict[str, Any]:
    """The recipe's held-out data, as arguments of `evaluate_model`. Its `benchmarks` may be `None`."""
    task = recipe.task
    source = task.eval_dataset_name or (task.dataset_name if task.dataset_test_split else None)
    return {
        "benchmarks": os.path.abspath(source) if source and os.path.exists(source) else source,
        "split": task.dataset_test_split,
        "config_name": task.dataset_config if source == task.dataset_name else None,
        "max_problems": task.max_eval_problems,
        "problem_column": task.problem_column,
        "answer_column": task.answer_column,
    }


class Assembly:
    """A recipe's rewards, data and tokenizer, which are quick to load and to find fault with."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = task, args, _ = recipe
        self.task = _code(recipe)
        self._reading: dict[str, Any] = {
            "seed": args.data_seed or 0,
            "math_answers": self.task.is_math,
            "template": task.prompt_template,
        }
        names = ("problem_column", "answer_column", "max_problems", "deduplicate")
        own: dict[str, Any] = {name: getattr(task, name) for name in names} | {"config_name": task.dataset_config}
        train = read_problems(str(task.dataset_name), split=task.dataset_train_split, **own | self._reading)
        source = held_out_options(recipe)["benchmarks"]
        if source is None and args.eval_strategy != "no":
            raise InputError("eval_strategy is set, but neither eval_dataset_name nor dataset_test_split.")
        held_out = source and self._read(source)

        self.tokenizer = self.saved.tokenizer()
        self.tokenizer.chat_template = task.chat_template or self.tokenizer.chat_template
        self._context = context_size(self.saved.config())
        as_chat = task.keep_chat_template or self.task.is_agent
        self.template = settle_template(
            task.prompt_template, self.tokenizer, self.task.is_math, task.system_prompt, as_chat
        )
        self.train_dataset = self._dataset(str(task.dataset_name), train)
        self.eval_dataset = held_out and self._dataset(source, held_out)
        own_data = {} if self.task.is_math else held_out_options(recipe)
        self.task = replace(self.task, template=self.template, held_out=own_data, data=str(task.dataset_name))

    @property
    def saved(self) -> SavedModel:
        _, args, model = self.recipe
        return SavedModel(model.model_name_or_path, model.model_revision, args.trust_remote_code)

    def _read(self, source: str) -> Problems:
        options = held_out_options(self.recipe)
        if source != options.pop("benchmarks"):
            options |= {"split": None, "config_name": None}
        deduplicate = None if self.recipe.task.eval_dataset_name else self.recipe.task.deduplicate
        return read_held_out(source, deduplicate=deduplicate, **options | self._reading)

    def _dataset(self, source: str, problems: Problems) -> Any:
        data = problems.with_template(self.template)
        for code in self.task.of_role("reward_funcs"):
            require_columns(code.value, code.name, data.column_names)
        prompts = zip(problems.rows, data["prompt"][:], strict=True)
        require_fit(source, prompts, self.tokenizer, self.recipe.args.chat_template_kwargs, self._context)
        return data

    def held_out(self, source: str) -> Any:
        """More problems for this task, as a trainer takes them."""
        return self._dataset(source, self._read(source))

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for any of the trainers."""
        _, args, model = self.recipe
        name, revision = model.model_name_or_path, model.model_revision
        arguments = {
            "model": name,
            **self.task.arguments(),
            "args": args,
            "train_dataset": self.train_dataset,
            "eval_dataset": self.eval_dataset,
            "processing_class": self.tokenizer,
        }
        options = {"revision": revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
        options = {key: value for key, value in options.items() if value is not None} | (args.model_init_kwargs or {})
        quantization = get_quantization_config(model)
        if (saved := self.saved).base:  # go on training that adapter
            options |= {"device_map": None} if args.world_size > 1 else {}
            options |= {"quantization_config": quantization} if quantization else {}
            return arguments | {"model": saved.load(trainable=True, **options)}
        if quantization and not model.use_peft:
            raise InputError("Quantised weights can't be trained. Set use_peft: true for QLoRA.")
        args.model_init_kwargs = options
        return arguments | {"peft_config": get_peft_config(model), "quantization_config": quantization}

    def trainer(self) -> presets.MonitoredGRPOTrainer:
        """The recipe's trainer, which knows its task for a later `eval`."""
        task, args, _ = self.recipe
        if task.method not in TRAINERS:
            args.advantage_rule = args.advantage_rule or task.method
        trainer = TRAINERS.get(task.method, presets.MonitoredGRPOTrainer)(**self.arguments())
        trainer.task = self.task
        return trainer
