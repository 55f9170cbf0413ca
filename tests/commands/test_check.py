"""`trl-zvp check`, on a real worker that the tests share."""

import os
import re
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from trl import GRPOTrainer

from tests.agents import act_as_an_agent, save_agent
from tests.support import flags, relative_error, tiny_model
from tests.vllm_stand_in import vllm_stand_in
from trl_zvp.cli import main
from trl_zvp.commands import pool
from trl_zvp.commands.check import command, measurements
from trl_zvp.commands.check.batches import Batches
from trl_zvp.trainers.advantages import Advantages
from trl_zvp.trainers.hooks.profiling import ScriptedBatch
from trl_zvp.trainers.hooks.training import TrainingHooks

DOUBLED = "--per_device_train_batch_size 8 --gradient_accumulation_steps 1"
LORA = {"use_peft": True, "lora_dropout": 0.3, "lora_target_modules": "all-linear"}


@pytest.fixture
def recipe(tmp_path, model_dir, problem_file):
    def recipe(model=model_dir, data=problem_file, **changes):
        usual = {"activation_checkpointing": False, "per_device_train_batch_size": 8}
        return flags(tmp_path / "run", model, data, **usual | changes)

    return recipe


@pytest.fixture
def check(recipe, started, capsys):
    """Gives the exit status, and the output on one line."""

    def check(**changes):
        status = main(["check", *recipe(**changes)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return check


def test_a_sound_recipe_passes_and_leaves_its_run_folder_alone(check, tmp_path, hub):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "_command.json").write_text("reading this would fail")
    outward = {"push_to_hub": True, "report_to": "wandb", "log_completions": True, "save_strategy": "steps"}
    batches = {"steps_per_generation": 4, "max_steps": -1, "num_train_epochs": 3, "beta": 0.1, "loss_type": "bnpo"}
    status, said = check(hub_token="hunter2", method="ds", save_steps=1, **LORA, **outward, **batches)
    assert status == 0
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["_command.json"]
    assert "Checkpoint: saves, and training resumes" in said and "Timing our step [00:0" in said
    assert "32 responses of 10 tokens" in said and "tuned head and packed rows" in said
    assert float(re.search(r"error is (\S+),", said)[1]) < 1e-4
    assert re.search(r"trl-zvp( [\d.]+){4} GRPOTrainer( [\d.]+){4}", said)
    assert "timed on 8 responses, of the 32 in a rollout batch, and scaled up" in said
    assert (
        re.search(r"at least \S+ hours for 12 steps", said)
        and "Next: trl-zvp train --output_dir" in said
        and "hunter2" not in said
    )


def test_a_wrong_gradient_fails(check, started):
    def scale(monkeypatch):
        right = Advantages.__call__
        monkeypatch.setattr(Advantages, "__call__", lambda *given: 1.03 * right(*given))

    started.patch(scale)
    status, said = check(**LORA)
    assert status == 1 and "doesn't match GRPOTrainer's. The relative error is 0.03," in said


def test_a_wrong_gradient_of_loras_first_matrix_fails(check, started):
    """It is zero in a new adapter."""

    def negate(monkeypatch):
        def step(self, *given):
            loss = right(self, *given)
            for name, weight in self.model.named_parameters():
                if "lora_A" in name:
                    weight.grad.neg_()
            return loss

        right = TrainingHooks.training_step
        monkeypatch.setattr(TrainingHooks, "training_step", step)

    started.patch(negate)
    status, said = check(**LORA)
    assert status == 1 and "doesn't match" in said


@pytest.mark.parametrize(
    ("method", "cause"), [("_save_checkpoint", "failed: ZeroDivisionError"), ("_load_from_checkpoint", "other weights")]
)
def test_a_checkpoint_that_does_not_save_or_load_fails(check, started, method, cause):
    def broken(*_, **__):
        return 1 / (method != "_save_checkpoint")

    started.patch(lambda monkeypatch: monkeypatch.setattr(GRPOTrainer, method, broken))
    status, said = check()
    assert status == 1 and cause in said


@pytest.mark.parametrize(
    ("method", "advice"),
    [("_generate", "sampling .* steps_per_generation"), ("_compute_loss", "update .* per_device_train_batch_size")],
)
def test_out_of_memory_fails_with_the_setting_to_lower(check, started, tmp_path, method, advice):
    def run_out(*_):
        raise torch.OutOfMemoryError("planted")

    started.patch(lambda monkeypatch: monkeypatch.setattr(GRPOTrainer, method, run_out))
    status, said = check()
    assert status == 1 and re.search(f"doesn't fit. Memory ran out during {advice}", said)
    assert not (tmp_path / "run").exists()


def test_a_killed_process_counts_as_out_of_memory(recipe, monkeypatch, capsys):
    monkeypatch.setattr(pool, "_submit", lambda worker, *_: worker.submit(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    status, said = main(["check", *recipe()]), capsys.readouterr().err
    assert status == 1 and "doesn't fit" in said and "smaller model" in said


def test_the_memory_is_that_of_the_worst_step(recipe, tmp_path, monkeypatch):
    data = tmp_path / "uneven.csv"
    data.write_text("problem,answer\n" + "".join(f"{'a' * n}?,1\n" for n in (3, 30, 5, 40, 7, 20, 9, 10)))
    right, decoded, trained = measurements.CheckedRecipe.build, [], []

    @contextmanager
    def build(self):
        def note(_, __, given, output):
            if (cache := given.get("cache", given.get("past_key_values"))) is not None:
                decoded.append((len(cache.layers[0].keys), cache.get_seq_length(), bool(trainer.optimizer.state)))
            elif "labels" in given:
                trained.append(given["attention_mask"].sum(dim=1).tolist())

        with right(self) as (trainer, profiler):
            trainer.model.register_forward_hook(note, with_kwargs=True)
            yield trainer, profiler

    monkeypatch.setattr(measurements.CheckedRecipe, "build", build)
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": 9, "max_rollouts": 60}
    worst = measurements.memory(recipe(data=data, prompt_template="raw", optim="adamw_torch", **batches), tmp_path)
    assert worst.longest_prompt == 41 and max(decoded) == (12, 41 + 9, True)
    assert trained == [[41 + 10] * 4, [31 + 10] * 4]
    assert worst.batches == Batches(4, 3, 12, 4, 1, updates=5, budgeted=True, device="cpu")


def test_the_memory_holds_a_bf16_models_weights_in_float32(recipe, tmp_path):
    worst = measurements.memory(recipe(bf16=True, dtype="bfloat16", optim="adamw_torch"), tmp_path)
    # The weight, its gradient and Adam's two moments.
    assert worst.has_float32_weights and worst.trained == pytest.approx(4 * 4 * tiny_model().num_parameters(), rel=0.01)


BF16 = {"bf16": True, "dtype": "bfloat16"}


@pytest.mark.parametrize("changes", [BF16, LORA | {"load_in_4bit": True}, LORA | {"method": "maxrl"}], ids=str)
def test_the_gradient_matches_and_both_trainers_hold_float32_weights(recipe, tmp_path, monkeypatch, changes):
    trained, dtypes = measurements._trained, set()

    def noting(trainer):
        dtypes.update(weight.dtype for weight in trained(trainer))
        return trained(trainer)

    monkeypatch.setattr(measurements, "_trained", noting)
    ours = measurements.gradient(recipe(**changes), tmp_path, 8)
    stock = measurements.gradient(recipe(**changes), tmp_path, 8, ours.batch)
    assert ours.is_half == ("method" not in changes) and dtypes == {torch.float32}
    assert relative_error(ours.entries, stock.entries) < (0.1 if ours.is_half else 1e-4)


def test_vllm_samples_the_timed_steps(recipe, tmp_path, monkeypatch):
    retired, given = [], recipe(use_vllm=True, vllm_mode="colocate", max_completion_length=4)
    monkeypatch.setattr(measurements, "retire_worker", lambda: retired.append(True))
    with vllm_stand_in():
        assert measurements.memory(given, tmp_path).batches.responses == 8
        for stock in (False, True):
            batch = measurements.timing(given, tmp_path, 8, stock).batch
            assert max(map(len, batch.responses)) == 4 and bool(retired) == stock


def test_an_agent_calls_its_tools_in_the_timed_step(recipe, tmp_path, monkeypatch):
    act_as_an_agent(monkeypatch)
    (tmp_path / "tools.py").write_text(
        'def lookup(owner: str) -> int:\n    """Find a code.\n\n    Args:\n        owner: Who.\n    """\n    return 7\n'
    )
    (tmp_path / "codes.csv").write_text("problem,answer\nThe code of ann,7\nThe code of bob,7\n")
    task = {"tools": f"{tmp_path}/tools.py:lookup", "max_completion_length": 100, "prompt_template": "user"}
    given = recipe(save_agent(tmp_path / "agent"), tmp_path / "codes.csv", **task)
    batch = measurements.timing(given, tmp_path, 8).batch
    assert [0 in mask for mask in batch.masks] == [True, False] * 4
    assert measurements.timing(given, tmp_path, 8, on=batch).batch == batch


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
        return measurements.Timing(ScriptedBatch([], [[1]] * 8, []), seconds)

    def run(title, measurement, more, **_):
        which = "--per_device_train_batch_size" in more
        if peak[which] is None:
            raise command._DoesNotFit
        return timed(update[which]) if measurement else SimpleNamespace(peak=peak[which], capacity=10)

    plan, args = Batches(4, 2, 8, 4, 1, 1), command.parse_recipe(recipe(), training=False).args
    runner = SimpleNamespace(run=run, memory=lambda more: run("", None, more))
    flags = command._find_faster(runner, list(command._settings_to_try(args, plan, True)), plan, timed(10))
    assert flags == (advised or "") and ("found no faster" in capsys.readouterr().out) == (advised is None)


def test_the_arithmetic_of_the_hours():
    # A step trains on 32 responses. A batch of 128 is used twice, so a step samples 16 anew.
    plan = Batches(micro_batch=4, accumulation=8, responses=128, group=8, iterations=2, updates=900)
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
