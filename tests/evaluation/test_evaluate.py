import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import (
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from tests.support import EOS, TOKENIZER, flags, settings, tiny_model
from trl_zvp import InputError, evaluate_model
from trl_zvp.cli import main
from trl_zvp.data.templates import TEMPLATES, make_prompt
from trl_zvp.generation.local import LocalEngine

SMALL = {"num_samples": 2, "max_completion_length": 6, "batch_size": 4}


def samples(folder):
    return [json.loads(line) for line in Path(folder, "samples.jsonl").read_text().splitlines()]


def test_scores_and_files(tmp_path, model_dir, monkeypatch, capsys):
    def count_from_one(self, prompts, *_):
        answers = [TOKENIZER.encode(f"\\boxed{{{max(i % 4, 1)}}}") for i in range(len(prompts))]
        return [ids if i % 4 == 3 else [*ids, EOS] for i, ids in enumerate(answers)]

    monkeypatch.setattr(LocalEngine, "__call__", count_from_one)
    (tmp_path / "[b]one.csv").write_text("problem,answer\na,1\nb,2\nc,7\nd,?\n")
    (tmp_path / "two.jsonl").write_text('{"question": "e", "answer": 1}\n')
    files = [str(tmp_path / name) for name in ("[b]one.csv", "two.jsonl")]
    options = ["--model_name_or_path", model_dir, "--num_samples", "4", "--output_dir", str(tmp_path)]
    assert main(["eval", "--benchmarks", *files, *options]) == 0

    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["settings"]["temperature"], results["settings"]["top_p"]) == (1, 0.7)
    expected = {"acc@4": 1 / 4, "pass@4": 2 / 3, "pass@1": 1 / 4, "pass@2": (5 / 6 + 1 / 2) / 3}
    assert results["benchmarks"]["[b]one"] == pytest.approx(expected)
    assert results["mean"]["acc@4"] == (1 / 4 + 1 / 2) / 2
    low, high = results["details"]["[b]one"]["intervals"]["acc@4"]
    assert 0 < low < 1 / 4 < high < 1
    assert samples(tmp_path)[6:8] == [
        {
            "benchmark": "[b]one",
            "problem_id": 1,
            "prompt": make_prompt("b", TEMPLATES["chat"]),
            "sample": n,
            "completion": f"\\boxed{{{n}}}",
        }
        | {"extracted_answer": str(n), "solution": "2", "correct": n == 2, "length": 12 - n, "truncated": n == 3}
        for n in (2, 3)
    ]
    shown = capsys.readouterr().out
    assert "[b]one" in shown and "4 of 16" in " ".join(shown.split()) and results["details"]["[b]one"]["ungraded"] == 4
    assert shown.endswith(f"Next: trl-zvp report {tmp_path}\n")


def test_no_score_is_given_where_most_responses_are_ungraded(tmp_path, model_dir, problem_file):
    def seldom(solution, **_):
        return [1.0 if int(gold) < 3 else None for gold in solution]

    with pytest.raises(InputError, match="None for 12 of 16 responses"):
        evaluate_model(model_dir, problem_file, output_dir=tmp_path, reward_funcs=seldom, **SMALL)
    assert len(samples(tmp_path)) == 16 and not (tmp_path / "results.json").exists()


@pytest.mark.parametrize(("first", "limit"), [("start", 10), ("run", 3)])
def test_a_run_and_its_start_are_sampled_alike(tmp_path, model_dir, problem_file, capsys, first, limit):
    run, recipe = tmp_path / "run", tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps(settings(run, model_name_or_path=model_dir, dataset_name=problem_file)))
    start = ["eval", "--config", str(recipe), "--benchmarks", problem_file]
    train = ["train", "--config", str(recipe)]
    end = ["eval", "--model_name_or_path", str(run), "--benchmarks", problem_file]
    commands = [start, train, end] if first == "start" else [train, [*end, "--max_completion_length", "3"], start]
    assert [main(command) for command in commands] == [0, 0, 0]
    stored = [json.loads((run / name / "results.json").read_text())["settings"] for name in ("eval-start", "eval")]
    assert [each["max_completion_length"] for each in stored] == [limit] * 2
    shown = capsys.readouterr().out
    assert shown.endswith(f"Next: trl-zvp report {run}\n") and (f"Next: trl-zvp {' '.join(train)}" in shown) == (
        first == "start"
    )


def test_images_reach_the_model(tmp_path):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<img>"]})
    eyes = CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    text = tiny_model("llama", vocab_size=len(tokenizer)).config
    config = LlavaConfig(
        text_config=text,
        vision_config=eyes,
        image_token_index=len(TOKENIZER),
        image_seq_length=4,
        initializer_range=1.0,
    )
    model = LlavaForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.linear_2.weight, std=10)
    model.save_pretrained(tmp_path)
    chat = "{% for p in messages[0].content %}{{ p.text if p.type == 'text' else '<img>' }}{% endfor %}"
    options = {
        "patch_size": 4,
        "vision_feature_select_strategy": "default",
        "image_token": "<img>",
        "num_additional_image_tokens": 1,
    }
    images = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    LlavaProcessor(images, tokenizer, chat_template=chat, **options).save_pretrained(tmp_path)
    rows = [{"problem": "Colour?", "answer": "1", "image": Image.new("RGB", (8, 8), c)} for c in ("red", "blue", "red")]
    Dataset.from_list(rows).to_parquet(tmp_path / "p.parquet")
    results = evaluate_model(tmp_path, tmp_path / "p.parquet", prompt_template="user", temperature=0, **SMALL)
    red, blue, red_again = (sample["completion"] for sample in samples(tmp_path / "eval")[::2])
    assert red == red_again != blue and results["details"]["p"]["distinct"] == [0, 1, 0]
    assert evaluate_model(tmp_path, tmp_path / "p.parquet", prompt_template="user", temperature=0, **SMALL) == results


def test_an_interrupted_evaluation_ends_as_an_unbroken_one(tmp_path, model_dir, problem_file, monkeypatch):
    unbroken = evaluate_model(model_dir, problem_file, output_dir=tmp_path / "a", **SMALL)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    lines = (tmp_path / "b" / "samples.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "b" / "samples.jsonl").write_text("".join(lines[:9]) + lines[9][:30])
    asked, sample = [], LocalEngine.__call__
    monkeypatch.setattr(LocalEngine, "__call__", lambda s, p, *rest: asked.extend(p) or sample(s, p, *rest))
    assert evaluate_model(model_dir, problem_file, output_dir=tmp_path / "b", **SMALL) == unbroken
    assert samples(tmp_path / "b") == samples(tmp_path / "a")
    assert len(asked) == 8


@pytest.mark.parametrize("change", ["top_p", "weights", "problems"])
def test_other_settings_are_refused(tmp_path, model_dir, problem_file, change):
    model = shutil.copytree(model_dir, tmp_path / "model")
    evaluate_model(model, problem_file, **SMALL)
    before = samples(model / "eval")
    if change == "weights":
        tiny_model(initializer_range=0.2).save_pretrained(model)
    if change == "problems":
        Path(problem_file).write_text("problem,answer\nAnother?,1\n")
    with pytest.raises(InputError, match=f"other settings.*{change}"):
        evaluate_model(model, problem_file, **SMALL, top_p=0.9 if change == "top_p" else 0.7)
    assert samples(model / "eval") == before


def test_a_padded_batch_of_an_adapter_matches_plain_greedy_decoding(tmp_path, model_dir):
    base = tiny_model(name_or_path=model_dir)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    problems = ["Short?", "A rather longer problem?"]
    (tmp_path / "p.json").write_text(json.dumps([{"problem": problem, "answer": 1} for problem in problems]))
    evaluate_model(tmp_path / "adapter", tmp_path / "p.json", **SMALL, temperature=0, prompt_template="raw")
    for problem, sample in zip(problems, samples(tmp_path / "adapter" / "eval")[::2], strict=True):
        ids = TOKENIZER.encode(problem)
        for _ in range(sample["length"]):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert problem + sample["completion"] == TOKENIZER.decode(ids, skip_special_tokens=True)


def test_a_checkpoint_is_asked_as_it_was_trained(tmp_path, model_dir, problem_file):
    changes = {"prompt_template": "Q: {problem} A:", "save_strategy": "steps"}
    assert main(["train", *flags(tmp_path, model_dir, problem_file, **changes)]) == 0
    results = evaluate_model(tmp_path / "checkpoint-1", problem_file, **SMALL)
    assert results["settings"]["prompt_template"] == "Q: {problem} A:"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"num_samples": 0}, "num_samples=0"), ({"top_p": 1.5}, "top_p=1.5"), ({}, "holds no model")],
)
def test_bad_input(tmp_path, problem_file, options, cause):
    with pytest.raises(InputError, match=cause):
        evaluate_model(tmp_path, problem_file, **options)
