"""`trl-zvp check`. Its trials run in this process, except where the end of a process is the subject."""

import io
import json
import os
import re
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest
import torch
from trl import GRPOTrainer

from tests.agents import act_as_an_agent, save_agent
from tests.support import flags
from tests.vllm_stand_in import vllm_stand_in
from trl_zvp.cli import main
from trl_zvp.commands.check import command, trials
from trl_zvp.commands.check.plan import Plan
from trl_zvp.commands.compare.process import Child
from trl_zvp.errors import InputError
from trl_zvp.trainers.advantages import Advantages
from trl_zvp.trainers.hooks.training import TrainingHooks

DOUBLED = "--per_device_train_batch_size 8 --gradient_accumulation_steps 1"
LORA = {"use_peft": True, "lora_dropout": 0.3, "lora_target_modules": "all-linear"}


class InThisProcess:
    def __init__(self, call, log, gpu):
        self.call = call

    def outcome(self):
        try:
            with patch.dict(os.environ), redirect_stdout(io.StringIO()):
                return {"result": json.loads(json.dumps(self.call()))}
        except (InputError, torch.OutOfMemoryError) as error:
            return {"error": f"{type(error).__name__}: {error}", "bad_input": isinstance(error, InputError)}

    def stop(self):
        pass


@pytest.fixture
def recipe(tmp_path, model_dir, problem_file):
    def recipe(model=model_dir, data=problem_file, **changes):
        usual = {"activation_checkpointing": False, "per_device_train_batch_size": 8}
        return flags(tmp_path / "run", model, data, **usual | changes)

    return recipe


@pytest.fixture
def check(recipe, monkeypatch, capsys):
    """Gives the exit status, and the output on one line."""
    monkeypatch.setattr(command, "Child", InThisProcess)

    def check(**changes):
        status = main(["check", *recipe(**changes)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return check


def test_a_sound_recipe_passes_and_leaves_its_run_folder_alone(check, tmp_path, hub):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "_command.json").write_text("reading this would fail")
    outward = {"push_to_hub": True, "report_to": "wandb", "log_completions": True, "save_strategy": "steps"}
    batches = {"steps_per_generation": 4, "max_steps": -1, "num_train_epochs": 3, "beta": 0.1, "loss_type": "bnpo"}
    status, said = check(method="ds", save_steps=1, **LORA, **outward, **batches)
    assert status == 0
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["_command.json"]
    assert "32 responses of 10 tokens" in said and "tuned head and packed rows" in said
    assert float(re.search(r"error is (\S+),", said)[1]) < 1e-4
    assert re.search(r"trl-zvp( [\d.]+){4} GRPOTrainer( [\d.]+){4}", said)
    assert "timed on 16 responses, of the 32 in a rollout batch, and scaled up" in said
    assert re.search(r"at least \S+ hours for 12 steps", said) and "found no faster setting" in said


def test_a_wrong_gradient_fails(check, monkeypatch):
    right = Advantages.__call__
    monkeypatch.setattr(Advantages, "__call__", lambda *given: 1.03 * right(*given))
    status, said = check(**LORA)
    assert status == 1 and "doesn't match GRPOTrainer's. The relative error is 0.03," in said


def test_a_wrong_gradient_of_loras_first_matrix_fails(check, monkeypatch):
    """It is zero in a new adapter."""
    right = TrainingHooks.training_step

    def step(self, *given):
        loss = right(self, *given)
        for name, weight in self.model.named_parameters():
            if "lora_A" in name:
                weight.grad.neg_()
        return loss

    monkeypatch.setattr(TrainingHooks, "training_step", step)
    status, said = check(**LORA)
    assert status == 1 and "doesn't match" in said


@pytest.mark.parametrize(
    ("method", "advice"),
    [("_generate", "sampling .* steps_per_generation"), ("_compute_loss", "update .* per_device_train_batch_size")],
)
def test_out_of_memory_fails_with_the_setting_to_lower(check, monkeypatch, tmp_path, method, advice):
    def run_out(*_):
        raise torch.OutOfMemoryError("planted")

    monkeypatch.setattr(GRPOTrainer, method, run_out)
    status, said = check()
    assert status == 1 and re.search(f"doesn't fit. Memory ran out during {advice}", said)
    assert not (tmp_path / "run").exists()


def test_a_killed_process_counts_as_out_of_memory(check, monkeypatch):
    def killed(*given):
        child = Child(*given)
        child.process.kill()
        return child

    monkeypatch.setattr(command, "Child", killed)
    status, said = check()
    assert status == 1 and "doesn't fit" in said and "smaller model" in said


def test_the_memory_is_that_of_the_worst_step(recipe, tmp_path, monkeypatch):
    data = tmp_path / "uneven.csv"
    data.write_text("problem,answer\n" + "".join(f"{'a' * n}?,1\n" for n in (3, 30, 5, 40, 7, 20, 9, 10)))
    right, decoded, trained = trials.Trial.build, [], []

    def build(self):
        trainer, profiler = right(self)

        def note(_, __, given, output):
            if (cache := given.get("cache", given.get("past_key_values"))) is not None:
                decoded.append((len(cache.layers[0].keys), cache.get_seq_length(), bool(trainer.optimizer.state)))
            elif "labels" in given:
                trained.append(given["attention_mask"].sum(dim=1).tolist())

        trainer.model.register_forward_hook(note, with_kwargs=True)
        return trainer, profiler

    monkeypatch.setattr(trials.Trial, "build", build)
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": 9, "max_rollouts": 60}
    worst = trials.memory(recipe(data=data, prompt_template="raw", optim="adamw_torch", **batches), tmp_path)
    assert worst["prompt"] == 41 and max(decoded) == (12, 41 + 9, True)
    assert trained == [[41 + 10] * 4, [31 + 10] * 4]
    assert worst["plan"] == Plan(4, 3, 12, 4, 1, updates=5, budgeted=True)


@pytest.mark.parametrize(
    "changes", [{"bf16": True, "dtype": "bfloat16"}, {"load_in_4bit": True}, {"method": "maxrl"}], ids=str
)
def test_the_gradient_matches(recipe, tmp_path, changes):
    given = recipe(**LORA, **changes)
    ours = trials.gradient(given, tmp_path, 8)
    assert ours["half"] == ("method" not in changes)
    assert trials.gradient(given, tmp_path, 8, ours)["error"] < (0.1 if ours["half"] else 1e-4)


def test_vllm_samples_the_timed_steps(check):
    with vllm_stand_in():
        status, said = check(use_vllm=True, vllm_mode="colocate", max_completion_length=4)
    assert status == 0 and "Ours had 4 tokens" in said


def test_an_agent_calls_its_tools_in_the_timed_step(recipe, tmp_path, monkeypatch):
    act_as_an_agent(monkeypatch)
    (tmp_path / "tools.py").write_text(
        'def lookup(owner: str) -> int:\n    """Find a code.\n\n    Args:\n        owner: Who.\n    """\n    return 7\n'
    )
    (tmp_path / "codes.csv").write_text("problem,answer\nThe code of ann,7\nThe code of bob,7\n")
    task = {"tools": f"{tmp_path}/tools.py:lookup", "max_completion_length": 100, "prompt_template": "user"}
    given = recipe(save_agent(tmp_path / "agent"), tmp_path / "codes.csv", **task)
    batch = trials.timing(given, tmp_path, 8)["batch"]
    assert [0 in mask for mask in batch.masks] == [True, False] * 4
    assert trials.timing(given, tmp_path, 8, on=batch)["batch"] == batch


@pytest.mark.parametrize(
    ("update", "peak", "advised"),
    [
        (
            (5, 4),
            (1, 1),
            f"--activation_checkpointing false {DOUBLED}",
        ),
        ((5, 4), (1, None), "--activation_checkpointing false"),
        ((5, 8), (9.5, 1), DOUBLED),
        ((9.5, 11), (1, 1), None),
    ],
)
def test_a_setting_is_advised_if_it_is_faster_and_fits(recipe, capsys, update, peak, advised):
    def timed(passes):
        seconds = dict.fromkeys(["sampling", "grading", "scoring", "optimizer"], 0) | {"passes": passes}
        return {"seconds": seconds, "batch": [[], [[1]] * 8]}

    def run(trial, more, **_):
        which = "--per_device_train_batch_size" in more
        if peak[which] is None:
            raise command._DoesNotFit
        return timed(update[which]) if trial is trials.timing else {"peak": peak[which], "capacity": 10}

    plan, args = Plan(4, 2, 8, 4, 1, 1), command.parse_recipe(recipe(), training=False).args
    command._find_faster(run, list(command._settings_to_try(args, plan, True)), plan, timed(10))
    said = capsys.readouterr().out
    assert said.endswith(f"flags:\n  {advised}\n") if advised else "found no faster" in said


def test_the_arithmetic_of_the_hours():
    # A step trains on 32 responses. A batch of 128 is used twice, so a step samples 16 anew.
    plan = Plan(micro_batch=4, accumulation=8, responses=128, group=8, iterations=2, updates=900)
    assert [plan.part(wanted) for wanted in (1, 9, 16, 256)] == [8, 16, 16, 128]
    step = plan.step({"sampling": 10, "grading": 1, "scoring": 2, "passes": 3, "optimizer": 0.5}, part=8)
    assert step == [20, 2, 4 + 12 + 0.5]
    assert plan.duration(38).startswith("about 9.50 hours for 900 steps")
    assert plan._replace(has_rounds=True).duration(38).startswith("at least 9.50 hours")
    assert plan._replace(max_hours=1.9).duration(38).endswith("after 1.9 hours, and at most 180 steps.")
    assert "steps may be fewer" in plan._replace(has_rounds=True, budgeted=True).duration(38)


def test_what_cannot_be_checked_is_refused(check, monkeypatch):
    status, said = check(use_vllm=True, vllm_mode="server")
    assert status == 2 and "your vLLM server" in said
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, said = check()
    assert status == 2 and "one process" in said
