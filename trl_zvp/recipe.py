"""The settings of a task and its training, from a YAML file and flags."""

import argparse
import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast, get_type_hints

import torch
from trl import ModelConfig, TrlParser

from trl_zvp import recipe_keys
from trl_zvp.choices import METHODS
from trl_zvp.config import GRESOConfig, ZVPConfig, setting
from trl_zvp.data.templates import resolve_template
from trl_zvp.errors import InputError, require_choice, require_count
from trl_zvp.precision import emulates_bf16, in_place_of_bf16
from trl_zvp.recipe_file import read_config
from trl_zvp.store.files import Record
from trl_zvp.store.loading import SavedModel
from trl_zvp.store.upgrades import RECIPE_VERSION

logger = logging.getLogger(__name__)


@dataclass
class TaskArguments:
    """The method, the data and the rewards."""

    method: str = setting("zvp", f"One of {', '.join(METHODS)}. ds is dynamic sampling.")
    dataset_name: str | None = setting(None, "A file, a saved data set, a Hub id, or a short name such as 'math'.")
    dataset_config: str | None = setting(None, "Configuration of a Hub data set.")
    dataset_train_split: str | None = setting(None, "Unset: 'train', or the only split.")
    eval_dataset_name: str | None = setting(None, "Problems for Acc@k and Pass@k during training.")
    dataset_test_split: str | None = setting(None, "Split of eval_dataset_name, or else of dataset_name.")
    problem_column: str | None = setting(None, "Unset: found by its name.")
    answer_column: str | None = setting(None, "Unset: found by its name. 'a.b' is a nested field.")
    prompt_template: str = setting(
        "auto", "'chat', 'user', 'base', 'raw', or a text with {problem} or other columns. 'auto' suits the model."
    )
    max_problems: int | None = setting(None, "Use a random subset of this size, drawn with data_seed (unset: 0).")
    max_eval_problems: int | None = setting(None, "The same for the evaluation set.")
    deduplicate: bool | None = setting(None, "Drop repeated problems. Unset: only for the original DAPO set.")
    reward_funcs: list[str] = field(
        default_factory=lambda: ["math_reward"],
        metadata={
            "help": "Each 'math_reward', 'module.function' or 'file.py:function'; a factory with '(name=value)'."
        },
    )
    reward_model_name_or_path: str | None = setting(None, "A sequence classifier, as one more reward after those.")
    system_prompt: str | None = setting(None, "A system message before each prompt.")
    keep_chat_template: bool = setting(False, "Send a text template as a user's message, through the chat template.")
    chat_template: str | None = setting(None, "Jinja that replaces the tokenizer's chat template.")
    overwrite: bool = setting(False, "Replace a finished run, or another run, in output_dir.")
    pass_rates: str | None = setting(None, "For the probe: a JSONL file to write, with each problem's pass rate.")
    tools: list[str] | None = setting(None, "Functions that the model may call, each 'file.py:function'.")
    environment_factory: str | None = setting(None, "An environment's class, as 'file.py:Class'.")
    held_out_problems: int = setting(0, "Without other held-out data: take so many problems out of dataset_name.")
    train_on_held_out: bool = setting(False, "Keep the training problems that the held-out data holds too.")
    damaged_latex: str | None = setting(None, "'mend' or 'keep' LaTeX whose backslash was read as an escape.")
    options_count_from: int | None = setting(None, "0 or 1, where an answer is the place of the right option.")
    recipe_version: int | None = setting(
        None,
        f"Unset: that of the run which is resumed, or else {RECIPE_VERSION}. 1 reads data as the first releases did.",
    )

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        if not self.dataset_name:
            raise InputError("dataset_name is missing. Give it in the config file, or as --dataset_name.")
        if self.prompt_template != "auto":
            resolve_template(self.prompt_template)
        if self.max_eval_problems is not None:
            require_count("max_eval_problems", self.max_eval_problems)
        require_count("held_out_problems", self.held_out_problems, low=0)
        require_choice("recipe_version", self.recipe_version, (None, 1, RECIPE_VERSION))
        if self.held_out_problems and (self.eval_dataset_name or self.dataset_test_split):
            raise InputError("The recipe names held-out data, and sets held_out_problems too. Set that to 0.")

    @property
    def held_out_source(self) -> str | None:
        """Where the held-out problems come from, if there are any."""
        if self.dataset_test_split or self.held_out_problems:
            return self.eval_dataset_name or self.dataset_name
        return self.eval_dataset_name


@dataclass
class RunConfig(ZVPConfig, GRESOConfig):
    """Every method's settings, so that one file runs under any `--method`."""


class ModelArguments(ModelConfig):
    """`given` names the settings that the recipe or a flag wrote out, even with their default values."""

    given: frozenset[str] = frozenset()


class Recipe(NamedTuple):
    task: TaskArguments
    args: RunConfig
    model: ModelArguments


_PARTS = (TaskArguments, RunConfig, ModelConfig)


def parse_recipe(
    argv: Sequence[str],
    prog: str = "trl-zvp train",
    overrides: Mapping[str, object] | None = None,
    training: bool = True,
) -> Recipe:
    """Read `--config FILE`, the flags that override it, and `overrides` on top. Every bad key is reported at once.

    Without `training`, nothing is asked of the hardware, and no device is touched.
    """
    finder = argparse.ArgumentParser(prog=prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", metavar="FILE.yaml", help="Settings by the names below. Flags override them.")
    found, flags = finder.parse_known_args(argv)
    values, faults = read_config(Path(found.config)) if found.config else {}, []
    environment = values.pop("env", {})
    if not isinstance(environment, dict):
        faults.append("env must hold lines of the form `NAME: value`. Give it some, or delete the line.")
    values, overrides = (recipe_keys.translate(each, _hints(), faults) for each in (values, overrides or {}))
    parsed, flagged = _parse_flags(flags, values, prog, faults)
    settings: Record = parsed | overrides
    given = frozenset({*values, *flagged, *overrides})
    if (settings["reward_model_name_or_path"] or settings["environment_factory"]) and "reward_funcs" not in given:
        settings["reward_funcs"] = []
    settings["reward_funcs"] = recipe_keys.translate_rewards(settings["reward_funcs"], faults)
    if not settings["model_name_or_path"]:
        faults.append("model_name_or_path is missing. Give it in the config file, or as --model_name_or_path.")
    if faults:
        heading = [f"{found.config or 'The command'} has {len(faults)} faults:"] if len(faults) > 1 else []
        raise InputError("\n  ".join(heading + faults))
    os.environ.update({name: str(value) for name, value in environment.items()})
    insists_on_bf16 = "bf16" in flagged and settings["bf16"] and torch.accelerator.is_available()
    if training and not settings["use_cpu"] and not insists_on_bf16:
        settings |= _precision_for_device(settings)
    task, args, model = ({f.name: settings[f.name] for f in fields(kind) if f.init} for kind in _PARTS)
    try:
        config = RunConfig(**args) if training else cast(RunConfig, SimpleNamespace(**args))
        recipe = Recipe(TaskArguments(**task), config, ModelArguments(**model))
    except (TypeError, ValueError) as error:  # TRL's and the Trainer's own checks
        raise InputError(str(error)) from error
    recipe.model.given = given
    return recipe


@functools.cache
def _hints() -> dict[str, object]:
    """The type of every setting."""
    hints: dict[str, object] = {}
    for kind in _PARTS:
        hints |= {name: hint for name, hint in get_type_hints(kind).items() if name in kind.__dataclass_fields__}
    return hints


def _parse_flags(flags: list[str], values: Record, prog: str, faults: list[str]) -> tuple[Record, set[str]]:
    """Every setting, with the flags on top of the file's `values`, and the names that the flags gave."""
    parser = TrlParser(_PARTS, prog=prog, usage=f"{prog} [--config FILE.yaml] [--SETTING VALUE ...]")
    parser.set_defaults_with_config(**values)
    flags = [_renamed(flag) for flag in flags]
    parsed, rest = parser.parse_known_args(flags)
    unknown = [flag.lstrip("-").partition("=")[0] for flag in rest if flag.startswith("--")] or rest
    faults += [recipe_keys.unknown(name, vars(parsed)) for name in unknown]
    blank = argparse.Namespace(**dict.fromkeys(vars(parsed), ...))  # argparse gives no default to a name that exists
    parser.parse_known_args(flags, blank)
    return vars(parsed), {name for name, value in vars(blank).items() if value is not ...}


def as_settings(argv: Sequence[str]) -> dict[str, Any]:
    """The settings that a file and its flags give, as a YAML file would hold them."""
    recipe = parse_recipe(argv, training=False)
    given = {name: value for part in recipe for name, value in vars(part).items() if name in recipe.model.given}
    environment = read_config(Path(argv[1])).get("env") if argv[0] == "--config" else None
    return json.loads(json.dumps(given)) | ({"env": environment} if environment else {})


def _precision_for_device(settings: dict[str, Any]) -> dict[str, object]:
    """The settings that replace bf16 where this machine has no hardware for it."""
    has_gpu = torch.accelerator.is_available()
    if not has_gpu and settings["bf16"]:
        logger.warning("torch finds no GPU, so this recipe runs on the CPU, in float32 in place of bf16.")
        dtype = "float32"
    elif not emulates_bf16():
        return {}
    else:
        saved = SavedModel(settings["model_name_or_path"], settings["model_revision"], settings["trust_remote_code"])
        dtype = in_place_of_bf16(saved.config())
    changes: dict[str, object] = {}
    if settings["bf16"] or (settings["bf16"] is None and not settings["fp16"]):  # TRL's default is bf16
        changes = {"bf16": False, "fp16": settings["fp16"] or dtype == "float16"}
    if settings["dtype"] in ("bfloat16", "auto"):  # TRL computes 4-bit layers in this type too
        changes["dtype"] = dtype
    loading = settings["model_init_kwargs"]
    if isinstance(loading, dict) and loading.get("dtype") in ("bfloat16", "auto"):
        changes["model_init_kwargs"] = loading | {"dtype": dtype}
    if changes and has_gpu:
        logger.info("This GPU has no bf16 hardware, so the run uses %s. The flag --bf16 true emulates bf16.", dtype)
    return changes


def _renamed(flag: str) -> str:
    name, equals, value = flag.removeprefix("--").partition("=")
    if not flag.startswith("--") or name not in recipe_keys.RENAMED:
        return flag
    logger.warning("Reading %s as %s.", name, recipe_keys.RENAMED[name])
    return f"--{recipe_keys.RENAMED[name]}{equals}{value}"
