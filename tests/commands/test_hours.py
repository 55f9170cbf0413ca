"""`max_hours`, `keep_best`, the closing sentence of `train`, and the probe's pass rates."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests.support import flags, make_trainer, prompts_dataset, step_logs
from trl_zvp import InputError, load_problems
from trl_zvp.cli import main
from trl_zvp.method.gains import Gain


@pytest.fixture(autouse=True)
def an_hour_for_each_update(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    clock = SimpleNamespace(monotonic=itertools.count(0, 3600).__next__, perf_counter=lambda: 0.0)
    monkeypatch.setattr("trl_zvp.callbacks.budget.time", clock)


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 2}, [0, 0.5, 0.5, 0.25]),
        ({"warmup_steps": 0.5}, [0, 0.5, 1, 0.5]),
        ({"max_steps": 2}, [1, 0.5]),
    ],
)
def test_the_schedule_follows_the_hours(tmp_path, changes, rates):
    """The fifth hour is kept for the last evaluation and checkpoint."""
    shares = []

    def progress(row, trainer_state, **_):
        shares.append(trainer_state.global_step / trainer_state.max_steps)
        return row

    options = {"max_steps": -1, "max_hours": 5, "lr_scheduler_type": "linear"} | changes
    (trainer := make_trainer(tmp_path, extra={"reward_funcs": progress}, **options)).train()
    assert [log["learning_rate"] / 0.1 for log in step_logs(trainer)] == pytest.approx(rates, abs=1e-5)
    assert shares == [step / len(rates) for step in range(len(rates))]


def test_a_share_of_the_steps_is_a_share_of_the_hours(tmp_path):
    shares = {"logging_steps": 0.25, "save_steps": 0.5, "eval_steps": 0.5, "save_strategy": "steps"}
    extra = {"eval_dataset": prompts_dataset(1)}
    trainer = make_trainer(tmp_path, extra=extra, max_steps=-1, max_hours=9, eval_strategy="steps", **shares)
    trainer.train()
    assert [log["step"] for log in step_logs(trainer)] == [2, 4, 6, 8]
    assert [log["step"] for log in trainer.state.log_history if "eval_accuracy" in log] == [4, 8]
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-8"]


@pytest.mark.filterwarnings("always::trl_zvp.errors.ZVPWarning")
def test_the_hours_count_across_calls(model_dir, problem_file, capsys):
    def updates(hours):
        changes = {"max_steps": -1, "max_hours": hours, "save_strategy": "steps", "lr_scheduler_type": "linear"}
        assert main(["train", *flags("run", model_dir, problem_file, **changes)]) == 0
        return json.loads(Path("run/trainer_state.json").read_text())["global_step"], capsys.readouterr().err

    assert updates(3)[0] == 2
    steps, said = updates(3)
    assert steps == 2 and "it is finished" in said
    assert updates(6)[0] == 5
    logs = json.loads(Path("run/trainer_state.json").read_text())["log_history"]
    assert [log["learning_rate"] for log in logs if "loss" in log] == pytest.approx([0.1, 0.05, 0.01, 0.01, 0.01])


@pytest.fixture
def peaks_at_two(model_dir):
    Path("sums.csv").write_text("problem,answer\n" + "".join(f"{a}?,{a}\n" for a in range(16)))
    Path("test.csv").write_text("problem,answer\n" + "".join(f"{a}!,{a}\n" for a in range(16)))
    Path("peak.py").write_text(
        "def reward(solution, trainer_state, **_):\n    most = [4, 6, 14, 2, 2][trainer_state.global_step]\n"
        "    return [float(int(s) < most) if i % 4 else 0.0 for i, s in enumerate(solution)]\n"
    )
    changes = {
        "reward_funcs": "peak.py:reward",
        "eval_dataset_name": "test.csv",
        "max_steps": 4,
    }
    return ["train", *flags("run", model_dir, "sums.csv", **changes)]


def test_train_ends_by_comparing_with_the_start_also_after_a_resume(peaks_at_two, capsys):
    assert main([*peaks_at_two, "--max_steps", "1", "--save_strategy", "steps"]) == 0
    assert "from 18.8% at the start to 28.1%: +9.4 points (95% interval -4.3 to +23.0" in capsys.readouterr().err
    assert main([*peaks_at_two, "--max_steps", "2", "--save_strategy", "steps"]) == 0
    last = capsys.readouterr().err.splitlines()[-3:]
    assert (
        "from 18.8% at the start to 65.6%" in last[0]
        and "It beats the starting model" in last[0]
        and "top_p 1.0" in last[1]
    )


SELDOM_SAVED = "--load_best_model_at_end --eval_strategy steps --eval_steps 1 --save_strategy steps --save_steps 4"


@pytest.mark.parametrize("how", ["--keep_best", SELDOM_SAVED])
def test_keep_best(peaks_at_two, how):
    assert main([*peaks_at_two, *how.split()]) == 0
    saved, best, last = (load_file(f"run/{name}/model.safetensors") for name in (".", "checkpoint-2", "checkpoint-4"))
    assert all(saved[name].equal(best[name]) for name in saved) and not saved["lm_head.weight"].equal(
        last["lm_head.weight"]
    )
    assert json.loads(Path("run/training_setup.json").read_text())["update"] == 2


def test_keep_best_needs_held_out_data(tmp_path):
    with pytest.raises(InputError, match="keep_best needs held-out data"):
        make_trainer(tmp_path, keep_best=True).train()
    make_trainer(tmp_path, keep_best=True, extra={"eval_dataset": {"a": prompts_dataset(1)}}).train()


def test_few_problems_that_agree_prove_nothing():
    nothing, everything = ({"accuracy": [x] * 3, "reward": [x] * 3} for x in (0.0, 1.0))
    assert "not been shown to beat" in str(Gain.of(nothing, everything)) and Gain.of(nothing, nothing).high == 1


def test_the_probes_pass_rates_filter_the_data(model_dir, problem_file, capsys):
    Path("some.py").write_text(
        "def reward(solution, **_):\n    return [float(i % 4 < int(s) % 5) for i, s in enumerate(solution)]\n"
    )
    command = ["probe", *flags("run", model_dir, problem_file, reward_funcs="some.py:reward", pass_rates="rates.jsonl")]
    assert main(command) == 0
    rows = [json.loads(line) for line in Path("rates.jsonl").read_text().splitlines()]
    assert [row["pass_rate"] for row in rows] == [0.25, 0.5, 0.75, 1, 0, 0.25, 0.5, 0.75]
    assert load_problems("rates.jsonl")["prompt"] == load_problems(problem_file)["prompt"]
    assert main(command) == 2 and "exists already" in capsys.readouterr().err and not Path("run").exists()
