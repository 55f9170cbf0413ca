"""`trl-zvp init`. A GPU is given by its sizes alone."""

import json
from pathlib import Path

import pytest
import yaml
from datasets import Dataset, DatasetDict
from transformers import AutoConfig

from tests.support import TOKENIZER
from trl_zvp.cli import main
from trl_zvp.commands.init import _is_mathematics
from trl_zvp.commands.reward_template import correctness
from trl_zvp.commands.sizing import GIB, Device, count_parameters
from trl_zvp.data.problems import read_problems
from trl_zvp.errors import InputError

QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "max_position_embeddings": 32768, "tie_word_embeddings": True}
SMALL = QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
LARGE = QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "tie_word_embeddings": False}
T4, RTX = Device("T4", 15 * GIB, False, True), Device("RTX 4090", 24 * GIB, True, True)
SUMS = [{"problem": f"What is {n}+1?", "answer": n + 1} for n in range(60)]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(model, rows, *more):
    Path("p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status = main(["init", "--model_name_or_path", str(model), "--dataset_name", "p.jsonl", *more])
    return status or yaml.safe_load(Path("recipe.yaml").read_text())


def test_from_a_file_of_tickets_to_a_run_and_its_evaluation(model_dir, capsys):
    rows = [{"question": f"Ticket {n}", "label": {"n": n}} for n in range(16)]
    recipe = init(model_dir, rows, "--use_cpu", "--max_steps", "1", "--hub_token", "hf_secret", "--seed", "42")
    text = Path("recipe.yaml").read_text()
    assert (recipe["answer_column"], recipe["held_out_problems"], recipe["max_steps"]) == ("label", 4, 1)
    assert (recipe["seed"], recipe["max_completion_length"]) == (42, 32)
    assert "\n# sft_column: label\n" in text and "hf_secret" not in text
    assert capsys.readouterr().out.endswith("Next: trl-zvp probe --config recipe.yaml\n")
    assert main(["train", "--config", "recipe.yaml"]) == 0
    assert main(["eval", "--model_name_or_path", "runs/p", "--num_samples", "1", "--max_completion_length", "2"]) == 0
    scored = [json.loads(line)["problem_id"] for line in Path("runs/p/eval/samples.jsonl").read_text().splitlines()]
    assert scored == read_problems("p.jsonl", split="held_out:4", math_answers=False).rows


def test_no_file_is_replaced_and_a_fault_leaves_none(model_dir, capsys):
    rows = [{"question": f"Ticket {n}", "answer": "billing"} for n in range(8)]
    assert init(model_dir, rows, "--num_generations", "3", "--generation_batch_size", "7") == 2
    assert sorted(path.name for path in Path().iterdir()) == ["p.jsonl"]
    for name in ("recipe_reward.py", "recipe.yaml"):
        Path(name).write_text("mine")
        assert (init(model_dir, rows), Path(name).read_text()) == (2, "mine")
        assert f"{name} exists" in capsys.readouterr().err


def test_recorded_conversations_are_graded_by_their_last_turn(model_dir):
    rows = [
        {"messages": [{"role": "user", "content": str(n)}, {"role": "assistant", "content": "Yes"}]} for n in range(8)
    ]
    recipe = init(model_dir, rows)
    assert (recipe["max_completion_length"], "answer_column" in recipe) == (16, False)


def test_a_reward_of_ones_own_gets_room_to_reason(model_dir):
    assert init(model_dir, SUMS, "--reward_funcs", "last_number_reward")["max_completion_length"] == 128
    assert not Path("recipe_reward.py").exists()


def test_a_test_split_is_used_where_there_is_one(model_dir):
    DatasetDict(train=Dataset.from_list(SUMS[8:]), test=Dataset.from_list(SUMS[:8])).save_to_disk("saved")
    recipe = init(model_dir, [], "--dataset_name", "saved")
    assert (recipe["dataset_test_split"], recipe["reward_funcs"]) == ("test", ["math_reward"])
    assert "held_out_problems" not in recipe


@pytest.mark.parametrize(
    ("shape", "device", "more", "expected"),
    [
        (SMALL, T4, [], {"fp16": True, "dtype": "float16", "use_vllm": None, "generation_batch_size": 128}),
        (SMALL, RTX, [], {"bf16": True, "use_vllm": True, "generation_batch_size": 256, "load_in_4bit": None}),
        (LARGE, RTX, [], {"load_in_4bit": True, "use_vllm": None, "max_completion_length": 1024}),
        (SMALL, T4, ["--num_generations", "5"], {"generation_batch_size": 80, "per_device_train_batch_size": 4}),
        (SMALL, RTX, ["--use_peft", "false"], {"lora_r": None, "learning_rate": 1e-6}),
        (LARGE, Device("GTX", 8 * GIB), [], 2),
    ],
)
def test_the_choices_for_a_gpu(monkeypatch, shape, device, more, expected):
    AutoConfig.for_model("qwen3", **shape).save_pretrained("model")
    TOKENIZER.save_pretrained("model")
    monkeypatch.setattr(Device, "here", lambda _: device)
    recipe = init("model", SUMS, *more)
    assert recipe == 2 if expected == 2 else {name: recipe.get(name) for name in expected} == expected


def test_parameters_are_counted_as_the_model_has_them():
    assert count_parameters(AutoConfig.for_model("qwen3", **SMALL), False) == 1_720_574_976  # Qwen3-1.7B


@pytest.mark.parametrize("answer", ["7", "So \\boxed{\\frac12}.", "3+4\n#### 7", "B", "2\\sqrt{3} \\text{ metres}"])
def test_answers_that_are_mathematics(answer):
    assert _is_mathematics([answer])


@pytest.mark.parametrize("answer", ["yes", '{"n": 1}', {"value": 1}, "2024-01-05", "SELECT 1", "02134", '["a", 1]', ""])
def test_answers_that_are_not(answer):
    assert not _is_mathematics([answer])


def test_the_reward_as_it_is_written():
    responses = ['```json\n{"b": [2], "a": 1}\n```', '{"a": 1}', "<think>Hm.</think> Billing.", "not billing", "?"]
    answers = [{"a": 1, "b": [2]}, '{"a": 2}', "billing", "billing", ""]
    assert correctness(responses, answers) == [1, 0, 1, 0, None]
    assert correctness([[{"role": "assistant", "content": "[1,2]"}]], ["[1, 2]"]) == [1]
    with pytest.raises(InputError, match="no answer column"):
        correctness(["?"])
