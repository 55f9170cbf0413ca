"""The card gives a stranger what they need."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import LoraConfig

from tests.hub_server import TOKEN, card_errors
from tests.support import TOKENIZER, make_trainer, settings
from trl_zvp import export_model, push_run
from trl_zvp.cli import main

HOSTILE = "Answer in \"JSON\" \\n only.\n```\n## Quick start\n<script>x</script> | $1 \\g<0> ''' é"


def html(folder):
    return MarkdownIt().enable("table").render(ModelCard.load(Path(folder, "README.md")).text)


def quick_start(folder):
    """Runs the card's code. Gives its variables, and the code."""
    tokens = MarkdownIt().parse(ModelCard.load(Path(folder, "README.md")).text)
    (code,) = [token.content for token in tokens if token.type == "fence" and token.info == "python"]
    exec(code.replace("path/to/this/folder", str(folder)), names := {})
    assert names["output"].size(1) > names["inputs"]["input_ids"].size(1)
    return names, code


def run_quick_start(folder):
    """Gives the prompt that the model was asked, and the code."""
    names, code = quick_start(folder)
    return names["tokenizer"].decode(names["inputs"]["input_ids"][0]), code


@pytest.fixture
def recipe(tmp_path, monkeypatch, model_dir, problem_file):
    monkeypatch.chdir(tmp_path)
    values = settings("run", model_name_or_path=model_dir, dataset_name=problem_file, eval_dataset_name=problem_file)
    values["train_on_held_out"] = True
    values |= {"use_peft": True, "lora_target_modules": "all-linear", "save_strategy": "steps", "save_steps": 1}
    values |= {"reward_funcs": "tests.support.even_first_token", "max_steps": 2, "max_completion_length": 3}
    values |= {"system_prompt": HOSTILE, "prompt_template": "Task: {problem} {}", "keep_chat_template": True}
    Path("recipe.yaml").write_text(json.dumps(values))
    assert main(["train", "--config", "recipe.yaml"]) == 0
    return ["--config", "recipe.yaml"]


def test_the_prompt_and_a_quick_start_that_runs(recipe):
    for source, name in (("run", "merged"), ("run/checkpoint-1", "early")):
        assert main(["export", source, "--output_dir", name]) == 0
    for folder, updates in {"run": 2, "merged": 2, "run/checkpoint-1": 1, "early": 1}.items():
        page = html(folder)
        assert "<script>" not in page and page.count("<h2>Quick start</h2>") == 1 and "More Information" not in page
        assert (
            "```\n## Quick start\n&lt;script&gt;x&lt;/script&gt; | $1 \\g&lt;0&gt;" in page
            and "Task: {problem}" in page
        )
        cells = re.findall("<td>(.*?)</td>", page)
        assert {"sums.csv, 8 problems", "even_first_token", "0.1, constant"} <= set(cells)
        assert cells[cells.index("updates") + 1] == str(updates)
        prompt, code = run_quick_start(folder)
        assert prompt == f"s:{HOSTILE}\nu:Task: What is 17 times 3? {{}}\na:".replace("é", "<unk>")
        assert ("peft" in code) == ("run" in folder)


@pytest.mark.parametrize(
    ("template", "asked"),
    [
        (None, "^What is 17 times 3?"),
        ("{first} and {a b}", "^... and ..."),
        ("^Q: {problem}", "^Q: What is 17 times 3?"),
        (
            [{"role": "user", "content": "{problem}"}, {"role": "assistant", "content": "It is"}],
            "u:What is 17 times 3?\na:It is",
        ),
    ],
)
def test_the_quick_start_asks_as_training_did(tmp_path, template, asked):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.bos_token, tokenizer.add_bos_token = "^", True
    trainer = make_trainer(tmp_path / "run", extra={"processing_class": tokenizer})
    trainer.prompt_template = template
    trainer.save_model(tmp_path / "elsewhere")
    assert run_quick_start(tmp_path / "elsewhere")[0] == asked


@pytest.mark.parametrize("licence", [{}, {"license": "other", "license_name": "its-own"}])
def test_the_licence_is_the_base_models(tmp_path, model_dir, licence):
    base = shutil.copytree(model_dir, tmp_path / "base")
    (base / "README.md").write_text(f"---\n{json.dumps(licence)}\n---\n")
    trainer = make_trainer(tmp_path / "run", model=str(base), extra={"peft_config": LoraConfig()})
    trainer.save_model()
    for folder in (tmp_path / "run", export_model(tmp_path / "run", tmp_path / "merged")):
        metadata = ModelCard.load(folder / "README.md").data.to_dict()
        assert {key: value for key, value in metadata.items() if key.startswith("licen")} == licence


def test_each_score_stands_with_its_sampling_and_the_starts_and_an_export_keeps_it(recipe, hub):
    assert main(["eval", *recipe]) == main(["eval", *recipe, "--model_name_or_path", "run"]) == 0
    assert main(["export", "run", "--output_dir", "merged"]) == 0
    logs = json.loads(Path("run/trainer_state.json").read_text())["log_history"]
    end, start = (
        json.loads(Path("run", f, "results.json").read_text())["mean"]["acc@8"] for f in ("eval", "eval-start")
    )
    expected = [
        ["evaluation set", "acc@4", f"{logs[-1]['eval_acc@4']:.1%}", f"{logs[0]['eval_acc@4']:.1%}", "top_p 1.0"],
        ["sums", "acc@8", f"{end:.1%}", f"{start:.1%}", "top_p 0.7"],
    ]
    for folder in ("run", "merged"):
        push_run(folder, "user/model", token=TOKEN)
        text = hub.repos["user/model"]["README.md"].decode()
        rows = [line.strip("| ").replace("†", "").split(" | ") for line in text.splitlines() if "| acc@" in line]
        assert [[*row[:4], row[4].split(", ")[2]] for row in rows] == expected
        assert ("the adapter's, from before it was merged" in text) == (folder == "merged")
        assert 'name = "user/model"' in text and not card_errors(text)


def test_a_graded_reward_gives_no_accuracy(tmp_path):
    trainer = make_trainer(tmp_path, extra={"reward_funcs": lambda row, **_: [r / 10 for r in row]})
    trainer.evaluate(trainer.train_dataset)
    trainer.save_model()
    results = ModelCard.load(tmp_path / "README.md").data.eval_results
    assert [(each.metric_type, each.metric_value) for each in results] == [("reward", pytest.approx(0.35))]
