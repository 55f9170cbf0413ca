"""All that is known of the formats of earlier releases. The rest of the package sees only today's."""

import ast
import dataclasses
import functools
import hashlib
import inspect
import logging
import os
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from huggingface_hub import ModelCard

logger = logging.getLogger(__name__)

Stored = Mapping[str, Any]

RECIPE_VERSION = 2  # of the way in which data is read. What an earlier release began goes on with version 1
# What each setting was in a run that an earlier release stored without it.
EARLIER_DEFAULTS = {
    "zvp_entropy_peak": "response",
    "zvp_collapse_guard": False,
    "vllm_importance_sampling_mode": "sequence_mask",
    "disable_dropout": False,
    "master_weights": False,
    "mask_ungraded": False,
    "use_model_generation_config": True,
}
# What each was before it became a setting.
_BEFORE_TRAINING = dict.fromkeys(["tools", "environment_factory", "sft_column"]) | {"recipe_version": 1}
_BEFORE_EVALUATION = {
    **dict.fromkeys(["model_revision", "chat_template", "quantization", "base_model", "min_p", "generation_kwargs"]),
    **{"rewards": ["math_reward"], "top_k": 0, "repetition_penalty": 1.0, "recipe_version": 1},
}


def first_command(settings: Stored) -> dict[str, Any]:
    """`_command.json` 1 held a few settings and nothing else. Its default threshold was 0, which is now "unset"."""
    kept = {name: value for name, value in settings.items() if (name, value) != ("zvp_reward_threshold", 0)}
    return {"settings": kept, "fingerprints": {}, "finished": None}


def first_run(run: Stored) -> dict[str, Any]:
    """`_run.json` 1 had no record, but from the second release on a description."""
    return {**run, "record": run["setup"]} if "setup" in run else dict(run)


def second_setup(setup: Stored) -> dict[str, Any]:
    """`training_setup.json` 2 called the fingerprint "behaviour", and a base that was kept was always in `base/`."""
    upgraded = {"fingerprint" if name == "behaviour" else name: value for name, value in setup.items()}
    if (setup.get("base") or {}).get("kept"):
        upgraded["base"] = setup["base"] | {"kept": "base"}
    return upgraded


def adapter_folder(folder: Path) -> Path:
    """`training_setup.json` 1 didn't name the adapter. One that had a name lies in the only subfolder of its kind."""
    configs = folder.glob("*/adapter_config.json")
    found = [config.parent for config in configs if not config.with_name("training_setup.json").exists()]
    return found[0] if len(found) == 1 and not any(folder.glob("*.safetensors")) else folder


def card_scores(record: Stored, run: Path) -> list[Any]:
    """Before `_card.json` held the scores, only the card itself did, and without their sampling."""
    if "scores" in record or not (run / "README.md").is_file():
        return record.get("scores", [])
    listed = ModelCard.load(run / "README.md").data.eval_results or []
    return [[score.dataset_name, score.metric_type, score.metric_value] for score in listed]


def first_looks(paired_seeds: Mapping[str, int]) -> dict[str, list[int]]:
    """`_plan.json` didn't always count how often a verdict was asked for. Such a comparison has been looked at once."""
    return {label: [count] for label, count in paired_seeds.items()}


def with_clock(state: Stored, clock: Stored) -> dict[str, Any]:
    """A comparison kept the seconds of its updates in a file of their own."""
    return {"update_seconds": clock.get("seconds", 0.0), **state}


def with_pickled_settings(command: Stored, run: Path) -> Stored:
    """The first release kept most of a run's settings only in its pickled arguments."""
    pickles = [*run.glob("training_args.bin"), *run.glob("checkpoint-*/training_args.bin")]
    if command.get("fingerprints") != {} or not pickles:
        return command
    try:
        args = _unpickle(pickles[0])
        known = vars(args).keys() - {"model_init_kwargs", "zvp_reward_threshold"}
        pickled = {name: value for name, value in args.to_dict().items() if name in known}
    except Exception as error:  # a pickle from other versions of the libraries fails in many ways
        logger.warning("Can't read %s (%s), so only the run's main settings are compared.", pickles[0], error)
        return command
    return {**command, "settings": pickled | command["settings"]}


def _unpickle(path: Path) -> Any:
    """Builds nothing but the libraries' settings, so that a folder can't run code."""
    import torch
    from accelerate import PartialState

    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    found = [resolve_name(name) for name in names if name.startswith(("trl_zvp.", "transformers.", "accelerate."))]
    kinds: list[Any] = [
        k for k in found if isinstance(k, type) and (dataclasses.is_dataclass(k) or issubclass(k, Enum | PartialState))
    ]
    with torch.serialization.safe_globals(kinds):
        return torch.load(path, weights_only=True)


def record(stored: Stored) -> Stored:
    """A `RunRecord`'s JSON, from the description of a training, an evaluation or a comparison."""
    if "code" in stored:
        return stored
    if "fingerprints" in stored:
        return _from_description(stored["settings"] | stored["fingerprints"])
    if "settings" in stored:
        return _from_evaluation(stored["settings"])
    return _from_description(stored)


def _from_description(description: Stored) -> Stored:
    """Settings and digests lay side by side, and the digests had names such as "the data"."""
    settings, inputs, code = dict(_BEFORE_TRAINING), {}, {}
    for name, value in description.items():
        if name.startswith(("what ", "the rule of ")):  # digests of bytecode, which no other Python gives again
            continue
        if name.startswith("the method "):
            settings[name] = {key: item for key, item in value.items() if key != "code"}
            code[name.replace("the method", "the rule of", 1)] = _of_users([value["code"]])
        elif name.endswith(" code"):
            code[name] = _of_users(value if isinstance(value, list) else [value])
        elif name.startswith("the ") or name == "data":
            inputs["the data" if name == "data" else name] = value
        else:
            settings[name] = value
    return {"settings": settings, "inputs": inputs, "code": {}, "released_code": code}


def _from_evaluation(stored: Stored) -> Stored:
    """The rewards and the tools each had a list of details, which was `None` for plain mathematics."""
    settings: dict[str, Any] = {**_BEFORE_EVALUATION, **stored}
    settings.pop("reward code", None)
    details = settings.pop("reward_details", None) or [[], [], [1.0], None, None]
    rewards, arguments, weights, correctness, threshold = details
    names, tools, iterations = settings.get("tools") or [None, [], None]
    settings |= {"reward_arguments": arguments, "reward_weights": weights, "tools": names}
    settings |= {"zvp_correctness_reward": correctness, "zvp_reward_threshold": threshold}
    settings["max_tool_calling_iterations"] = iterations
    code = {"the reward code": _of_users(rewards), "the tools' code": _of_users(tools)}
    return {"settings": settings, "inputs": {}, "code": {}, "released_code": code}


def _of_users(digests: list[str]) -> list[str]:
    return [digest for digest in digests if digest != "built in"]


def code_digest(function: Any) -> str | None:
    """As every earlier release stored it: of the function's own file, or in a script of its bytecode."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "reset", function) if inspect.isclass(function) else function  # an environment
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code = getattr(function, "__code__", None)
    if code is None or str(function.__module__).partition(".")[0] in ("trl", "trl_zvp", "torch"):
        return None
    text = str([code.co_code, code.co_names, [c for c in code.co_consts if isinstance(c, str | int | float)]])
    if function.__module__ != "__main__" and os.path.isfile(code.co_filename):
        try:
            text = ast.unparse(ast.parse(Path(code.co_filename).read_bytes()))
        except SyntaxError:  # it is being edited
            return None
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def remove_replaced_files(folder: Path) -> None:
    """Once a folder has today's `training_setup.json`, these would only go stale."""
    for name in ("prompt_template.json", "_task.json"):
        (folder / name).unlink(missing_ok=True)


def setup_from_four_files(setup: Stored, template: Stored, local: Stored, command: Stored, run: Stored) -> Any:
    """`training_setup.json` 1 left the task to other files, and the first release kept only a template and a command.

    `local` is what `_task.json` holds, if its signature is right.
    """
    command, described = command.get("settings", {}), run.get("setup", {})
    names = setup.get("rewards") or command.get("reward_funcs")
    if not (names or template):
        return {}
    settings: dict[str, Any] = dict(local.get("rewards", {}), chat_template_kwargs=template.get("chat_template_kwargs"))
    paths, reward_model = settings.pop("reward_funcs", None), settings.pop("reward_model_name_or_path", None)
    code = [{"role": "reward_funcs", "name": name, "ours": name == "math_reward"} for name in names or ()]
    if reward_model:
        paths, code[-1]["role"] = [*paths, reward_model], "reward_model_name_or_path"
    task = {"code": code, "settings": settings, "template": template.get("template")}
    return {name: value for name, value in setup.items() if name != "rewards"} | {
        "base": {"revision": described.get("model_init_kwargs", {}).get("revision") or command.get("model_revision")},
        "task": task | {"from_recipe": local.get("from_recipe", False)},
        "sampling": described,
        "local": local and {"paths": paths, "folder": local["folder"], "held_out": local["data"]},
    }
