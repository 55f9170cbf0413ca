"""`trl-zvp eval --config`: evaluate on the task of a recipe."""

from typing import Any

from trl import get_quantization_config

from trl_zvp.commands.assembly import held_out_options, reward_options
from trl_zvp.errors import InputError
from trl_zvp.evaluation.evaluate import evaluate_model
from trl_zvp.evaluation.results import print_results
from trl_zvp.evaluation.rewards import Rewards
from trl_zvp.recipe import parse_recipe


def evaluate(config: str | None = None, **options: Any) -> None:
    """`options` are those of `evaluate_model`, and override the recipe's."""
    if config:
        options = _from_recipe(config, options) | options
    if "model_name_or_path" not in options:
        raise InputError("Give --model_name_or_path, or a recipe with --config.")
    print_results(evaluate_model(**options))


def _from_recipe(config: str, given: dict[str, Any]) -> dict[str, Any]:
    model_flag = ["--model_name_or_path", given["model_name_or_path"]] if "model_name_or_path" in given else []
    recipe = task, args, model = parse_recipe(["--config", config, *model_flag], "trl-zvp eval", training=False)
    options = held_out_options(recipe) | ({} if "reward_funcs" in given else reward_options(recipe))
    if "benchmarks" in given:
        options |= {"split": None, "config_name": None, "max_problems": None}
    elif options["benchmarks"] is None:
        if not Rewards.load(**reward_options(recipe)).is_math:
            raise InputError(f"{config} has no held-out data. Set eval_dataset_name, or give --benchmarks.")
        del options["benchmarks"]
    options |= {
        name: getattr(task, name)
        for name in ("prompt_template", "system_prompt", "keep_chat_template", "chat_template")
    }
    options |= {
        name: getattr(args, name) for name in ("chat_template_kwargs", "max_completion_length", "trust_remote_code")
    }
    if not model_flag:
        options |= {"model_name_or_path": model.model_name_or_path, "model_revision": model.model_revision}
        # Beside the run's own evaluation, and not in the starting model's folder.
        options["output_dir"] = f"{args.output_dir or 'runs'}/eval-start"
        options["load_in_4bit"] = (quantization := get_quantization_config(model)) and quantization.to_dict()
    return options
