"""What was written against commit 6b5319b, or stored with it, still works."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from trl import GRPOConfig

import trl_zvp
from tests.hub_server import TOKEN
from tests.released.make import EVALUATION, METHODS, command, interface
from trl_zvp.cli import main

V1 = Path(__file__).with_name("v1")
RELEASED = json.loads((V1 / "interface.json").read_text())
# Unset, it is 0 for rewards of 0 and 1 or of -1 and 1, and no longer calls a tie at 0.1 right.
CORRECTED = {"zvp_reward_threshold"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_keeps_its_import_paths_and_parameters(name):
    released, now = RELEASED["names"][name], interface()["names"][name]
    assert getattr(importlib.import_module(released["module"]), name) is getattr(trl_zvp, name)
    before, after = released.get("parameters", []), now.get("parameters", [])
    assert [parameter for parameter in after if parameter in before] == before
    assert all(
        kind == "KEYWORD_ONLY" and default != "_empty" for _, kind, default in (p for p in after if p not in before)
    )


def test_flags_and_config_keys():
    now = interface()
    for name, options in RELEASED["flags"].items():
        assert set(options) <= set(now["flags"][name])
    for config, keys in RELEASED["keys"].items():
        assert keys.keys() <= now["keys"][config].keys()
        assert {key for key in keys if keys[key] != now["keys"][config][key]} <= CORRECTED


@pytest.mark.parametrize("method", METHODS)
def test_a_run_resumes_to_the_weights_of_that_release(stored, method):
    assert main(command(method, 4)) == 0
    expected = load_file(f"{method}_after_4.safetensors")
    torch.testing.assert_close(load_file(f"{method}/model.safetensors"), expected, rtol=0, atol=1e-4)
    before = json.loads(Path(f"{method}_after_4.json").read_text())
    now = json.loads(Path(method, "checkpoint-4", "rollout_state.json").read_text())
    assert all(now[name] == value for name, value in before.items() if name != "format_version")


def test_the_pickled_arguments(stored):
    args = torch.load("zvp/training_args.bin", weights_only=False)
    assert (
        isinstance(args, trl_zvp.ZVPConfig) and isinstance(args, trl_zvp.GRESOConfig) and isinstance(args, GRPOConfig)
    )
    assert (args.zvp_alpha, args.max_steps, args.to_dict()["greso_p_easy"]) == (0.1, 2, 0.5)


def test_an_evaluation_is_taken_up_and_not_repeated(stored):
    samples = Path("zvp/eval/samples.jsonl").read_text()
    assert main(["eval", "--model_name_or_path", "zvp", *EVALUATION]) == 0
    assert Path("zvp/eval/samples.jsonl").read_text() == samples


def test_the_runs_are_reported(stored):
    page = trl_zvp.write_report(METHODS).read_text()
    assert all(f"<td>{method}</td>\n<td>{method}</td>" in page for method in METHODS)
    assert "Acc@2" in page and "advantages from" in page


def test_a_run_is_pushed_with_its_scores(stored, hub):
    trl_zvp.push_run("zvp", "user/model", token=TOKEN)
    files = hub.repos["user/model"]
    assert files["model.safetensors"] == Path("zvp/model.safetensors").read_bytes()
    assert {r.metric_type for r in ModelCard(files["README.md"].decode()).data.eval_results} == {"acc@2", "pass@2"}
