"""The settings of `trl-zvp train` and `trl-zvp probe`, from a YAML file and flags."""

import argparse
import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from trl import ModelConfig, TrlParser

from trl_zvp.choices import METHODS
from trl_zvp.config import GRESOConfig, ZVPConfig, setting
from trl_zvp.data.templates import resolve_template
from trl_zvp.errors import InputError, require_choice, require_count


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
        "auto", "'chat', 'base', 'raw', or a text with {problem}. 'auto' is 'chat' if the model has a chat template."
    )
    max_problems: int | None = setting(None, "Use a random subset of this size, drawn with data_seed (unset: 0).")
    max_eval_problems: int | None = setting(None, "The same for the evaluation set.")
    deduplicate: bool | None = setting(None, "Drop repeated problems. Unset: only for the original DAPO set.")
    reward_funcs: list[str] = field(
        default_factory=lambda: ["math_reward"],
        metadata={"help": "Each 'math_reward', 'module.function' or 'file.py:function'. See also reward_weights."},
    )

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        if not self.dataset_name:
            raise InputError("dataset_name is missing. Give it in the config file, or as --dataset_name.")
        if self.prompt_template != "auto":
            resolve_template(self.prompt_template)
        if self.max_eval_problems is not None:
            require_count("max_eval_problems", self.max_eval_problems)


@dataclass
class RunConfig(ZVPConfig, GRESOConfig):
    """Every method's settings, so that one file runs under any `--method`."""


class Recipe(NamedTuple):
    task: TaskArguments
    args: RunConfig
    model: ModelConfig


def parse_recipe(argv: Sequence[str], prog: str = "trl-zvp train") -> Recipe:
    """Read `--config FILE` and the flags that override it."""
    finder = argparse.ArgumentParser(prog=prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", metavar="FILE.yaml", help="Settings by the names below. Flags override them.")
    found, flags = finder.parse_known_args(argv)
    parser = TrlParser(
        (TaskArguments, RunConfig, ModelConfig), prog=prog, usage=f"{prog} [--config FILE.yaml] [--SETTING VALUE ...]"
    )
    known = [name for kind in parser.dataclass_types for name in kind.__dataclass_fields__]
    values = read_config(Path(found.config)) if found.config else {}
    os.environ.update({name: str(value) for name, value in values.pop("env", {}).items()})
    _refuse_unknown([name for name in values if name not in known], known, f" in {found.config}")
    parser.set_defaults_with_config(**values)
    _refuse_unknown(parser.parse_known_args(flags)[1][:1], known, "")
    try:
        recipe = Recipe(*parser.parse_args_into_dataclasses(flags, look_for_args_file=False))
    except (TypeError, ValueError) as error:  # TRL's and the Trainer's own checks
        raise InputError(str(error)) from error
    if not recipe.model.model_name_or_path:
        raise InputError("model_name_or_path is missing. Give it in the config file, or as --model_name_or_path.")
    return recipe


def read_config(path: Path, _seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A YAML file's settings, on top of those of the file that its `extends` names."""
    if path.resolve() in _seen:
        raise InputError(f"{path} extends itself.")
    try:
        values = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Can't read the config file {path}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"The config file {path} must hold lines of the form `setting: value`.")
    for name, value in values.items():
        if value is False and str(name).endswith("_strategy"):  # YAML reads a bare `no` as false
            values[name] = "no"
        if name in ("reward_funcs", "reward_weights") and not isinstance(value, list | None):
            values[name] = [value]
    parent = values.pop("extends", None)
    return values if parent is None else read_config(path.parent / str(parent), (*_seen, path.resolve())) | values


def _refuse_unknown(unknown: list[Any], known: list[str], where: str) -> None:
    for name in unknown:
        close = difflib.get_close_matches(str(name).lstrip("-"), known, n=1)
        raise InputError(f"Unknown setting {name!r}{where}." + (f" Did you mean {close[0]!r}?" if close else ""))
