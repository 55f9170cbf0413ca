"""One task in `train`, `probe`, `eval` and `report`: the Countdown example, and rewards of other kinds."""

import itertools
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from tests.support import EOS, ROOT, TOKENIZER, flags, make_trainer
from trl_zvp import InputError, evaluate_model, load_problems
from trl_zvp.cli import main
from trl_zvp.generation.local import LocalEngine
from trl_zvp.publishing.contents import model_files

COUNTDOWN = runpy.run_path(str(ROOT / "examples" / "countdown.py"))


@pytest.mark.parametrize(
    ("answer", "solved"),
    [
        ("(3 + 1) * 6", True),
        ("6*(1+3) = 24", True),
        ("6 / (1 / 3) + 6", False),
        ("24", False),
        ("6 / (1 - 1) * 3", False),
        ("6 ** 3 ** 1", False),
        ("(3 + 1)(6)", False),
        ("__import__('os')", False),
        ("(" * 199, False),
    ],
)
def test_the_countdown_checker(answer, solved):
    assert COUNTDOWN["countdown_correct"]([f"So <answer>{answer}</answer>"], [[1, 3, 6]], [24]) == [float(solved)]


def solution(nums, target):
    ways = itertools.product(itertools.permutations(nums), itertools.product("+-*", repeat=2))
    texts = (f"<answer>({a} {x} {b}) {y} {c}</answer>" for (a, b, c), (x, y) in ways)
    return next(text for text in texts if COUNTDOWN["is_solved"](text, nums, target))


@pytest.fixture
def countdown(tmp_path, monkeypatch, model_dir):
    """A trained run in a copy of the example. The sampler solves every second sample, and keeps its prompts."""
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "configs"):
        shutil.copytree(ROOT / name, name)
    runpy.run_path("examples/countdown.py", run_name="__main__")
    more = f"model_name_or_path: {model_dir}\nmax_eval_problems: 4\nmax_problems: 8\nmax_completion_length: 6\n"
    more += "generation_batch_size: 32\n"
    Path("small.yaml").write_text(f"extends: examples/countdown.yaml\n{more}bf16: false\ndtype: float32\nmax_steps: 1")
    assert main(["train", "--config", "small.yaml", "--use_cpu"]) == 0
    asked = []

    def sample(self, prompts, *_):
        asked.extend(map(TOKENIZER.decode, prompts))
        tasks = [
            (json.loads(p[p.index("[") : p.index("]") + 1]), int(p.split("make ")[1].split(".")[0]))
            for p in asked[-len(prompts) :]
        ]
        return [[*TOKENIZER.encode(solution(*task) * (i % 2)), EOS] for i, task in enumerate(tasks)]

    monkeypatch.setattr(LocalEngine, "__call__", sample)
    return asked


def test_one_task_everywhere(countdown, tmp_path, monkeypatch, capsys):
    assert main(["probe", "--config", "small.yaml", "--use_cpu"]) == main(["eval", "--config", "small.yaml"]) == 0
    assert re.search(r"On 4 problems.*right responses +50.0%", capsys.readouterr().out, re.DOTALL)
    del countdown[:32]
    start = json.loads(Path("runs/countdown/eval-start/results.json").read_text())
    trained_on = json.loads(Path("runs/countdown/_run.json").read_text())["samples"][0]["prompt"]
    assert countdown[0].startswith(trained_on[:26]) and countdown[0].endswith(trained_on[-70:])
    assert main(["report", "--config", "small.yaml"]) == 0

    monkeypatch.chdir(tmp_path / "configs")
    results = evaluate_model("../runs/countdown")
    assert countdown[:32] == countdown[32:]
    assert (results["mean"]["acc@8"], start["mean"]["acc@8"]) == (0.5, 0.5)
    assert results["settings"]["rewards"] == ["countdown_correct"]


def test_eval_takes_the_flags_of_train(countdown, capsys):
    data = ["--dataset_name", "runs/countdown_train.jsonl", "--learning_rate", "1e-5"]
    held_out = ["--eval_dataset_name", "runs/countdown_test.jsonl", "--max_eval_problems", "2"]
    trained = ["eval", "--model_name_or_path", "runs/countdown", *data]
    assert main(["eval", "--config", "small.yaml", *data, *held_out]) == main([*trained, *held_out]) == 0
    for folder in ("eval-start", "eval"):
        results = json.loads(Path("runs/countdown", folder, "results.json").read_text())
        assert (list(results["benchmarks"]), results["mean"]["acc@8"]) == (["countdown_test"], 0.5)
    assert main(trained) == main([*trained, *held_out, "--lerning_rate", "1"]) == 2
    errors = capsys.readouterr().err
    assert "is the training data" in errors and "Did you mean 'learning_rate'" in errors


@pytest.mark.parametrize("how", ["forged", "downloaded", "published"])
def test_no_code_is_imported_on_the_word_of_another_machines_files(countdown, how):
    Path("evil.py").write_text("open('ran', 'w')\n")
    folder = shutil.copytree("runs/countdown", "cache/snapshots/abc" if how == "downloaded" else "copy")
    record = Path(folder, "training_setup.json")
    if how == "forged":
        record.write_text(record.read_text().replace("examples/countdown.py", "evil.py"))
    elif how == "published":
        record.write_bytes(model_files(Path(folder), "")["training_setup.json"])
    options = {"benchmarks": "runs/countdown_test.jsonl", "max_problems": 2}
    with pytest.raises(InputError, match=r"the reward function countdown_correct.*--reward_funcs"):
        evaluate_model(folder, **options)
    assert not Path("ran").exists()
    assert (
        evaluate_model(folder, reward_funcs="examples/countdown.py:countdown_correct", **options)["mean"]["acc@8"]
        == 0.5
    )


def test_a_reward_that_is_neither_right_nor_wrong_is_a_mean(tmp_path, model_dir, problem_file, capsys):
    (tmp_path / "r.py").write_text("async def tenths(solution, **_):\n    return [int(s) / 10 for s in solution]\n")
    options = ["--model_name_or_path", model_dir, "--benchmarks", problem_file, "--max_completion_length", "2"]
    options += ["--reward_funcs", f"{tmp_path}/r.py:tenths", "--output_dir"]
    assert (
        main(["eval", *options, str(tmp_path / "a")])
        == main(["report", str(tmp_path / "a"), "--output_dir", str(tmp_path)])
        == 0
    )
    assert "0.450 (0.245 to 0.655)" in capsys.readouterr().out
    assert "0.450" in (tmp_path / "report.html").read_text()
    assert main(["eval", *options, str(tmp_path / "a"), "--zvp_reward_threshold", "0.65"]) == 2
    assert main(["eval", *options, str(tmp_path / "b"), "--zvp_reward_threshold", "0.65"]) == 0
    assert json.loads((tmp_path / "b" / "results.json").read_text())["mean"]["acc@8"] == 2 / 8


def is_even(solution, **_):
    return [float(int(value) % 2 == 0) for value in solution]


def test_a_scripts_reward_is_used_where_it_can_be_imported_and_else_it_is_refused(tmp_path, problem_file):
    def evaluate(name, reward):
        make_trainer(
            tmp_path / name, extra={"reward_funcs": reward, "train_dataset": load_problems(problem_file)}
        ).save_model()
        return evaluate_model(tmp_path / name, problem_file, num_samples=1, max_completion_length=2)["mean"]["acc@1"]

    assert evaluate("a", is_even) == 0.5
    with pytest.raises(InputError, match="the reward function <lambda>"):
        evaluate("b", lambda **given: is_even(**given))

    def math_reward(**given):
        return is_even(**given)

    with pytest.raises(InputError, match="the reward function math_reward"):
        evaluate("c", math_reward)


@pytest.mark.parametrize("own", ["raw", "finished"])
def test_a_files_own_prompts_are_used_only_in_the_form_of_training(tmp_path, own):
    rows = [{"question": f"{n}+1", "prompt": f"Say {n}+1 now.", "solution": n + 1} for n in range(4)]
    make_trainer(tmp_path, extra={"train_dataset": Dataset.from_list(rows), "reward_funcs": is_even}).save_model()
    (tmp_path / "p.json").write_text(json.dumps([rows[0] | {"prompt": "0+1"} if own == "raw" else rows[0]]))
    asked = []

    def noting(prompts, **_):
        asked.extend(prompts)
        return [0]

    evaluate_model(tmp_path, tmp_path / "p.json", reward_funcs=noting, num_samples=1, max_completion_length=1)
    assert set(asked) == {"Say 0+1 now."}


def test_a_map_that_rewrites_the_prompts_reaches_evaluation(tmp_path, problem_file):
    data = load_problems(problem_file).map(lambda row: {"prompt": f"Be brief. {row['problem']} A:"})
    make_trainer(tmp_path, extra={"train_dataset": data, "reward_funcs": is_even}).save_model()
    results = evaluate_model(tmp_path, problem_file, num_samples=1, max_completion_length=2)
    assert results["settings"]["prompt_template"] == "Be brief. {problem} A:"


@pytest.mark.parametrize("closed", [False, True])
def test_an_answer_inside_a_think_that_the_chat_template_opened_scores_0(
    tmp_path, model_dir, problem_file, monkeypatch, closed
):
    tokens = TOKENIZER.encode("</think>" * closed + "\\boxed{1}")
    template = "{{ messages[-1].content }}{% if add_generation_prompt %}<think>\n{% endif %}"
    monkeypatch.setattr(LocalEngine, "__call__", lambda _, prompts, *__: [tokens] * len(prompts))
    results = evaluate_model(model_dir, problem_file, output_dir=tmp_path, chat_template=template)
    assert results["mean"]["acc@8"] == closed / 8

    def generate(self, input_ids, **_):
        return torch.cat([input_ids, torch.tensor(tokens).expand(len(input_ids), -1)], dim=1)

    monkeypatch.setattr("transformers.GenerationMixin.generate", generate)
    assert main(["train", *flags(tmp_path / "run", model_dir, problem_file, chat_template=template)]) == 0
    assert json.loads((tmp_path / "run" / "trainer_state.json").read_text())["log_history"][0]["reward"] == closed / 4
