"""A reward file is an ordinary module, and a reward in an odd form works or gets a clear error."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import TOKENIZER, flags, make_trainer, prompts_dataset, step_logs
from trl_zvp import InputError, ZVPConfig, evaluate_model, load_problems, probe_model
from trl_zvp.cli import main
from trl_zvp.user_code import import_function


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_a_file_runs_once_until_it_is_edited():
    source = "open('runs', 'a').write('x')\ndef a(): return 1\ndef b(): return 2\n"
    write("once.py", source)
    a, b = (import_function(f"once.py:{name}", "reward") for name in "ab")
    assert (a.__globals__ is b.__globals__, import_function("once.a", "reward") is a) == (True, True)
    assert Path("runs").read_text() == "x"
    write("once.py", source.replace("1", "3"))
    assert (import_function("once.py:a", "reward")(), Path("runs").read_text()) == (3, "xx")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_it_imports_its_siblings_and_goes_to_other_processes(start):
    write(f"code/beside_{start}.py", "FACTOR = 3\n")
    write(f"code/by_{start}.py", f"from beside_{start} import FACTOR\ndef scaled(x): return FACTOR * x\n")
    scaled = import_function(f"code/by_{start}.py:scaled", "reward")
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        assert list(pool.map(scaled, [1, 2])) == [3, 6]


def test_a_file_in_a_package():
    write("graders/__init__.py", "")
    write("graders/limits.py", "MOST = 7\n")
    write("graders/main.py", "from .limits import MOST\ndef most(): return MOST\n")
    assert import_function("graders/main.py:most", "reward")() == 7


@pytest.mark.parametrize("name", ["json", "twin", "two.dots", "a-b"])
def test_files_with_the_name_of_another_module(name):
    for folder in "ab":
        write(f"{folder}/{name}.py", f"def where(): return {folder!r}\n")
    functions = [import_function(f"{folder}/{name}.py:where", "reward") for folder in "aba"]
    assert [pickle.loads(pickle.dumps(function))() for function in functions] == list("aba")
    assert hasattr(sys.modules["json"], "loads")


def test_a_file_that_fails_fails_again():
    write("halfway.py", "def a(): ...\nimport nowhere_to_be_found\n")
    for _ in range(2):
        with pytest.raises(InputError, match="nowhere_to_be_found"):
            import_function("halfway.py:a", "reward")


def test_a_class_without_brackets(tmp_path, model_dir, problem_file, capsys):
    write(
        "classes.py", "class Judge:\n    def __call__(self, completions, **_):\n        return [1] * len(completions)\n"
    )
    assert main(["train", *flags("a", model_dir, problem_file, reward_funcs="classes.py:Judge")]) == 2
    assert "written as Judge()" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"written as Judge\(\)"):
        make_trainer(tmp_path, extra={"reward_funcs": sys.modules["classes"].Judge})
    assert main(["train", *flags("a", model_dir, problem_file, reward_funcs="classes.py:Judge()")]) == 0
    assert evaluate_model("a", problem_file, max_completion_length=1)["mean"]["acc@8"] == 1


@pytest.mark.parametrize("form", [torch.tensor, np.array, list, lambda rows: list(map(torch.tensor, rows))])
def test_rewards_in_a_column(tmp_path, form):
    def run(width):
        trainer = make_trainer(tmp_path, extra={"reward_funcs": lambda row, **_: form([[r / 4] * width for r in row])})
        trainer.train()
        return step_logs(trainer)[0]["reward"]

    assert run(1) == 0.375
    with pytest.raises(InputError, match=r"returned \[0.0, 0.0\]. It must return a list with a number"):
        run(2)


def test_a_torch_data_set(tmp_path, model_dir):
    data = torch.utils.data.Subset(list(prompts_dataset()), range(8))
    for call in (
        lambda: make_trainer(tmp_path, extra={"train_dataset": data}),
        lambda: probe_model(model_dir, data, args=ZVPConfig(use_cpu=True)),
        lambda: load_problems(data),
    ):
        with pytest.raises(InputError, match=r"a Subset.*datasets\.Dataset|datasets\.Dataset.*a Subset"):
            call()
    with pytest.raises(InputError, match="not a data set in memory"):
        evaluate_model(model_dir, data)


def test_a_huge_prompt_is_refused_before_it_is_tokenised(tmp_path, model_dir, monkeypatch, capsys):
    def encode(self, text, **_):
        assert len(text) < 1000
        return [5]

    monkeypatch.setattr(type(TOKENIZER), "encode", encode)
    write("big.jsonl", "".join(f'{{"problem": "{text}", "answer": 1}}\n' for text in ("a", "b c" * 3_500_000)))
    options = flags("run", model_dir, "big.jsonl", prompt_template="raw")
    evaluation = ["eval", "--model_name_or_path", model_dir, "--benchmarks", "big.jsonl", "--prompt_template", "raw"]
    for command in (["train", *options], ["probe", *options], evaluation):
        assert main(command) == 2
        assert "row 2: its prompt has 10,500,000 characters, and the limit is 1,000,000" in capsys.readouterr().err
    with pytest.raises(InputError, match="row 2: its prompt has 10,500,000 characters"):
        make_trainer(
            tmp_path, extra={"train_dataset": load_problems("big.jsonl", template="raw").add_column("row", [0, 1])}
        ).train()
