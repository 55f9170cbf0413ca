"""`tune`, and `compare --tune`. Time passes only with updates and loads, so every machine makes the same runs."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from huggingface_hub import ModelCard

from tests.support import settings
from trl_zvp import InputError, tune
from trl_zvp.cli import main
from trl_zvp.commands.compare.search import Search, next_rung
from trl_zvp.commands.compare.source import Source
from trl_zvp.commands.tune import _choose
from trl_zvp.trainers.hooks.training import TrainingHooks


def walk(score):
    trials = {}
    while (rung := next_rung(trials, 0.2, 0.03)) is not None:
        trials[rung] = score(rung)
    return trials


@pytest.mark.parametrize("peak", range(-4, 5))
@pytest.mark.parametrize("width", [0.6, 1.5])
def test_the_search_finds_a_peak_up_to_100_times_away(peak, width):
    """Below the peak a rate does less and less, and well above it ruins the model."""
    trials = walk(lambda rung: 0.0 if rung > peak + 1 else 0.2 + 0.3 * math.exp(-(((rung - peak) / width) ** 2)))
    assert max(trials, key=trials.get) == peak and len(trials) <= 7


def test_the_search_ends_where_nothing_learns_or_everything_fails():
    assert sorted(walk(lambda _: 0.2)) == list(range(-6, 7, 2)) and sorted(walk(lambda _: -math.inf)) == [-6, -4, -2, 0]


@pytest.mark.parametrize(("gain", "alpha"), [(0.001, 0.1), (0.1, 1.0)])
def test_alpha_moves_only_for_a_clear_gain(gain, alpha):
    def trial(accuracy):
        return {"accuracy": accuracy, "errors": {"accuracy": 0.01}, "alarms": []}

    search = Search("zvp", {"learning_rate": 1e-4, "zvp_alpha": 0.1}, True, trial(0.1))
    while rungs := search.next_trial():
        search.trials[rungs] = trial(0.5 - 0.1 * abs(rungs[0] - 1) + gain * rungs[1])
    assert search.choice(search.best) == {"learning_rate": 3.2e-4, "zvp_alpha": alpha}


@pytest.mark.parametrize(("other_alarms", "winner"), [([], "grpo"), (["fell"], "zvp")])
def test_a_method_whose_reward_fell_wins_only_if_all_did(other_alarms, winner):
    def searched(label, accuracy, alarms):
        trial = {"accuracy": accuracy, "errors": {"accuracy": 0.01}, "alarms": alarms}
        return Search(label, {"learning_rate": 1e-4}, False, trial, {(0, 0): trial})

    searches = {"grpo": searched("grpo", 0.2, other_alarms), "zvp": searched("zvp", 0.3, ["fell"])}
    assert _choose(searches, 1)["winner"] == winner


@pytest.fixture
def recipe(tmp_path, monkeypatch, model_dir, started):
    """A load takes 10 seconds and an update 5."""
    monkeypatch.chdir(tmp_path)
    clock = SimpleNamespace(now=0.0)
    for module in ("callbacks.budget", "commands.tune", "commands.compare.scoring"):
        monkeypatch.setattr(f"trl_zvp.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    for owner, name, seconds in ((Source, "build", 10), (TrainingHooks, "training_step", 5)):
        own = getattr(owner, name)

        def timed(*args, own=own, seconds=seconds, **kwargs):
            clock.now += seconds
            return own(*args, **kwargs)

        monkeypatch.setattr(owner, name, timed)
    Path("train.csv").write_text("problem,answer\n" + "".join(f"Q{a}?,{a}\n" for a in range(8)))
    Path("test.csv").write_text("problem,answer\n" + "".join(f"Q{a}?,{a}\n" for a in range(10, 42)))
    values = settings("unused", model_name_or_path=model_dir, dataset_name="train.csv", eval_dataset_name="test.csv")
    values |= {"reward_funcs": "tests.support.even_first_token", "max_completion_length": 1, "optim": "adamw_torch"}
    Path("recipe.yaml").write_text(yaml.safe_dump(values | {"learning_rate": 1e-4, "max_steps": 12, "env": {"A": "b"}}))
    monkeypatch.setenv("A", "b")
    return clock


def test_from_a_rate_far_too_low_to_a_better_model_in_time(recipe, started, capsys):
    command = [
        "tune",
        "--config",
        "recipe.yaml",
        "--methods",
        "grpo",
        "--hours",
        "0.1",
        "--output_dir",
        "out",
        "--beta",
        "0",
    ]
    assert main([*command, "--epsilon", "0.3"]) == 0
    result, last = json.loads(Path("out/tuning.json").read_text()), capsys.readouterr().out.splitlines()[-3:]
    assert 330 <= recipe.now <= 360 and result["gain"]["low"] > 0 and result["settings"]["learning_rate"] >= 5e-4
    assert last[0].startswith("The winner is grpo with learning_rate") and "It beats the starting model" in last[1]
    assert last[2] == "Next: trl-zvp push out/best --hub_model_id USER/NAME"

    chose, reported = (json.loads(Path("out", name, "_graded.json").read_text()) for name in ("trials/start", "best"))
    assert not {row["problem"] for row in chose["given"][0]} & {row["problem"] for row in reported["given"][0]}
    (score,) = ModelCard.load("out/best/README.md").data.eval_results
    assert score.metric_value == result["gain"]["after"] and not list(Path("out/trials").rglob("*.safetensors"))
    assert "Score against learning rate" in Path("out/report.html").read_text()

    written = yaml.safe_load(Path("out/recipe.yaml").read_text())
    assert written.items() >= {"method": "grpo", "epsilon": 0.3, "env": {"A": "b"}, **result["settings"]}.items()
    assert main(["train", "--config", "out/recipe.yaml", "--max_steps", "1"]) == 0

    started.clear()
    assert main([*command, "--epsilon", "0.3"]) == 0 and [name for name, _ in started] == ["start"]
    assert main([*command, "--epsilon", "0.4"]) == main([*command, "--epsilon", "0.3", "--hours", "1"]) == 2


def test_it_resumes_and_says_so_when_nothing_beats_the_start(recipe, started, monkeypatch, capsys):
    Path("stops.py").write_text(
        "import os\ndef never(completions, trainer_state, **_):\n"
        "    if os.path.isdir('out/best') and not os.path.exists('go on'):\n        raise KeyboardInterrupt\n"
        "    return [0.0] * len(completions)\n"
    )
    command = ["tune", "--config", "recipe.yaml", "--methods", "grpo", "--hours", "0.04", "--output_dir", "out"]
    assert main([*command, "--reward_funcs", "stops.py:never"]) == 130
    Path("go on").touch()
    started.clear()
    assert main([*command, "--reward_funcs", "stops.py:never"]) == 0
    assert [name for name, _ in started] == ["start", "best"]
    assert capsys.readouterr().out.splitlines()[-1].startswith("Nothing beat the start.")


def test_waiting_saves_the_state_only_when_it_has_changed_or_some_seconds_have_passed(recipe, monkeypatch):
    def wait(source, methods, state, folder, pool, left):
        seen, began = [], recipe.now
        for poll in range(100):
            recipe.now = began + poll / 5
            state |= {"winner": "grpo"} if poll == 12 else {}
            pool.on_wait()
            if (path := folder / "tuning.json").exists():
                seen.append((poll, "winner" in json.loads(path.read_text())))
                path.unlink()
        assert seen == [(0, False), (12, True), (25, True), (50, True), (75, True)]
        raise KeyboardInterrupt

    monkeypatch.setattr("trl_zvp.commands.tune._search_and_train", wait)
    assert main(["tune", "--config", "recipe.yaml", "--methods", "grpo", "--hours", "1", "--output_dir", "out"]) == 130


def test_bad_input_and_failures(recipe, capsys):
    with pytest.raises(InputError, match=r"needs --hours 0\.0"):
        tune("recipe.yaml", hours=0.001, output_dir="a")
    with pytest.raises(InputError, match="needs 4 held-out problems"):
        tune("recipe.yaml", hours=1, output_dir="a", flags=["--max_eval_problems", "3"])
    Path("rules.py").write_text("def broken(batch):\n    raise ValueError('no good')\n")
    assert (
        main(["tune", "--config", "recipe.yaml", "--methods", "rules.py:broken", "--hours", "0.1", "--output_dir", "a"])
        == 1
    )
    assert "Every trial failed. The first: no good" in capsys.readouterr().err


def test_compare_gives_each_method_its_own_rate(recipe, started, capsys):
    command = ["compare", "--config", "recipe.yaml", "--seeds", "1", "--output_dir", "out", "--methods", "grpo"]
    assert main([*command, "grpo:optim=sgd,learning_rate=1", "--tune"]) == 0
    methods = json.loads(Path("out/comparison.json").read_text())["methods"]
    adam, sgd = (method["tuned"]["learning_rate"] for method in methods.values())
    assert (
        1e-4 < adam <= 0.1 < sgd
        and f"grpo, tuned to learning_rate {adam:g}, beat the starting model" in capsys.readouterr().out
    )
    assert json.loads(Path("out/grpo-seed0/_run.json").read_text())["setup"]["learning_rate"] == adam
    assert not list(Path("out/tuning").glob("*-seed0"))
    assert main(command) == 2 and "holds a comparison with --tune" in capsys.readouterr().err
