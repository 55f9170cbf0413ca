"""The shape of the package. tests/released/ pins what has been released."""

import ast
import inspect
import subprocess
import sys

import pytest
from trl import GRPOConfig, GRPOTrainer

import trl_zvp
from tests.support import ROOT, TOKENIZER, parity, prompts_dataset, settings, tiny_model
from trl_zvp.cli import main

# A module may import only from its own line and those above it.
LAYERS = """
errors user_code redaction source_digest patching rounding workers
store
precision
method
sampling
choices
grading
data
task
heads
generation
config defaults
callbacks
publishing
trainers
evaluation
report
recipe recipe_file recipe_keys
commands
cli __main__ __init__
"""
LEVELS = {name: level for level, line in enumerate(LAYERS.splitlines()) for name in line.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    faults = []
    for path in (ROOT / "trl_zvp").rglob("*.py"):
        layer = path.relative_to(ROOT / "trl_zvp").parts[0].removesuffix(".py")
        for name in imports(path):
            package, target, *_ = *name.split("."), "__init__"
            upward = package == "trl_zvp" and LEVELS[target] > LEVELS[layer]
            if upward or (layer in ("method", "sampling", "choices") and package in ("trl", "transformers")):
                faults.append(f"{path.name} imports {name}")
    assert faults == []


@pytest.mark.parametrize("name", [name for name in trl_zvp.__all__ if name.endswith("Trainer")])
def test_a_trainer_takes_grpos_arguments(tmp_path, name):
    trainer_class = getattr(trl_zvp, name)
    assert inspect.signature(trainer_class.__init__) == inspect.signature(GRPOTrainer.__init__)
    model, data, held_out = tiny_model(), prompts_dataset(), prompts_dataset(4)
    trainer = trainer_class(model, parity, GRPOConfig(**settings(tmp_path)), data, held_out, TOKENIZER)
    assert isinstance(trainer, GRPOTrainer)
    assert (trainer.model, trainer.train_dataset, trainer.eval_dataset) == (model, data, held_out)


def test_help_shows_the_functions_own_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["report", "--help"])
    assert "(default: report)" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import trl_zvp.cli; trl_zvp.cli.build_parser().format_help()", "torch vllm matplotlib"),
        ("import trl_zvp.grading.worker, trl_zvp.grading.compare; from trl_zvp import math_reward", "torch"),
        ("from trl_zvp import zvp_advantages", "trl transformers"),
    ],
)
def test_light_imports(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "trl_zvp" in loaded
    assert not set(loaded) & set(absent.split())
