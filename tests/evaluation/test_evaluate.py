import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import EOS, TOKENIZER, flags, tiny_model
from trl_zvp import InputError, evaluate_model
from trl_zvp.cli import main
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
    assert results["format_version"] == 1
    assert (results["settings"]["temperature"], results["settings"]["top_p"]) == (1, 0.7)
    expected = {"acc@4": 1 / 4, "pass@4": 2 / 3, "pass@1": 1 / 4, "pass@2": (5 / 6 + 1 / 2) / 3}
    assert results["benchmarks"]["[b]one"] == pytest.approx(expected)
    assert results["mean"]["acc@4"] == (1 / 4 + 1 / 2) / 2
    low, high = results["details"]["[b]one"]["intervals"]["acc@4"]
    assert 0 < low < 1 / 4 < high < 1
    assert samples(tmp_path)[6:8] == [
        {"benchmark": "[b]one", "problem_id": 1, "sample": n, "completion": f"\\boxed{{{n}}}"}
        | {"extracted_answer": str(n), "solution": "2", "correct": n == 2, "length": 12 - n, "truncated": n == 3}
        for n in (2, 3)
    ]
    assert "[b]one" in capsys.readouterr().out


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


def test_the_models_own_sampling_defaults_are_ignored(tmp_path, model_dir, problem_file):
    model = shutil.copytree(model_dir, tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "min_p": 0.9, "eos_token_id": 1}')
    evaluate_model(model, problem_file, **SMALL)
    evaluate_model(model_dir, problem_file, output_dir=tmp_path, **SMALL)
    assert samples(model / "eval") == samples(tmp_path)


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
