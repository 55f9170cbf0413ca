"""Stores a release's interface, and small things that it made, in the current folder.

`v1/` came from commit 6b5319b, `v2/` from 1b91982 and `v3/` from 3d3a7d6. Run this as a file, with that release's tree
on PYTHONPATH, in the empty folder `/tmp/release`: `python make.py v3`. Stored files name that folder, and no other.
"""

import dataclasses
import inspect
import json
import os
import shutil
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from huggingface_hub import constants
from trl import GRPOConfig

import trl_zvp
from tests.support import TOKENIZER, flags, tiny_model
from trl_zvp.cli import build_parser, main
from trl_zvp.recipe import RunConfig, TaskArguments

MADE_IN = "/tmp/release"
SYSTEM_PROMPT = "Be brief."
_V1 = {"reward_funcs": "tests.support.even_first_token", "prompt_template": "Q: {problem} A:"}
# From v2 on, a run records a digest of its reward's file, so that file is stored with it.
_V2 = _V1 | {"reward_funcs": "rewards.py:even_start"}
_OWN_TASK = {
    "reward_funcs": ["rewards.py:is_short", "rewards.py:has_parity"],
    "reward_weights": [0.25, 1.0],
    "zvp_correctness_reward": "has_parity",
    "system_prompt": SYSTEM_PROMPT,
    "eval_dataset_name": "held_out.csv",
}
_LORA = {"use_peft": True, "lora_r": 2, "lora_target_modules": ["q_proj", "v_proj"]}
# The flags of `train` for each run. `None` is the run that `sums_script.py` trains.
RUNS = {
    "v1": {method: _V1 | {"method": method} for method in ("zvp", "grpo", "ds", "greso")},
    "v2": {
        "zvp": _V2 | {"method": "zvp"},
        "greso": _V2 | {"method": "greso"},
        "lora": _V2 | _LORA | {"method": "zvp"},
        "own_task": _OWN_TASK | {"method": "zvp"},
        "script": None,
    },
    # Each of these would train otherwise under a later release's defaults.
    "v3": {
        "zvp": _OWN_TASK | {"method": "zvp"},
        "lora": _V2 | _LORA | {"method": "zvp", "lora_dropout": 0.3, "beta": 0.1},
        "bf16": _V2 | {"method": "zvp", "dtype": "bfloat16"},
        "keep_best": _V2 | {"method": "zvp", "keep_best": True, "eval_dataset_name": "held_out.csv"},
        "script": None,
    },
}
# The flags of `eval` for each run that has an evaluation.
EVALUATIONS = {
    "v1": {"zvp": ["--benchmarks", "sums.csv"]},
    "v2": {"zvp": ["--benchmarks", "sums.csv", "--reward_funcs", "math_reward"], "own_task": []},
    "v3": {"zvp": []},
}
COMPARISONS = {"v2": ("compare_recipe", "compare_script"), "v3": ("compare_recipe",)}
# What the docs name beyond the package's own names, and what stored files hold.
DOCUMENTED = (
    "trl_zvp.grading.extract.opens_think",
    "trl_zvp.method.rules.row_wise",
    "trl_zvp.config.ZVPConfig",
    "trl_zvp.recipe.RunConfig",
    "trl_zvp.Responses",
    "trl_zvp.ZVPTrainer.token_samples",
)

REWARDS = """def even_start(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def has_parity(completion_ids, parity, **_):
    return [float(ids[0] % 2 == int(wanted)) for ids, wanted in zip(completion_ids, parity, strict=True)]


def is_short(completions, **_):
    return [1 / (1 + len(messages[-1]["content"])) for messages in completions]
"""
SCRIPT = """from tests.support import settings
from trl_zvp import ZVPConfig, ZVPTrainer, load_problems


def odd_start(completion_ids, **_):
    return [float(ids[0] % 2) for ids in completion_ids]


def build_trainer(output_dir, **changes):
    args = ZVPConfig(**settings(output_dir, **{"max_steps": 2} | changes))
    train, held_out = (load_problems(name, template="Q: {problem} A:") for name in ("sums.csv", "held_out.csv"))
    return ZVPTrainer("model", odd_start, args, train, held_out)
"""


def _length(steps):
    return {"save_strategy": "steps", "save_steps": 2, "max_steps": steps, "shuffle_dataset": True}


def command(run, steps, release="v1"):
    return ["train", *flags(run, "model", "sums.csv", **RUNS[release][run] | _length(steps))]


def train(release, run, steps):
    """Train a run up to `steps` updates, from its last checkpoint if it has one."""
    if RUNS[release][run] is not None:
        assert main(command(run, steps, release)) == 0
        return
    resume = Path(run).exists()
    trainer = import_module("sums_script").build_trainer(run, **_length(steps))
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()


def evaluate(model, *options):
    """The exit status of `eval`."""
    return main(["eval", "--model_name_or_path", model, "--num_samples", "2", "--max_completion_length", "4", *options])


def compare(name, seeds):
    if name == "compare_script":
        trl_zvp.compare(import_module("sums_script").build_trainer, seeds=seeds, output_dir=name)
    else:
        assert (
            main(["compare", "--seeds", str(seeds), *flags(name, "model", "sums.csv", max_steps=2, **_OWN_TASK)]) == 0
        )


def tune():
    """The exit status of `tune`."""
    options = flags("tuning", "model", "sums.csv", eval_dataset_name="held_out.csv", logging_steps=1000, **_V2)
    return main(["tune", "--hours", "0.005", "--methods", "zvp", *options])


def weights_file(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return path


def parameters(function):
    return [[p.name, p.kind.name, describe(p.default)] for p in inspect.signature(function).parameters.values()]


def documented(path):
    """The parameters of a function, or the fields that a user's advantage rule reads."""
    value = resolve_name(path)
    if value is trl_zvp.Responses:
        return {"fields": [field.name for field in dataclasses.fields(value)]}
    return {"parameters": parameters(value)} if inspect.isfunction(value) else {}


def interface():
    names = {}
    for name in trl_zvp.__all__:
        value = getattr(trl_zvp, name)
        names[name] = {}
        if inspect.isfunction(value) or name == "LiveCurves":
            names[name]["parameters"] = parameters(value)
    configs = [RunConfig, TaskArguments, *(getattr(trl_zvp, name) for name in names if name.endswith("Config"))]
    keys = {
        config.__name__: {
            f.name: describe(f.default if f.default is not dataclasses.MISSING else f.default_factory())
            for f in dataclasses.fields(config)
            if f.name not in GRPOConfig.__dataclass_fields__
        }
        for config in configs
    }
    commands = build_parser()._subparsers._group_actions[0].choices
    options = {
        name: [flag for a in sub._actions for flag in a.option_strings or [a.dest]] for name, sub in commands.items()
    }
    return {"names": names, "keys": keys, "flags": options}


def describe(default):
    return getattr(default, "__name__", None) or repr(default)


def write_inputs(release):
    tiny_model(hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4).save_pretrained("model")
    TOKENIZER.save_pretrained("model")
    if release == "v1":
        Path("sums.csv").write_text("problem,answer\n" + "".join(f"What is {a}+1?,{a + 1}\n" for a in range(8)))
        return
    for name, numbers in {"sums.csv": range(8), "held_out.csv": range(8, 12)}.items():
        rows = (f"What is {a}+1?,{a + 1},{a % 2}\n" for a in numbers)
        Path(name).write_text("problem,answer,parity\n" + "".join(rows))
    Path("rewards.py").write_text(REWARDS)
    Path("sums_script.py").write_text(SCRIPT)
    # The key that signs each `_task.json` is made here and is thrown away: it guards nothing but these files.
    constants.HF_HOME = os.environ["HF_HOME"] = f"{MADE_IN}/hf_home"


def make(release):
    assert Path.cwd() == Path(MADE_IN) and not any(Path().iterdir())
    sys.path.insert(0, MADE_IN)
    paths = {} if release == "v1" else {"paths": {path: documented(path) for path in DOCUMENTED}}
    Path("interface.json").write_text(json.dumps(interface() | paths) + "\n")
    write_inputs(release)
    for run in RUNS[release]:
        train(release, run, 4)
        weights_file(f"{run}/checkpoint-4").rename(f"{run}_after_4.safetensors")
        Path(run, "checkpoint-4", "rollout_state.json").rename(f"{run}_after_4.json")
        shutil.rmtree(run)
        train(release, run, 2)
    for run, options in EVALUATIONS[release].items():
        assert evaluate(run, *options) == 0
    if release != "v1":
        for name in COMPARISONS[release]:
            compare(name, seeds=1)
        assert release == "v2" or tune() == 0
        Path("hf_home/trl-zvp/signing_key").rename("signing_key")
        shutil.rmtree("hf_home")
    # The logs name this machine's folders, and the rest is written anew by any command that needs it.
    for pattern in (
        "tuning/trials/*/[!_]*",
        "tuning/trials/*/_run.json",
        "log.txt",
        "report.html",
        "*.png",
        "*.lock",
        "*.pyc",
    ):
        for path in list(Path().rglob(pattern)):
            path.unlink()


if __name__ == "__main__":
    make(sys.argv[1])
