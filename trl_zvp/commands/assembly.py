"""Turn a recipe into a trainer. Rewards and data are checked before any model loads."""

import os
from typing import Any

from trl import get_peft_config, get_quantization_config

from trl_zvp.data.context import context_size, require_fit
from trl_zvp.data.problems import Problems, read_problems
from trl_zvp.data.templates import Template, settle_template
from trl_zvp.errors import InputError
from trl_zvp.evaluation.benchmarks import read_held_out
from trl_zvp.evaluation.rewards import RewardModel, Rewards
from trl_zvp.grading.calls import require_columns
from trl_zvp.recipe import Recipe
from trl_zvp.store.loading import load_config, load_model, load_tokenizer
from trl_zvp.store.saved_models import adapter_base, require_model
from trl_zvp.trainers import presets

TRAINERS = {
    t.method: t
    for t in (presets.ZVPTrainer, presets.MonitoredGRPOTrainer, presets.DynamicSamplingTrainer, presets.GRESOTrainer)
}


def reward_options(recipe: Recipe) -> dict[str, Any]:
    """The recipe's rewards, as arguments of `evaluate_model`."""
    options = {name: getattr(recipe.task, name) for name in ("reward_funcs", "reward_model_name_or_path")}
    return options | {
        n: getattr(recipe.args, n) for n in ("reward_weights", "zvp_correctness_reward", "zvp_reward_threshold")
    }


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
        self.recipe = task, args, model = recipe
        self.rewards = Rewards.load(**reward_options(recipe))
        self._reading: dict[str, Any] = {
            "seed": args.data_seed or 0,
            "math_answers": self.rewards.is_math,
            "template": task.prompt_template,
        }
        names = ("problem_column", "answer_column", "max_problems", "deduplicate")
        own: dict[str, Any] = {name: getattr(task, name) for name in names} | {"config_name": task.dataset_config}
        train = read_problems(str(task.dataset_name), split=task.dataset_train_split, **own | self._reading)
        source = held_out_options(recipe)["benchmarks"]
        if source is None and args.eval_strategy != "no":
            raise InputError("eval_strategy is set, but neither eval_dataset_name nor dataset_test_split.")
        held_out = source and self._read(source)

        name, revision = model.model_name_or_path, model.model_revision
        require_model(name, revision)
        self.tokenizer = load_tokenizer(name, revision, args.trust_remote_code)
        self.tokenizer.chat_template = task.chat_template or self.tokenizer.chat_template
        self._context = context_size(load_config(name, revision, args.trust_remote_code))
        self.template: Template = settle_template(
            task.prompt_template, self.tokenizer, self.rewards.is_math, task.system_prompt, task.keep_chat_template
        )
        self.train_dataset = self._dataset(str(task.dataset_name), train)
        self.eval_dataset = held_out and self._dataset(source, held_out)

    def _read(self, source: str) -> Problems:
        options = held_out_options(self.recipe)
        if source != options.pop("benchmarks"):
            options |= {"split": None, "config_name": None}
        deduplicate = None if self.recipe.task.eval_dataset_name else self.recipe.task.deduplicate
        return read_held_out(source, deduplicate=deduplicate, **options | self._reading)

    def _dataset(self, source: str, problems: Problems) -> Any:
        data = problems.with_template(self.template)
        for function, name in zip(self.rewards.functions, self.rewards.names, strict=True):
            require_columns(function, name, data.column_names)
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
            "reward_funcs": [f.name if isinstance(f, RewardModel) else f for f in self.rewards.functions],
            "args": args,
            "train_dataset": self.train_dataset,
            "eval_dataset": self.eval_dataset,
            "processing_class": self.tokenizer,
        }
        options = {"revision": revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
        options = {key: value for key, value in options.items() if value is not None} | (args.model_init_kwargs or {})
        quantization = get_quantization_config(model)
        if adapter_base(name, revision):  # go on training that adapter
            options = {"trust_remote_code": args.trust_remote_code} | options
            options |= {"device_map": None} if args.world_size > 1 else {}
            options |= {"quantization_config": quantization} if quantization else {}
            return arguments | {"model": load_model(name, trainable=True, **options)}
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
        trainer.prompt_template = self.template
        data = {} if self.rewards.is_math else held_out_options(self.recipe)
        trainer.task = {
            "rewards": reward_options(self.recipe),
            "folder": os.getcwd(),
            "from_recipe": True,
            "data": data,
        }
        return trainer
