"""The three choices in combination, and rules of the user's own."""

import json

import pytest
import torch

from tests.reference import reference_change
from tests.support import (
    MIXED,
    RIGHT,
    WRONG,
    Script,
    flags,
    make_trainer,
    relative_error,
    step_logs,
    tiny_model,
    weight_change,
)
from trl_zvp import InputError, write_report
from trl_zvp.cli import main

UNSCORED = [None] * 4


@pytest.mark.parametrize(
    ("choices", "kept", "rolled_out", "name"),
    [
        ({"prompt_selection": "greso"}, [0, 1, 2, 3], 4, "zvp+greso"),
        ({"tied_groups": "fill", "fill_after_rounds": 1}, [0, 1, 2, 3], 4, "zvp+fill"),
        ({"tied_groups": "fill"}, [2, 5, 1, 3], 8, "zvp+fill"),
        ({"tied_groups": "fill", "fill_after_rounds": 9}, [2, 5, 8, 9], 12, "zvp+fill"),
        ({"tied_groups": "fill", "fill_after_rounds": 9, "max_rollouts": 24}, [2, 5, 1, 3], 6, "zvp+fill"),
        ({"tied_groups": "drop", "advantage_rule": "maxrl"}, [2, 5, 8, 9], 12, "maxrl+drop"),
    ],
)
def test_the_update_is_the_rules_on_the_kept_groups(tmp_path, choices, kept, rolled_out, name):
    script = Script([UNSCORED, WRONG, MIXED, RIGHT, WRONG, MIXED, RIGHT, WRONG, MIXED, MIXED, MIXED, WRONG])
    trainer = make_trainer(tmp_path, script, **choices)
    expected = reference_change(tiny_model(), [script.groups[script.prompts[row]] for row in kept], choices)
    assert relative_error(weight_change(trainer), expected) < 1e-3
    assert (trainer.method, script.generated) == (name, list(range(rolled_out)))


@pytest.mark.parametrize("choice", ["prompt_selection: greso", "tied_groups: fill", "method: ngrpo"])
def test_from_yaml_a_resumed_run_is_the_unbroken_run(tmp_path, model_dir, problem_file, choice):
    (tmp_path / "recipe.yaml").write_text(f"{choice}\nreward_funcs: tests.support.even_first_token\nsave_steps: 3")

    def train(run, steps):
        options = flags(tmp_path / run, model_dir, problem_file, max_steps=steps, save_strategy="steps")
        assert main(["train", "--config", str(tmp_path / "recipe.yaml"), *options]) == 0
        return (tmp_path / run / "model.safetensors").read_bytes()

    assert train("broken", 3) != train("broken", 5) == train("unbroken", 5)
    assert json.loads((tmp_path / "broken" / "_run.json").read_text())["method"].endswith(choice.split()[1])


def test_skipping_spares_rl_zvp_the_prompts_that_keep_tying(tmp_path):
    script = Script([WRONG, MIXED] * 4)
    make_trainer(tmp_path, script, prompt_selection="greso", max_steps=8, learning_rate=1e-3).train()
    assert sum(row % 2 for row in script.generated) > 0.6 * len(script.generated)


def test_a_function_as_the_rule(tmp_path):
    def sixfold(batch):
        return batch.grpo[:, None] + 6 * batch.signs[:, None] * batch.mask

    script = Script()
    trainer = make_trainer(tmp_path, script, advantage_rule=sixfold, save_strategy="steps")
    expected = reference_change(tiny_model(), script.groups.values(), {"zvp_shaping": "constant", "zvp_alpha": 6})
    assert relative_error(weight_change(trainer), expected) < 1e-3
    assert step_logs(trainer)[0]["advantage/shaped_abs"] == pytest.approx(6)
    assert "shaping_dominates" in trainer.alarms.fired
    assert "<td>sixfold</td>" in write_report(tmp_path, tmp_path / "report").read_text()
    stored = torch.load(tmp_path / "checkpoint-1" / "training_args.bin", weights_only=False)
    assert stored.advantage_rule.endswith(":sixfold")


def test_a_file_as_the_rule(tmp_path, model_dir, problem_file):
    (tmp_path / "rules.py").write_text("def pessimist(batch):\n    return batch.rewards - 0.25\n")
    assert (
        main(["train", *flags(tmp_path, model_dir, problem_file, advantage_rule=f"{tmp_path}/rules.py:pessimist")]) == 0
    )
    record = json.loads((tmp_path / "_run.json").read_text())
    assert (record["method"], set(record["samples"][0]["advantages"])) == ("pessimist", {-0.25})


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda batch: batch.group_rewards, r"must return a tensor of shape \(16,\)"),
        (lambda batch: [0.0] * 16, "returned list"),
        (lambda batch: batch.rewards / 0, "NaN or infinity"),
        ("zpv", "Choose from: 'zvp'"),
        ("nowhere.py:rule", "Can't import the advantage rule"),
    ],
)
def test_a_faulty_rule_is_named(tmp_path, rule, cause):
    with pytest.raises(InputError, match=cause):
        make_trainer(tmp_path, Script(), advantage_rule=rule).train()
