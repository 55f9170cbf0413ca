import json
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from trl import GRPOConfig, GRPOTrainer

from tests.support import MIXED, ROOT, Script, flags, make_trainer, relative_error, step_logs, weights
from trl_zvp import InputError, ZVPTrainer
from trl_zvp.cli import main
from trl_zvp.store.checkpoints import last_whole_checkpoint

SAVING = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3}
KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from trl_zvp.cli import main

save = torch.save
def save_half_and_die(data, path, **options):
    save(data, path, **options)
    if str(path).endswith(os.path.join("checkpoint-6", "optimizer.pt")):
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save_half_and_die
main(sys.argv[1:])
"""


def test_sigkill_in_the_middle_of_a_save(tmp_path, model_dir, problem_file):
    def command(name):
        changes = SAVING | {"max_steps": 8, "shuffle_dataset": True, "lr_scheduler_type": "linear"}
        reward = "tests.support.even_first_token"
        return ["train", *flags(tmp_path / name, model_dir, problem_file, reward_funcs=reward, **changes)]

    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *command("broken")], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert (tmp_path / "broken" / "checkpoint-6" / "model.safetensors").exists()
    assert last_whole_checkpoint(tmp_path / "broken").name == "checkpoint-4"

    assert main(command("broken")) == main(command("unbroken")) == 0
    resumed, unbroken = (load_file(tmp_path / name / "model.safetensors") for name in ("broken", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    history = json.loads((tmp_path / "broken" / "trainer_state.json").read_text())["log_history"]
    assert [log["rollouts"] for log in history if "loss" in log] == list(range(16, 129, 16))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"]
)
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, name, damage):
    make_trainer(tmp_path, Script(), **SAVING | {"max_steps": 2, "save_steps": 1}).train()
    path = tmp_path / "checkpoint-2" / name
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-40])
    assert last_whole_checkpoint(tmp_path).name == "checkpoint-1"


@pytest.mark.parametrize("step", [2, 4, 6])
def test_sampled_off_policy_runs_resume_exactly(tmp_path, step):
    """Step 2 is inside the first epoch, 4 at its end, and 6 at the end of the run."""

    def run(checkpoint):
        changes = {"max_steps": 6, "per_device_train_batch_size": 8, "steps_per_generation": 2, "shuffle_dataset": True}
        trainer = make_trainer(tmp_path, **SAVING | changes)
        trainer.train(checkpoint)
        return weights(trainer.model).tolist(), trainer.rollouts, trainer.generated_tokens

    assert run(None) == run(str(tmp_path / f"checkpoint-{step}"))


@pytest.mark.parametrize("grpo_first", [True, False])
def test_checkpoints_pass_between_grpo_and_zvp(tmp_path, grpo_first):
    order = [(GRPOTrainer, GRPOConfig), (ZVPTrainer,)][:: 1 if grpo_first else -1]
    first, second = (make_trainer(tmp_path, Script([MIXED] * 16), *c, **SAVING, max_steps=4) for c in order)
    start = weights(first.model)
    first.train()
    second.train(str(tmp_path / "checkpoint-2"))
    assert relative_error(weights(second.model) - start, weights(first.model) - start) < 1e-2
    assert step_logs(second)[-1].get("rollouts") == (64 if grpo_first else None)


def test_nothing_to_resume(tmp_path):
    with pytest.raises(InputError, match="no whole checkpoint"):
        make_trainer(tmp_path, Script()).train(resume_from_checkpoint=True)


def test_a_saved_model_loads_without_this_package(tmp_path):
    trainer = make_trainer(tmp_path, Script())
    trainer.train()
    trainer.save_model()
    code = (
        "import sys; sys.modules['trl_zvp'] = None; from transformers import AutoModelForCausalLM as Model; "
        "print(Model.from_pretrained('.').lm_head.weight[5, 5].item())"
    )
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True).stdout
    assert float(printed) == trainer.model.lm_head.weight[5, 5].item()
