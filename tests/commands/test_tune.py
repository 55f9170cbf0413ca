"""`tune`, and `compare --tune`. Time passes only with updates and loads, so every machine makes the same runs."""

import json
import math
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import yaml
from huggingface_hub import ModelCard

from tests.support import TOKENIZER, settings
from trl_zvp import InputError, tune, write_report
from trl_zvp.callbacks.budget import Budget
from trl_zvp.cli import main
from trl_zvp.commands.compare.factory import CHOOSING, REPORTING, TrainerFactory
from trl_zvp.commands.compare.search import Search, next_index
from trl_zvp.commands.tune.choosing import winner_of
from trl_zvp.recipe import parse_recipe
from trl_zvp.store.record import trainer_record
from trl_zvp.trainers.hooks.held_out import HeldOutHooks
from trl_zvp.trainers.hooks.training import TrainingHooks


def walk(score):
    trials = {}
    while (index := next_index(trials, 0.2, 0.03)) is not None:
        trials[index] = score(index)
    return trials


@pytest.mark.parametrize("peak", range(-4, 5))
@pytest.mark.parametrize("width", [0.6, 1.5])
def test_the_search_finds_a_peak_up_to_100_times_away(peak, width):
    """Below the peak a rate does less and less, and well above it ruins the model."""
    trials = walk(lambda index: 0.0 if index > peak + 1 else 0.2 + 0.3 * math.exp(-(((index - peak) / width) ** 2)))
    assert max(trials, key=trials.get) == peak and len(trials) <= 7


def test_the_search_ends_where_nothing_learns_or_everything_fails():
    assert sorted(walk(lambda _: 0.2)) == list(range(-6, 7, 2)) and sorted(walk(lambda _: -math.inf)) == [-6, -4, -2, 0]


@pytest.mark.parametrize(("gain", "alpha"), [(0.001, 0.1), (0.1, 1.0)])
def test_alpha_moves_only_for_a_clear_gain(gain, alpha):
    def trial(accuracy):
        return {"accuracy": accuracy, "errors": {"accuracy": 0.01}, "alarms": []}

    search = Search("zvp", {"learning_rate": 1e-4, "zvp_alpha": 0.1}, trial(0.1))
    while point := search.next_point():
        search.trials[point] = trial(0.5 - 0.1 * abs(point[0] - 1) + gain * point[1])
    assert search.settings(search.best) == {"learning_rate": 3.2e-4, "zvp_alpha": alpha}


@pytest.mark.parametrize(("other_alarms", "winner"), [([], "grpo"), (["fell"], "zvp")])
def test_a_method_whose_reward_fell_wins_only_if_all_did(other_alarms, winner):
    def searched(label, accuracy, alarms):
        trial = {"accuracy": accuracy, "errors": {"accuracy": 0.01}, "alarms": alarms, "updates": 20}
        return Search(label, {"learning_rate": 1e-4}, trial, {(0, 0): trial})

    assert winner_of([searched("grpo", 0.2, other_alarms), searched("zvp", 0.3, ["fell"])])["winner"] == winner


@pytest.mark.parametrize(("reason", "following"), [("probability tensor contains `nan`", (-2, 0)), ("Timeout", None)])
def test_only_a_trial_that_diverged_says_something_of_its_rate(reason, following):
    start = {"accuracy": 0.2, "errors": {"accuracy": 0.01}}
    search = Search("grpo", {"learning_rate": 1e-4}, start, {(0, 0): {"failed": reason}})
    assert (search.next_point(), search.failure) == (following, reason)


def now():
    """A file's length is the time, so that the worker shares it."""
    return Path("clock").stat().st_size


def use_the_clock(monkeypatch):
    """A load takes 10 seconds, the sampling of some problems 1, and an update 5."""
    for module in ("callbacks.budget", "commands.tune.command", "commands.compare.scoring", "commands.compare.job"):
        monkeypatch.setattr(f"trl_zvp.{module}.time", SimpleNamespace(monotonic=now, perf_counter=now))
    costs = [(TrainerFactory, "build", 10), (HeldOutHooks, "sample_groups", 1), (TrainingHooks, "training_step", 5)]
    for owner, name, seconds in costs:
        own = getattr(owner, name)

        def timed(*args, own=own, seconds=seconds, **kwargs):
            with Path("clock").open("a") as clock:
                clock.write("." * seconds)
            return own(*args, **kwargs)

        monkeypatch.setattr(owner, name, timed)


@pytest.fixture
def recipe(tmp_path, monkeypatch, model_dir, started):
    monkeypatch.chdir(tmp_path)
    for module in ("tune.command", "compare.schedule"):  # the plots take longer than the runs
        monkeypatch.setattr(f"trl_zvp.commands.{module}.write_report", lambda *_: "report.html")
    Path("clock").touch()
    use_the_clock(monkeypatch)
    started.patch(use_the_clock)
    Path("train.csv").write_text("problem,answer\n" + "".join(f"Q{a}?,{a}\n" for a in range(8)))
    Path("test.csv").write_text("problem,answer\n" + "".join(f"Q{a}?,{a}\n" for a in range(10, 42)))
    values = settings("unused", model_name_or_path=model_dir, dataset_name="train.csv", eval_dataset_name="test.csv")
    values |= {"reward_funcs": "tests.support.even_first_token", "max_completion_length": 1, "optim": "adamw_torch"}
    Path("recipe.yaml").write_text(yaml.safe_dump(values | {"learning_rate": 1e-4, "max_steps": 12, "env": {"A": "b"}}))
    monkeypatch.setenv("A", "b")
    return ["tune", "--config", "recipe.yaml", "--methods", "grpo", "--output_dir", "out"]


def stored(name="tuning.json"):
    return json.loads(Path("out", name).read_text())


def test_from_a_rate_far_too_low_to_a_better_model_in_time(recipe, started, capsys):
    command = [*recipe, "--hours", "0.14", "--epsilon", "0.3"]
    assert main(command) == 0
    result, last = stored(), capsys.readouterr().out.splitlines()[-3:]
    assert 470 <= now() <= 504 and result["gain"]["low"] > 0 and result["settings"]["learning_rate"] >= 5e-4
    assert result["settings"]["learning_rate"] == max(result["trials"], key=lambda row: row["score"])["learning_rate"]
    assert last[0].startswith("The winner is grpo with learning_rate") and "It beats the starting model" in last[1]
    assert last[2] == "Next: trl-zvp push out/best --hub_model_id USER/NAME"

    (score,) = ModelCard.load("out/best/README.md").data.eval_results
    assert score.metric_value == result["gain"]["after"] and not list(Path("out/trials").rglob("*.safetensors"))
    assert "Score against learning rate" in write_report(["out"]).read_text()
    written = parse_recipe(["--config", "out/recipe.yaml"], training=False)
    assert (written.task.method, written.args.epsilon) == ("grpo", 0.3)
    assert written.args.learning_rate == result["settings"]["learning_rate"]
    assert main(["train", "--config", "out/recipe.yaml", "--max_steps", "1"]) == 0

    started.clear()
    assert main(command) == 0 and [name for name, _ in started] == ["start"] and stored() == result
    assert main([*command, "--epsilon", "0.4"]) == main([*command, "--methods", "zvp"]) == 2


def test_the_halves_share_no_problem_and_training_sees_only_the_one_that_chooses(recipe):
    def prompts(half):
        built = TrainerFactory(recipe[1:3], None, [], half).build({}, 0, Path("out"))
        return [set(map(str, data["prompt"])) for data in (built.held_out["held out"], built.trainer.eval_dataset)]

    (choosing, _), (reporting, seen) = prompts(CHOOSING), prompts(REPORTING)
    assert len(choosing) == len(reporting) == 16 and seen == choosing and not choosing & reporting


@pytest.mark.parametrize("stop_after", [1, 9])
def test_an_interrupted_long_run_goes_on_with_the_time_that_was_left(recipe, started, stop_after):
    Path("stops.py").write_text(
        "import os\ndef never(completions, trainer_state, **_):\n"
        f"    if os.path.isdir('out/best') and trainer_state.global_step == {stop_after} and os.getenv('STOP'):\n"
        "        raise KeyboardInterrupt\n    return [0.0] * len(completions)\n"
    )
    command = [*recipe, "--hours", "0.06", "--reward_funcs", "stops.py:never"]
    with patch.dict(os.environ, STOP="1"):
        assert main(command) == 130
    assert bool(list(Path("out/best").glob("checkpoint-[1-9]*"))) == (stop_after > 1)
    started.clear()
    assert main(command) == 0
    assert [name for name, _ in started] == ["start", "best"] and 190 <= now() <= 216
    assert stored()["summary"][-1].startswith("Nothing beat the start.")


def test_the_users_recipe_stays_and_no_secret_is_written(recipe, monkeypatch, capsys):
    monkeypatch.setattr("trl_zvp.commands.tune.command.write_report", write_report)
    Path("judge.py").write_text("def make(api_key):\n    return lambda completions, **_: [0.0] * len(completions)\n")
    Path("out").mkdir()
    own = {"extends": "../recipe.yaml", "reward_funcs": "judge.py:make(api_key='hunter2')", "max_rollouts": 999}
    Path("out/recipe.yaml").write_text(text := "# my notes\n" + yaml.safe_dump(own | {"env": {"A": "hunter2"}}))
    assert main([*recipe, "--config", "out/recipe.yaml", "--hours", "0.03", "--hub_token", "hunter2"]) == 0
    assert Path("out/recipe.yaml").read_text() == text and "hunter2" not in "".join(capsys.readouterr())
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == [Path("out/recipe.yaml")]
    task, args, _ = parse_recipe(["--config", "out/recipe-2.yaml"], training=False)
    assert (task.reward_funcs, args.max_rollouts, task.method) == ([own["reward_funcs"]], None, "grpo")


def test_a_short_time_goes_to_the_recipes_own_run_and_more_hours_go_on_from_it(recipe, started, capsys):
    command = [*recipe, "--methods", "grpo", "zvp", "right_only", "--hours"]
    assert main([*command, "0.04"]) == 0
    first, logs = stored(), stored("best/trainer_state.json")["log_history"]
    assert (first["winner"], first["settings"]["learning_rate"], first["trials"]) == ("zvp", 1e-4, [])
    assert "so the rate is the recipe's" in capsys.readouterr().out and stored("best/_score.json")["updates"] >= 16

    assert main([*command, "0.041"]) == 2 and stored() == first
    began = now()
    assert main([*command, "0.08"]) == 0
    assert 120 <= now() - began <= 288 - first["seconds"] and stored("best/_score.json")["updates"] >= 35
    assert stored("best/trainer_state.json")["log_history"][:10] == logs[:10]
    assert "so the rate is the recipe" in write_report(["out"]).read_text()
    assert {name for name, _ in started} == {"start", "best"} and not Path("out/recipe-2.yaml").exists()


def test_there_is_no_search_if_the_updates_prove_too_slow(recipe, started):
    assert main([*recipe, "--hours", "0.05"]) == 0
    assert [name for name, _ in started] == ["start", "pilot", "start", "best"]
    assert "the rate is the recipe's" in stored()["summary"][0]


@pytest.mark.parametrize("helps", [True, False])
def test_the_supervised_stage_is_kept_only_if_it_helps(recipe, started, helps):
    even, odd = sorted("ab", key=lambda letter: TOKENIZER.encode(letter)[0] % 2)
    rows = "".join(f"Q{a}?,{a},{even if helps else odd}\n" for a in range(8))
    Path("train.csv").write_text("problem,answer,worked\n" + rows)
    started.patch(lambda in_worker: in_worker.setattr(Budget, "_keep_to_the_hours", end_at_ten))
    stage = [
        "--sft_column",
        "worked",
        "--sft_steps",
        "6",
        "--sft_learning_rate",
        "0.03",
        "--max_completion_length",
        "2",
    ]
    with patch("trl_zvp.commands.compare.search._REACH", 0):
        assert main([*recipe, "--hours", "0.3", *stage]) == 0
    assert ("sft_steps" not in stored()["settings"]) == helps and len(started) == 6
    assert f"The supervised stage was {'kept' if helps else 'left out'}" in " ".join(stored()["summary"])
    assert any("sft_steps" in log for log in stored("best/trainer_state.json")["log_history"]) == helps


def end_at_ten(self, hours, args, state):
    state.max_steps = 10
    return 0.0


def test_bad_input(recipe):
    with pytest.raises(InputError, match=r"needs --hours 0\.0"):
        tune("recipe.yaml", hours=0.001, output_dir="a")
    with pytest.raises(InputError, match="needs 4 held-out problems"):
        tune("recipe.yaml", hours=1, output_dir="a", flags=["--max_eval_problems", "3"])


@pytest.mark.parametrize("command", [["tune", "--hours", "0.12"], ["compare", "--tune", "--seeds", "1"]], ids=str)
def test_failed_trials_give_no_rate_and_are_tried_again(recipe, started, capsys, command):
    Path("rules.py").write_text(
        "import os\ndef flaky(batch):\n    assert os.path.exists('mended'), 'no good'\n    return batch.grpo\n"
    )
    command = [*command, *recipe[1:], "--methods", "rules.py:flaky", "--learning_rate", "0.01"]
    assert main(command) == 1 and "no good" in capsys.readouterr().err
    first, second = (name for name, _ in started if name not in ("start", "pilot"))
    assert first == second and "-0-01-" in first
    Path("mended").touch()
    started.clear()
    assert main(command) == 0 and started[1][0] == first


def test_compare_gives_each_method_its_own_rate(recipe, started, capsys):
    command = ["compare", "--config", "recipe.yaml", "--seeds", "1", "--output_dir", "out", "--methods", "grpo"]
    assert main([*command, "grpo:optim=sgd,learning_rate=1", "--tune"]) == 0
    methods = json.loads(Path("out/comparison.json").read_text())["methods"]
    adam, sgd = (method["tuned"]["learning_rate"] for method in methods.values())
    assert (
        1e-4 < adam <= 0.1 < sgd
        and f"grpo, tuned to learning_rate {adam:g}, beat the starting model" in capsys.readouterr().out
    )
    assert trainer_record(Path("out/grpo-seed0")).settings["learning_rate"] == adam
    assert not list(Path("out/tuning").glob("*-seed0"))
    assert main(command) == 2 and "holds a comparison with --tune" in capsys.readouterr().err
