"""Stores a release's interface and small runs in the current folder. `v1/` came from commit 6b5319b.

Run it as a file, with that release's tree on PYTHONPATH, in an empty folder whose path may be published.
"""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

from trl import GRPOConfig

import trl_zvp
from tests.support import TOKENIZER, flags, tiny_model
from trl_zvp.cli import build_parser, main
from trl_zvp.recipe import RunConfig, TaskArguments

METHODS = ("zvp", "grpo", "ds", "greso")
EVALUATION = ["--benchmarks", "sums.csv", "--num_samples", "2", "--max_completion_length", "4"]


def command(method, steps):
    changes = {"method": method, "reward_funcs": "tests.support.even_first_token", "prompt_template": "Q: {problem} A:"}
    changes |= {"save_strategy": "steps", "save_steps": 2, "max_steps": steps, "shuffle_dataset": True}
    return ["train", *flags(method, "model", "sums.csv", **changes)]


def interface():
    names = {}
    for name in trl_zvp.__all__:
        value = getattr(trl_zvp, name)
        names[name] = {"module": value.__module__}
        if inspect.isfunction(value) or name == "LiveCurves":
            parameters = inspect.signature(value).parameters.values()
            names[name]["parameters"] = [[p.name, p.kind.name, describe(p.default)] for p in parameters]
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


if __name__ == "__main__":
    Path("interface.json").write_text(json.dumps(interface()) + "\n")
    tiny_model(hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4).save_pretrained("model")
    TOKENIZER.save_pretrained("model")
    Path("sums.csv").write_text("problem,answer\n" + "".join(f"What is {a}+1?,{a + 1}\n" for a in range(8)))
    for method in METHODS:
        assert main(command(method, 4)) == 0
        Path(method, "checkpoint-4", "model.safetensors").rename(f"{method}_after_4.safetensors")
        Path(method, "checkpoint-4", "rollout_state.json").rename(f"{method}_after_4.json")
        shutil.rmtree(method)
        assert main(command(method, 2)) == 0
    assert main(["eval", "--model_name_or_path", "zvp", *EVALUATION]) == 0
