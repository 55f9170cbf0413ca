"""Check every key of a recipe at once, and translate those of open-r1 and older TRL."""

import contextlib
import difflib
import logging
import re
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any

from trl_zvp.data.escapes import refuse_control_characters, texts_in
from trl_zvp.errors import InputError

logger = logging.getLogger(__name__)

# The same meaning under another name.
RENAMED = {
    "dataset_prompt_column": "problem_column",
    "dataset_config_name": "dataset_config",
    "torch_dtype": "dtype",
    "warmup_ratio": "warmup_steps",  # which reads a value below 1 as a ratio
    "evaluation_strategy": "eval_strategy",
    "vllm_max_model_len": "vllm_max_model_length",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
}
# These don't change what is trained, so the run goes on without them.
_IGNORED = {
    "overwrite_output_dir": "an unfinished run resumes, and only `overwrite: true` replaces a run",
    "num_processes": "give that to `accelerate launch`",
    "vllm_device": "see vllm_mode",
    "logging_dir": "set TENSORBOARD_LOGGING_DIR",
    "save_safetensors": "weights are always saved so",
    "use_liger_loss": "see entropy_backend",
}
_REFUSED = {
    "max_prompt_length": "TRL no longer cuts prompts. Delete the key, and drop long rows from the data if need be",
    "dataset_configs": "give one, as dataset_config",
    "dataset_mixture": "join the data sets into one file, and give that as dataset_name",
    "wandb_entity": "set WANDB_ENTITY under `env`",
    "wandb_project": "set WANDB_PROJECT under `env`",
}
_OUR_REWARDS = {"accuracy": "math_reward", "format": "think_answer_reward"}
_OTHER_REWARDS = {
    "repetition_penalty": "trl.rewards.get_repetition_penalty_reward(ngram_size=3, max_penalty=-1.0)",
    "soft_overlong_punishment": "trl.rewards.get_soft_overlong_punishment(4096, 512), with your own lengths",
    "cosine": "trl.rewards.get_cosine_scaled_reward(...)",
    "tag_count": "open_r1.rewards.tag_count_reward, with open-r1 installed",
    "reasoning_steps": "open_r1.rewards.reasoning_steps_reward, with open-r1 installed",
    "code": "open_r1.rewards.code_reward, with open-r1 installed",
    "length": "open_r1.rewards.len_reward, with open-r1 installed",
}


def translate(values: Mapping[str, object], hints: Mapping[str, object], faults: list[str]) -> dict[str, object]:
    """The values under this package's keys, with the types in `hints`. What can't be used is added to `faults`."""
    translated = {}
    for key, value in values.items():
        name = RENAMED.get(key, key)
        if key in _IGNORED:
            logger.warning("Ignoring %s: %s.", key, _IGNORED[key])
        elif name != key and name in values:
            faults.append(f"{key} and {name} are the same setting. Keep one.")
        elif key == "warmup_ratio" and str(value) in ("1", "1.0"):
            faults.append("warmup_ratio: give the number of updates as warmup_steps.")
        elif name not in hints:
            faults.append(unknown(str(key), hints))
        else:
            if name != key:
                logger.warning("Reading %s as %s.", key, name)
            try:
                translated[name] = _typed(name, value, hints[name])
                for text in texts_in(value):
                    refuse_control_characters(text, key)
            except InputError as error:
                faults.append(str(error))
    return translated


def unknown(key: str, known: Collection[str]) -> str:
    """A spelling hint is given only for a slip of a letter or two."""
    if key in _REFUSED:
        return f"{key}: {_REFUSED[key]}."
    close = [name for name in difflib.get_close_matches(key, known, 1, 0.8) if _edits(key, name) <= 2]
    return f"Unknown setting {key!r}." + (f" Did you mean {close[0]!r}?" if close else "")


def translate_rewards(paths: list[str], faults: list[str]) -> list[str]:
    for path in paths:
        if path in _OUR_REWARDS:
            logger.warning("Reading the reward %s as %s.", path, _OUR_REWARDS[path])
        elif path in _OTHER_REWARDS:
            faults.append(f"reward_funcs: {path} is one of open-r1's names. Write {_OTHER_REWARDS[path]}.")
    return [_OUR_REWARDS.get(path, path) for path in paths]


def _edits(a: str, b: str) -> int:
    steps = difflib.SequenceMatcher(None, a, b).get_opcodes()
    return sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in steps if kind != "equal")


def scalar(value: object) -> object:
    """YAML reads 1e-5 as text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value) else value


def _typed(name: str, value: object, hint: object) -> object:
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    kinds = {typing.get_origin(option) or option: option for option in options}
    if value is None:
        if type(None) in kinds or hint is Any:
            return None
        raise InputError(f"{name} is empty. Give it a value, or delete the line.")
    if value is False and name.endswith("_strategy"):  # YAML reads a bare `no` as false
        return "no"
    if list in kinds and typing.get_args(kinds[list]) and (isinstance(value, list) or str not in kinds):
        items = value if isinstance(value, list) else [value]
        return [_typed(name, item, typing.get_args(kinds[list])[0]) for item in items]
    if name == "reward_funcs" and isinstance(value, dict) and len(value) == 1:
        ((factory, arguments),) = value.items()
        if isinstance(arguments, dict):
            return f"{factory}({', '.join(f'{key}={scalar(item)!r}' for key, item in arguments.items())})"
    plain = kinds.keys() - {type(None)}
    if not plain <= {int, float, bool, str} or name in ("prompt_template", "resume_from_checkpoint", "scale_rewards"):
        return value  # the dataclass's own checks know best
    if type(value) in plain or (type(value) is int and float in plain):
        return value
    if type(value) in (int, float) and plain == {str}:
        return str(value)
    if isinstance(value, str):
        with contextlib.suppress(KeyError, ValueError):
            if bool in plain:
                return {"true": True, "false": False}[value.lower()]
            return float(value) if float in plain else int(value)
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    raise InputError(f"{name}: {value!r} is not {' or '.join(text for kind, text in wanted.items() if kind in plain)}.")
