"""The vault example, with its tool and its environment, through every command."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from examples.vault import Vault, lookup
from tests.agents import act_as_an_agent, agent_tokenizer, save_agent
from tests.evaluation.test_evaluate import samples
from tests.support import ROOT, make_trainer, relative_error, weight_change
from trl_zvp import DynamicSamplingTrainer
from trl_zvp.cli import main


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "configs"):
        shutil.copytree(ROOT / name, name)
    runpy.run_path("examples/vault.py", run_name="__main__")
    act_as_an_agent(monkeypatch)
    small = {"model_name_or_path": save_agent("model"), "bf16": False, "dtype": "float32", "use_cpu": True}
    small |= {"max_steps": 1, "warmup_steps": 0, "num_generations": 2, "gradient_accumulation_steps": 1}
    Path("runs/vault_test.jsonl").write_text('{"owner": "ada"}\n{"owner": "di"}\n')
    Path("small.yaml").write_text(json.dumps({"extends": "examples/vault.yaml"} | small))
    return ["--config", "small.yaml"]


@pytest.mark.parametrize("method", ["zvp", "grpo", "ds", "greso"])
def test_each_trainer_trains_and_its_run_is_evaluated(recipe, method, monkeypatch, capsys):
    assert main(["train", *recipe, "--method", method]) == 0
    logs = json.loads(Path("runs/vault/trainer_state.json").read_text())["log_history"]
    assert logs[1]["grad_norm"] > 0 and logs[1]["tools/failure_frequency"] == 0 and logs[-1]["eval_acc@2"] == 0.25
    monkeypatch.chdir("configs")
    assert main(["eval", "--model_name_or_path", "../runs/vault"]) == 0
    assert "tool calls" in (printed := capsys.readouterr().out) and " 1.25" in printed and "with Vault." in printed
    first = samples("../runs/vault/eval")[0]
    assert [m["content"] for m in first["messages"] if m["role"] == "tool"] == [lookup("ada"), "The vault is open."]


def test_probe_eval_and_compare(recipe, started, capsys):
    started.patch(act_as_an_agent)
    assert main(["probe", *recipe]) == main(["eval", *recipe, "--sampling", "training"]) == 0
    assert "Sampling: 2 samples a problem, temperature 1.0, top_p 1.0, at most 256" in capsys.readouterr().out
    assert json.loads(Path("runs/vault/eval-start/results.json").read_text())["mean"]["acc@2"] == 0.25
    assert main(["compare", *recipe, "--methods", "grpo", "ds", "--seeds", "1", "--budget", "updates"]) == 0
    assert json.loads(Path("runs/compare/comparison.json").read_text())["methods"]["ds"]["scores"] == {"0": 0.25}


def test_other_tools_are_another_run(recipe, capsys):
    assert main(["train", *recipe]) == 0
    Path("examples/vault.py").write_text(Path("examples/vault.py").read_text().replace("1, False", "2, False"))
    assert main(["train", *recipe]) == 2
    assert "the tools' code has changed" in capsys.readouterr().err


def test_an_environment_without_a_reward_needs_one(recipe, capsys):
    Path("room.py").write_text("class Room:\n    def reset(self, **_): ...\n")
    assert main(["train", *recipe, "--environment_factory", "room.py:Room"]) == 2
    assert "get_reward" in capsys.readouterr().err


def test_kept_episodes_give_grpos_update_and_are_reset_once(tmp_path, monkeypatch):
    class Counted(Vault):
        def reset(self, owner, **_):
            resets.append(owner)
            return super().reset(owner)

    def change(owners, *classes):
        rows = [{"prompt": [{"role": "user", "content": f"That of {owner}."}], "owner": owner} for owner in owners]
        extra = {"train_dataset": Dataset.from_list(rows), "processing_class": agent_tokenizer(), "reward_funcs": None}
        extra |= {"tools": [lookup], "environment_factory": Counted}
        resets.clear()
        options = {"per_device_train_batch_size": 8, "max_completion_length": 200}
        return weight_change(make_trainer(tmp_path, None, *classes, extra=extra, **options))

    resets = []
    act_as_an_agent(monkeypatch)
    expected = change(["ada", "bo"], GRPOTrainer, GRPOConfig)
    assert relative_error(change(["di", "ada", "do", "bo"], DynamicSamplingTrainer), expected) < 1e-4
    assert resets == [owner for owner in ["di", "ada", "do", "bo"] for _ in range(4)]
