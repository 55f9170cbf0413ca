"""A folder that is used twice."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch

from tests.released.make import command
from tests.support import ROOT, flags, make_trainer, tiny_model
from trl_zvp import evaluate_model
from trl_zvp.cli import main
from trl_zvp.store.folders import owning

REWARD = "def mine(completion_ids, **_):\n    return [float(ids[0] % 2) for ids in completion_ids]\n"


@pytest.fixture
def train(tmp_path, model_dir, monkeypatch, capsys):
    """Runs the command, and gives its exit status and its errors. One update has been trained."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_dir, "model")
    Path("rewards.py").write_text(REWARD)
    Path("sums.csv").write_text("problem,answer,other\n" + "".join(f"{a}+1?,{a + 1},0\n" for a in range(8)))

    def run(data="sums.csv", **changes):
        changes = {"save_strategy": "steps", "reward_funcs": "rewards.py:mine"} | changes
        return main(["train", *flags("run", "model", data, **changes)]), capsys.readouterr().err

    assert run()[0] == 0
    return run


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_any_changed_setting_is_named_and_nothing_is_touched(train):
    before = contents()
    changes = {"beta": 0.1, "temperature": 0.5, "max_completion_length": 5, "loss_type": "grpo", "num_iterations": 2}
    changes |= {"answer_column": "other", "top_k": 5, "zvp_collapse_guard": True, "system_prompt": "Hi"}
    for more in ({}, {"max_steps": 2}, {"resume_from_checkpoint": True}):
        status, errors = train(**changes, **more)
        assert status == 2 and all(f"{name} was" in errors for name in changes)
    assert train()[0] == train(logging_steps=5)[0] == 0
    assert contents() == before


@pytest.mark.parametrize("what", ["the data", "the starting model", "the reward code"])
def test_a_replaced_input_is_named(train, what):
    if what == "the data":
        Path("sums.csv").write_text(Path("sums.csv").read_text().replace("7+1?,8", "7+1?,9"))
    elif what == "the starting model":
        tiny_model(initializer_range=0.1).save_pretrained("model")
    else:
        Path("rewards.py").write_text(REWARD.replace("% 2", "% 3"))
    status, errors = train(max_steps=2)
    assert status == 2 and f"{what} has changed" in errors


def test_harmless_changes_resume(train):
    Path("sums.csv").rename("moved.csv")
    Path("rewards.py").write_text("# A comment.\n" + REWARD)
    smaller = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    status, errors = train("moved.csv", max_steps=2, save_total_limit=1, entropy_backend="trl", **smaller)
    assert status == 0 and "Resuming from run/checkpoint-1" in errors


@pytest.mark.parametrize(
    "how", [{"resume_from_checkpoint": True}, {"resume_from_checkpoint": "run/checkpoint-1", "output_dir": "new"}]
)
def test_a_new_learning_rate_is_never_dropped_in_silence(train, how):
    assert "resume_from_checkpoint" not in train(learning_rate=0.5, max_steps=2)[1]
    status, errors = train(learning_rate=0.5, max_steps=2, **how)
    assert status == 2 and "learning_rate was 0.1, is now 0.5" in errors and "--model_name_or_path" in errors


def test_a_finished_model_is_replaced_only_on_request(train):
    shutil.rmtree("run/checkpoint-1")
    before = contents()
    assert [
        train(**changes)[0] for changes in ({}, {"max_steps": 2}, {"seed": 1}, {"resume_from_checkpoint": False})
    ] == [0, 2, 2, 0]
    assert train(output_dir="model")[0] == train(output_dir="model", overwrite=True)[0] == 2
    assert contents() == before
    Path("model/chat_template.jinja").unlink()
    Path("run/notes.txt").touch()
    assert train(use_peft=True, overwrite=True, prompt_template="raw")[0] == 0
    left = [path.name for path in Path("run").iterdir() if path.suffix in (".safetensors", ".jinja", ".txt")]
    assert sorted(left) == ["adapter_model.safetensors", "notes.txt"]
    assert Path("run/adapter_model.safetensors").stat().st_mode == Path("run/notes.txt").stat().st_mode


def test_a_folder_of_the_users_own_files_is_refused(train):
    Path("README.md").write_text("Mine.")
    status, errors = train(output_dir=".", overwrite=True)
    assert (status, Path("README.md").read_text()) == (2, "Mine.") and "already holds README.md" in errors


def test_overwriting_a_scripts_run_spares_the_users_readme(train):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("Mine.")
    make_trainer("mine").save_model()
    assert (train(output_dir="mine", overwrite=True)[0], Path("mine/README.md").read_text()) == (0, "Mine.")


def test_a_folder_of_format_version_1_notices_a_setting_that_it_only_pickled(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "released" / "v1", tmp_path / "v1"))
    assert main([*command("zvp", 4), "--temperature", "0.5"]) == 2
    assert "another run: temperature was 1.0, is now 0.5. " in capsys.readouterr().err


def test_a_supervised_stage_is_reported_and_the_next_command_is_named(train):
    Path("test.csv").write_text("problem,answer\n" + "".join(f"{a}+2?,{a + 2}\n" for a in range(4)))
    stage = {"output_dir": "staged", "sft_column": "other", "sft_steps": 2, "eval_dataset_name": "test.csv"}
    status, errors = train(**stage)
    stages = json.loads(Path("staged/held_out.json").read_text())["stages"]
    start, supervised, end = (f"{fmean(stages[name]['accuracy']):.1%}" for name in ("start", "sft", "final"))
    assert status == 0 and f"{start} at the start, {supervised} after the supervised stage, {end} at the end" in errors
    assert re.fullmatch(r"Next: trl-zvp (report|push) staged.*", errors.splitlines()[-1])
    assert "2 updates on 8 worked responses" in Path("staged/README.md").read_text()
    assert "sft_steps was 2" in train(**stage | {"sft_steps": 3}, max_steps=2, resume_from_checkpoint=True)[1]


def test_one_writer_and_no_stale_lock(train):
    code = "from pathlib import Path; from trl_zvp.store.folders import owning as s\n"
    code += "with s(Path('run')), s(Path('run/eval')): print(flush=True); input()"
    evaluate = ["eval", "--model_name_or_path", "run", "--benchmarks", "sums.csv", "--max_completion_length", "2"]
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        status, errors = train(max_steps=2)
        assert main(["export", "run", "--dtype", "bfloat16", "--output_dir", "run"]) == 2
        assert (status, main(evaluate)) == (2, 2) and "Another command is writing" in errors
        other.kill()
    assert (train(max_steps=2)[0], main(evaluate)) == (0, 0)
    assert json.loads(Path("run/eval/results.json").read_text())["update"] == 2
    with owning(Path("run/eval")), pytest.raises(ValueError, match="Another command"):
        evaluate_model("run", "sums.csv")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_and_the_run_resumes(train, monkeypatch):
    save = torch.save
    with monkeypatch.context() as full:
        full.setattr(torch, "save", lambda data, path: save(data, "/dev/full" if "optimizer" in str(path) else path))
        status, errors = train(max_steps=2)
    assert status == 1 and "the disk is full" in errors
    assert "Resuming from run/checkpoint-1" in train(max_steps=2)[1]
