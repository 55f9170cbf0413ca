"""`trl-zvp eval`, which also takes the task as `train` does."""

from collections.abc import Sequence
from typing import Any

from trl import get_quantization_config

from trl_zvp.commands.assembly import held_out_options, task_options
from trl_zvp.errors import InputError
from trl_zvp.evaluation.config import EvalConfig
from trl_zvp.evaluation.evaluate import evaluate_model
from trl_zvp.evaluation.results import print_results
from trl_zvp.evaluation.trained_task import paired_sampling
from trl_zvp.recipe import parse_recipe
from trl_zvp.redaction import next_command
from trl_zvp.store.files import SETUP, Record
from trl_zvp.store.sample_log import START_FOLDER
from trl_zvp.store.sampling import Sampling
from trl_zvp.task import JUDGING, REWARDS, Task, code_of


def evaluate(config: str | None = None, flags: Sequence[str] = (), **options: Any) -> None:
    """`options` are those of `evaluate_model`. They override the recipe, which is `config` with `train`'s `flags`."""
    if config or flags:
        recipe = _from_recipe(config, flags, options)
        options = recipe | options | {name: recipe[name] for name in recipe.keys() & {"sampling"}}
    if "model_name_or_path" not in options:
        raise InputError("Give --model_name_or_path, or a recipe with --config.")
    print_results(evaluate_model(**options))
    folder = EvalConfig(**options).folder
    is_in_run = SETUP.exists(folder.parent)
    if config and folder.name == START_FOLDER and not is_in_run:  # a starting model's score waits for a run
        print("\n" + next_command("train", "--config", config, *flags))
    else:
        print("\n" + next_command("report", folder.parent if is_in_run else folder))


def _from_recipe(config: str | None, flags: Sequence[str], given: dict[str, Any]) -> dict[str, Any]:
    # These decide what the rest of the recipe means.
    overrides: Record = {name: given[name] for name in ("model_name_or_path", "reward_funcs") if name in given}
    if "split" in given:
        overrides["dataset_test_split"] = given["split"]
    flags = [*(["--config", config] if config else []), *flags]
    recipe = task, args, model = parse_recipe(flags, "trl-zvp eval", overrides, training=False)
    options = held_out_options(recipe)
    if "benchmarks" in given:
        options |= {"split": None, "config_name": None, "max_problems": None}
    elif options["benchmarks"] is None:
        if not config or not Task(code_of(reward_funcs=task.reward_funcs)).is_math:
            raise InputError(
                f"{task.dataset_name} is the training data, and there is no held-out data. Set eval_dataset_name or "
                "dataset_test_split, or give --benchmarks."
            )
        del options["benchmarks"]
    if not config:  # what no flag names is the run's own
        return options | {"chat_template": task.chat_template, "chat_template_kwargs": args.chat_template_kwargs}
    replaced = (*REWARDS, *JUDGING) if "reward_funcs" in given else ()
    options |= {name: value for name, value in task_options(recipe).items() if name not in replaced}
    for name in ("prompt_template", "system_prompt", "keep_chat_template", "chat_template"):
        options[name] = getattr(task, name)
    options["trust_remote_code"] = args.trust_remote_code
    if "model_name_or_path" not in given:
        options |= {"model_name_or_path": model.model_name_or_path, "model_revision": model.model_revision}
        # Beside the run's own evaluation, and not in the starting model's folder.
        options["output_dir"] = f"{args.output_dir or 'runs'}/{START_FOLDER}"
        options["load_in_4bit"] = (quantization := get_quantization_config(model)) and quantization.to_dict()
    if given.get("sampling") == "training":
        options["sampling"] = Sampling.of(vars(args))
    elif "sampling" in given or not paired_sampling(EvalConfig(**options | given).folder):
        options["max_completion_length"] = args.max_completion_length
    return options
