"""`compare`, on a real worker that the tests share."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from transformers import TrainerCallback

from tests.support import TOKENIZER, even_first_token, make_trainer, prompts_dataset, settings
from trl_zvp import InputError, compare, write_report
from trl_zvp.cli import main
from trl_zvp.commands.compare import job, schedule
from trl_zvp.commands.compare.methods import folder_name, parse_methods
from trl_zvp.data.problems import load_problems
from trl_zvp.method.verdicts import paired_difference


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    """Its plots take longer than the runs."""
    monkeypatch.setattr(schedule, "write_report", lambda *_: "report.html")


@pytest.fixture
def recipe(tmp_path, model_dir, problem_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = settings("unused", model_name_or_path=model_dir, dataset_name=problem_file, eval_dataset_name=problem_file)
    values["train_on_held_out"] = True
    values |= {"reward_funcs": "tests.support.even_first_token", "max_steps": 2, "max_completion_length": 3}
    Path("recipe.yaml").write_text(yaml.safe_dump(values))
    return ["compare", "--config", "recipe.yaml", "--output_dir", "out"]


def stored():
    return json.loads(Path("out/comparison.json").read_text())


def test_it_goes_seed_by_seed_and_adds_to_what_is_there(recipe, started, monkeypatch, capsys):
    assert main([*recipe, "--methods", "grpo", "zvp", "--seeds", "1"]) == 0
    assert "one seed gives no verdict" in capsys.readouterr().out
    first = stored()
    same = "zvp:zvp_alpha=0"
    monkeypatch.setattr(schedule, "write_report", write_report)
    assert main([*recipe, "--methods", "grpo", "zvp", same, "--seeds", "2"]) == 0
    later = [folder_name(same, 0), "grpo-seed1", "zvp-seed1", folder_name(same, 1)]
    assert [name for name, _ in started] == ["start", "grpo-seed0", "zvp-seed0", "start", *later]

    methods = stored()["methods"]
    assert methods["zvp"]["scores"]["0"] == first["methods"]["zvp"]["scores"]["0"]
    assert methods[same]["scores"] == methods["grpo"]["scores"] and len(set(methods["grpo"]["scores"].values())) == 2
    assert (methods[same]["difference"]["mean"], methods[same]["difference"]["verdict"]) == (0, "can't tell yet")
    assert methods[same]["difference"]["low"] < 0 < methods[same]["difference"]["high"]
    assert [method["cost"]["rollouts"] for method in methods.values()] == [32] * 3
    assert 0 < stored()["start"] < 1
    said = capsys.readouterr().out.splitlines()
    assert said[-1].startswith("Next: trl-zvp ")
    sentence = said[-5].replace("'", "&#39;")
    for page in (Path("out/report.html"), write_report(list(Path("out").iterdir()))):
        assert page.read_text().index(sentence) < page.read_text().index("<table>")


def test_seeds_may_be_named(recipe, started):
    for seeds in ([], [1, 1], [-1], [0.5], "12"):
        with pytest.raises(InputError, match="seeds must be"):
            compare("recipe.yaml", ["grpo"], seeds, "out")
    compare("recipe.yaml", ["grpo"], [100], "out")
    assert list(compare("recipe.yaml", ["grpo"], 1, "out")["methods"]["grpo"]["scores"]) == ["0", "100"]


@pytest.mark.parametrize(("budget", "equal"), [("rollouts", "rollouts"), ("updates", "updates")])
def test_the_budget_is_what_is_equal(recipe, started, budget, equal):
    assert main([*recipe, "--methods", "grpo", "ds", "--seeds", "1", "--budget", budget, "--max_steps", "6"]) == 0
    grpo, ds = (method["cost"] for method in stored()["methods"].values())
    assert (grpo["updates"], grpo["rollouts"], ds[equal]) == (6, 96, grpo[equal])
    assert ds["rollouts"] / ds["updates"] > 16


def test_a_budget_of_seconds_spreads_the_schedule_over_them(recipe, started):
    def count_ticks(monkeypatch):
        clock = SimpleNamespace(perf_counter=itertools.count().__next__, monotonic=lambda: 0)
        monkeypatch.setattr("trl_zvp.callbacks.budget.time", clock)

    started.patch(count_ticks)
    budget = ["--budget", "seconds", "--budget_size", "4", "--lr_scheduler_type", "linear"]
    budget += ["--save_strategy", "steps", "--save_steps", "0.5"]
    assert main([*recipe, "--methods", "grpo", "--seeds", "1", *budget]) == 0
    logs = json.loads(Path("out/grpo-seed0/trainer_state.json").read_text())["log_history"]
    assert [log["learning_rate"] for log in logs if "loss" in log] == pytest.approx([0.1, 0.075, 0.05, 0.025])
    assert stored()["methods"]["grpo"]["cost"]["seconds"] == 4
    assert sorted(path.name for path in Path("out/grpo-seed0").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]


def test_a_failed_run_is_shown_the_others_go_on_and_it_resumes(recipe, started, capsys):
    Path("rules.py").write_text(
        "import os\ncalls = []\ndef flaky(batch):\n    calls.append(1)\n"
        "    assert len(calls) < 2 or os.path.exists('mended'), 'out of luck'\n    return batch.grpo\n"
    )
    command = [
        *recipe,
        "--methods",
        "grpo",
        "rules.py:flaky",
        "zvp",
        "--seeds",
        "1",
        "--save_strategy",
        "steps",
        "--save_steps",
        "1",
    ]
    assert main(command) == 1
    assert [len(method["scores"]) for method in stored()["methods"].values()] == [1, 0, 1]
    assert "rules.py:flaky failed on seed 0" in capsys.readouterr().out
    assert "out of luck" in write_report(["out"]).read_text()
    Path("mended").touch()
    assert main(command) == 0
    grpo, flaky, _ = stored()["methods"].values()
    assert (flaky["scores"], flaky["failed"], len(started)) == (grpo["scores"], {}, 6)


def test_an_alarm_reaches_the_terminal(recipe, started, capsys):
    Path("partial.py").write_text("def reward(completions, **_):\n    return [0.1] * len(completions)\n")
    assert main([*recipe, "--methods", "zvp", "--seeds", "1", "--reward_funcs", "partial.py:reward"]) == 0
    assert "Warning: zvp raised undecided on seed 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--methods", "grpo", "ppo"], "method='ppo' is not valid"),
        (["--methods", "grpo", "zvp:zvp_alpa=1"], "Did you mean 'zvp_alpha'"),
        (["--methods", "grpo", "zvp:zvp_alpha=-1"], "The method zvp:zvp_alpha=-1: zvp_alpha=-1"),
        (["--methods", "grpo", "zvp:seed=1"], "sets seed"),
        (["--methods", "grpo", "nowhere.py:rule"], "Can't import the advantage rule"),
        (["--eval_dataset_name", ""], "no evaluation data"),
        (["--reward_funcs", "broken.py:reward"], "division by zero"),
        (["--budget", "seconds"], "budget_size"),
        (["--budget_size", "3"], "doesn't pay for one update"),
    ],
)
def test_bad_input_is_refused_before_any_run(recipe, started, capsys, more, cause):
    Path("broken.py").write_text("def reward(**_):\n    return 1 / 0\n")
    assert main([*recipe, *more]) == 2
    assert cause in capsys.readouterr().err
    assert {name for name, _ in started} <= {"start"}


def test_a_folder_that_holds_another_comparison(recipe, started, capsys, problem_file):
    command = [*recipe, "--methods", "grpo", "--seeds", "1"]
    assert main(command) == 0
    before = stored()
    Path("other.csv").write_text("problem,answer\n?,1\n")
    others = {"--temperature": "0.5", "--zvp_alpha": "1", "--max_steps": "3", "--benchmarks": "other.csv"}
    for (flag, value), named in zip(
        others.items(), ["temperature", "zvp_alpha", "budget", "the held-out data"], strict=True
    ):
        assert main([*command, flag, value]) == 2
        assert f"holds another comparison: {named} " in capsys.readouterr().err
    assert stored() == before


def test_a_function_that_builds_the_trainer_with_a_graded_reward_and_a_rule_of_its_own(tmp_path, started):
    def build(output_dir, **given):
        extra = {"reward_funcs": lambda completion_ids, **_: [ids[0] / len(TOKENIZER) for ids in completion_ids]}
        return make_trainer(
            output_dir, extra=extra | {"eval_dataset": prompts_dataset()}, max_steps=4, learning_rate=0.3, **given
        )

    methods = {"grpo": {}, "backwards": {"advantage_rule": lambda batch: -batch.grpo}}
    result = compare(build, methods, 3, tmp_path)
    assert (result["metric"], result["methods"]["backwards"]["difference"]["mean"] < 0) == ("reward", True)
    with pytest.raises(InputError, match="ZVPConfig has those settings"):
        compare(lambda **_: make_trainer(tmp_path, extra={"reward_funcs": even_first_token}), output_dir=tmp_path / "b")


def test_a_scripts_score_leaves_out_what_it_trains_on(tmp_path, started):
    def build(output_dir, **given):
        extra = {"eval_dataset": prompts_dataset(11).select([0, 1, 8, 9, 9, 10])}
        return make_trainer(output_dir, extra=extra, **given)

    assert "without 2 problems that are in the training" in compare(build, ["grpo"], 1, tmp_path)["sampling"]
    assert json.loads((tmp_path / "start" / "_score.json").read_text())["by_problem"]["problems"] == [0, 1, 1, 3]


def test_a_scripts_benchmarks_get_its_own_template(tmp_path, started, problem_file):
    def asked_alike(prompts, **_):
        return [float(prompt.startswith("Q: ")) for prompt in prompts]

    def build(output_dir, **given):
        extra = {"train_dataset": load_problems(problem_file, template="Q: {problem}"), "reward_funcs": asked_alike}
        return make_trainer(output_dir, extra=extra, **given)

    (other := tmp_path / "other.csv").write_text("problem,answer\nWhy?,1\n")
    assert compare(build, ["grpo"], 1, tmp_path / "out", benchmarks=other)["start"] == 1


def test_methods_with_settings():
    (settings,) = parse_methods(["zvp:learning_rate=1e-5,reward_weights=[1, 2],tied_groups=fill"]).values()
    choices = {"advantage_rule": "zvp", "prompt_selection": "in_turn", "tied_groups": "fill"}
    assert settings == choices | {"learning_rate": 1e-5, "reward_weights": [1, 2]}


def test_runs_with_a_vllm_server_go_one_at_a_time(recipe, started, monkeypatch, capsys):
    monkeypatch.setattr(job.Baseline, "uses_vllm_server", True)
    assert main([*recipe, "--seeds", "1", "--workers", "2", "--max_steps", "1"]) == 0
    assert "one at a time" in capsys.readouterr().out


def test_equal_weights_score_alike_whatever_a_method_sets(recipe, started):
    Path("two.py").write_text(
        "def solves(completion_ids, **_):\n    return [ids[0] % 2 for ids in completion_ids]\n"
        "def tidy(completion_ids, **_):\n    return [ids[-1] % 3 / 4 for ids in completion_ids]\n"
    )
    changes = ["zvp_correctness_reward=solves", "zvp_reward_threshold=1.2", "reward_weights=[1, 0]", "temperature=0.1"]
    changes += ["max_completion_length=1", "num_generations=2", "system_prompt=Hello", "reward_funcs=two.py:tidy"]
    options = ["--reward_funcs", "two.py:solves", "two.py:tidy", "--learning_rate", "0", "--budget", "updates"]
    assert (
        main(
            [*recipe, *options, "--max_steps", "1", "--seeds", "1", "--methods", "grpo", *(f"zvp:{c}" for c in changes)]
        )
        == 0
    )
    assert [method["scores"] for method in stored()["methods"].values()] == [{"0": stored()["start"]}] * 9


def test_a_run_that_stopped_early_or_loaded_its_best_gets_no_verdict(tmp_path, started, capsys):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = args.zvp_alpha == 1

    def build(output_dir, **given):
        extra = {"eval_dataset": prompts_dataset(4), "callbacks": [Stop()]}
        return make_trainer(output_dir, extra=extra, max_steps=2, **given)

    methods = {"grpo": {}, "early": {"method": "zvp", "zvp_alpha": 1}, "best": {"method": "grpo", "keep_best": True}}
    result = compare(build, methods, 2, tmp_path)["methods"]
    assert [(len(m["flags"]), "withheld" in (m["difference"] or ())) for m in result.values()] == [
        (0, False),
        (1, True),
        (1, True),
    ]
    said = capsys.readouterr().out
    assert "A run of early stopped before its budget" in said and "A run of best loaded its best checkpoint" in said


def test_an_edited_reward_is_another_comparison(recipe, started, capsys):
    command = [*recipe, "--reward_funcs", "own.py:reward", "--seeds", "1", "--max_steps", "1", "--methods", "grpo"]
    for step, status in ((2, 0), (2, 0), (33, 2)):
        Path("own.py").write_text(
            f"def reward(completion_ids, **_):\n    return [float(ids[0] % {step} == 0) for ids in completion_ids]\n"
        )
        assert main(command) == status
    assert "the reward code has changed" in capsys.readouterr().err


def test_a_folder_with_anothers_files_is_refused(recipe, capsys):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    assert main(recipe) == 2 and "already holds report.html" in capsys.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


def test_each_look_widens_the_interval_and_the_report_agrees(recipe, started):
    for seeds in (2, 2, 3):
        result = compare("recipe.yaml", ["grpo", "zvp"], seeds, "out", flags=["--max_steps", "1"])
    assert json.loads(Path("out/_plan.json").read_text())["looks"] == {"grpo": [2, 3], "zvp": [2, 3]}
    grpo, zvp = (method["scores"] for method in result["methods"].values())
    expected = paired_difference(zvp, grpo, resolution=1 / 32, look=2)
    assert result["methods"]["zvp"]["difference"] == expected
    page = write_report(["out"]).read_text()
    assert f"({100 * expected['low']:+.1f} to {100 * expected['high']:+.1f})" in page
    assert all(f"<td>{score:.1%} <small>accuracy" in page for score in zvp.values())
    assert "Held-out scores: 4 samples a problem, temperature 1.0" in page
