"""What a recipe's model is trained on, and what it is asked."""

import io
import json
import logging

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from PIL import Image

from tests.support import TOKENIZER, flags, tiny_model
from trl_zvp import InputError, evaluate_model, load_problems
from trl_zvp.commands.assembly import Assembly, held_out_options
from trl_zvp.data.columns import likely_worked_column, worked_responses
from trl_zvp.data.overlap import problem_keys
from trl_zvp.recipe import parse_recipe

RENDERED = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def sums(path, numbers, text="What is {}+1?"):
    return write(path, [{"problem": text.format(n), "answer": n + 1} for n in numbers])


def assemble(model, data, benchmarks=(), **changes):
    return Assembly(parse_recipe(flags("unused", model, data, **changes)), benchmarks)


def answers(data):
    return [int(answer) - 1 for answer in data["solution"]]


def test_held_out_problems_and_benchmarks_are_left_out_of_training(tmp_path, model_dir, caplog):
    train = sums(tmp_path / "train.jsonl", [*range(8), 2])
    test, other = sums(tmp_path / "test.jsonl", [2, 5, 50], "what  is {}+1? "), sums(tmp_path / "other.jsonl", [0])
    with caplog.at_level(logging.INFO, "trl_zvp"):
        assembly = assemble(model_dir, train, [other], eval_dataset_name=test, max_eval_problems=1)
    assert answers(assembly.train_dataset) == [1, 3, 4, 6, 7]
    assert "training on 5 rows, and leaving out 4" in caplog.text
    assert len(assemble(model_dir, train, eval_dataset_name=test, max_problems=6).train_dataset) == 6
    for kept in ({"train_on_held_out": True}, {"recipe_version": 1}):
        assert len(assemble(model_dir, train, eval_dataset_name=test, **kept).train_dataset) == 9
    with pytest.raises(InputError, match="none is left to train on"):
        assemble(model_dir, train, eval_dataset_name=train)


def test_problems_that_are_held_out_of_one_file_are_found_again(tmp_path, model_dir):
    data = sums(tmp_path / "all.jsonl", [*range(30), *range(30)])
    assembly = assemble(model_dir, data, held_out_problems=10, seed=3, data_seed=4)
    trained, held_out = set(answers(assembly.train_dataset)), answers(assembly.eval_dataset)
    assert (len(held_out), sorted([*trained, *held_out])) == (10, list(range(30)))
    assert held_out == [2, 4, 10, 13, 14, 16, 18, 20, 24, 27]  # stored runs rely on this choice
    assert assembly.task.held_out == held_out_options(assembly.recipe)
    split = assembly.task.held_out["split"]
    assert answers(load_problems(data, split=split)) == held_out
    grown = sums(tmp_path / "all.jsonl", range(60, -1, -1))
    assert not trained.intersection(answers(load_problems(grown, split=split)))
    with pytest.raises(InputError, match="61 different problems, so holding out 61"):
        assemble(model_dir, grown, held_out_problems=61)


def test_an_environment_may_tell_rows_with_one_prompt_apart():
    data = Dataset.from_dict({"prompt": ["Café.", "cafe\u0301. "], "seed": [1, 2]})
    assert [len(set(problem_keys(data, whole_rows))) for whole_rows in (False, True)] == [1, 2]


@pytest.mark.parametrize("wrap", [str, lambda text: [{"role": "user", "content": text}]])
def test_a_rendered_chat_is_sent_as_it_is(tmp_path, model_dir, wrap):
    rows = [{"prompt": wrap(RENDERED.format(n)), "answer": n} for n in range(2)]
    data = write(tmp_path / "p.jsonl", rows)
    assert assemble(model_dir, data).train_dataset["prompt"][:] == [RENDERED.format(n) for n in range(2)]
    assert isinstance(assemble(model_dir, data, recipe_version=1).train_dataset[0]["prompt"], list)
    with pytest.raises(InputError, match="already rendered, so they can't go into a message"):
        assemble(model_dir, data, system_prompt="Be brief.")
    with pytest.raises(InputError, match="and row 3 is not"):
        load_problems(
            write(tmp_path / "p.jsonl", [*rows, {"prompt": wrap("Is <|im_start|>assistant a token?")}]),
            math_answers=False,
        )


def test_a_given_chat_template_holds_for_a_base_model(tmp_path, problem_file):
    tiny_model().save_pretrained(base := tmp_path / "Tiny-1B-Base")
    TOKENIZER.save_pretrained(base)
    chat = {"chat_template": "Pupil: {{ messages[0].content }}"}
    assembly = assemble(base, problem_file, **chat)
    asked = assembly.tokenizer.apply_chat_template(assembly.train_dataset[0]["prompt"], tokenize=False)
    assert asked.startswith("Pupil: What is 0+1?")
    assert assemble(base, problem_file, **chat, recipe_version=1).train_dataset[0]["prompt"].startswith("Problem:")
    with pytest.raises(InputError, match="chat_template can't apply"):
        assemble(base, problem_file, **chat, prompt_template="base")


@pytest.mark.parametrize("form", ["typed", "paths", "bytes"])
def test_images_are_passed_on(tmp_path, model_dir, form):
    pictures = [Image.new("RGB", (2, 2), (red, 0, 0)) for red in (0, 90, 0)]
    rows = [{"problem": "<image>How red?", "answer": 1} for _ in pictures]
    for row, picture in zip(rows, pictures, strict=True):
        picture.save(tmp_path / (name := f"{picture.getpixel((0, 0))[0]}.png"))
        picture.save(content := io.BytesIO(), "png")
        stored = {
            "typed": {"figure": picture},
            "paths": {"Image": name},
            "bytes": {"images": [{"bytes": content.getvalue()}]},
        }
        row |= stored[form]
    Dataset.from_list(rows).to_parquet(tmp_path / "p.parquet")
    data = load_problems(tmp_path / "p.parquet", template="user", deduplicate=True)
    assert [(row.get("image") or row["images"][0]).getpixel((0, 0))[0] for row in data] == [0, 90]
    assert data[0]["prompt"][0]["content"] == "How red?"
    with pytest.raises(InputError, match="reads only text"):
        assemble(model_dir, tmp_path / "p.parquet")


def test_a_column_that_only_has_the_name_of_images(tmp_path):
    row = {"problem": "?", "answer": 1}
    assert "image" not in load_problems(write(tmp_path / "p.jsonl", [row | {"image": None}])).column_names
    with pytest.raises(InputError, match="row 1, column 'image': 'ubuntu:24' is no image file"):
        load_problems(write(tmp_path / "p.jsonl", [row | {"image": "ubuntu:24"}]))


@pytest.mark.parametrize("name", ["solution", "completion", "Worked steps"])
def test_worked_responses_stay_as_written(tmp_path, model_dir, name):
    written = [" So \\boxed{1}.\n", "", None, {"sum": "é"}]
    rows = [{"problem": str(n), "answer": 1, name: text} for n, text in enumerate(written)]
    data = assemble(model_dir, write(tmp_path / "p.jsonl", rows), sft_column=name).train_dataset
    assert worked_responses(data, name) == [written[0], None, None, '{"sum": "é"}']
    assert data["solution"][:] == ["1"] * 4
    with pytest.raises(InputError, match=r"there is no column 'other'.* sft_column"):
        worked_responses(data, "other")


@pytest.mark.parametrize(
    ("cells", "is_math", "expected"),
    [
        ({"solution": "So \\boxed{2}."}, True, "solution"),
        ({"answer": "1+1=2\n#### 2"}, True, None),  # math_reward finds no answer in such a response
        ({"answer": "2", "completion": ""}, True, None),
        ({"ground_truth": {"kind": "bug"}}, False, "ground_truth"),
        ({"answer": "bug", "Response": "It is a bug."}, False, "Response"),
    ],
)
def test_the_column_that_is_suggested_for_the_supervised_stage(cells, is_math, expected):
    data = load_problems(Dataset.from_list([{"problem": "?"} | cells]), math_answers=is_math)
    assert likely_worked_column(data, is_math) == expected


def test_a_setting_that_cannot_apply_is_refused(tmp_path, model_dir, problem_file):
    adapter = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    adapter.active_peft_config.base_model_name_or_path = model_dir
    adapter.save_pretrained(tmp_path)
    same = {"use_peft": True, "lora_r": 2, "lora_target_modules": ["v_proj", "q_proj"]}
    assert assemble(tmp_path, problem_file, **same).arguments()["model"].active_peft_config.r == 2
    for name, value in {"lora_r": 16, "use_dora": True, "lora_target_modules": "all-linear", "use_peft": False}.items():
        with pytest.raises(InputError, match=f"is an adapter.* but {name} is"):
            assemble(tmp_path, problem_file, **same | {name: value}).arguments()
    with pytest.raises(InputError, match="lora_r can't apply without an adapter"):
        assemble(model_dir, problem_file, lora_r=4).arguments()
    assert assemble(model_dir, problem_file, lora_r=4, use_peft=False).arguments()["peft_config"] is None


def test_eval_stops_where_trained_problems_would_take_the_place_of_held_out_ones(tmp_path, model_dir):
    data, run = sums(tmp_path / "all.jsonl", range(30)), tmp_path / "run"
    assemble(model_dir, data, held_out_problems=10).trainer().save_model(str(run))
    options = {"num_samples": 1, "max_completion_length": 1}
    assert len(evaluate_model(run, **options)["details"]["all"]["right"]) == 10
    sums(tmp_path / "all.jsonl", range(3, 30))
    with pytest.raises(InputError, match="some may have been trained on"):
        evaluate_model(run, output_dir=tmp_path / "again", **options)
