"""What held-out scoring in training keeps of each problem, and what the probe shows."""

import json
import re

import pytest
from datasets import Dataset

from tests.support import EOS, TOKENIZER, flags, make_trainer, prompts_dataset
from trl_zvp import ZVPWarning
from trl_zvp.cli import main
from trl_zvp.generation.local import LocalEngine
from trl_zvp.method.gains import Gain


def solved_later(prompts, trainer_state, **_):
    return [float(trainer_state.global_step > 0 and prompt != "Hard?") for prompt in prompts]


def trained(folder, prompts, **changes):
    extra = {"reward_funcs": solved_later, "eval_dataset": Dataset.from_dict({"prompt": prompts})}
    trainer = make_trainer(folder, extra=extra, max_completion_length=2, eval_on_start=True, **changes)
    trainer.train(), trainer.evaluate()
    return trainer


def stages(folder):
    return json.loads((folder / "held_out.json").read_text())["stages"]


def test_the_gain_counts_a_problem_once_and_not_if_it_was_trained_on(tmp_path):
    plain = trained(tmp_path, ["Easy?", "Hard?", "Easier?"]).gain_over_start()
    gain = trained(tmp_path, ["Easy?", "Hard?", "Easier?", *["easy? "] * 5, "What comes  after 3?"]).gain_over_start()
    assert (plain.before, plain.after, plain.problems) == (0, 2 / 3, 3)
    assert gain == plain._replace(trained_on=1) and "3 problems, without 1 that are in the training data" in str(gain)
    assert Gain.of(stages(tmp_path)["start"], stages(tmp_path)["final"]) == gain
    with pytest.warns(ZVPWarning, match="Every problem of eval_dataset is in train_dataset"):
        assert trained(tmp_path, list(prompts_dataset(2)["prompt"])).gain_over_start() is None


def test_each_stage_keeps_its_scores_and_a_response(tmp_path, monkeypatch):
    def build():
        data = Dataset.from_dict({"prompt": ["A?", "B?"], "solution": ["a", "b"]})
        extra = {
            "reward_funcs": lambda completions, **_: [float(text == "b") for text in completions],
            "eval_dataset": data,
        }
        return make_trainer(tmp_path, extra=extra, save_strategy="steps", max_steps=len(said))

    def sample(_, prompts, *__):
        return [[*TOKENIZER.encode(said[-1] if row % 4 else "x"), EOS] for row in range(len(prompts))]

    said = ["a"]
    monkeypatch.setattr(LocalEngine, "__call__", sample)
    trainer = build()
    trainer.evaluate()
    trainer.stage, said[0] = "sft", "b"
    trainer.evaluate(), trainer.train()
    said.append("c")
    trainer = build()
    trainer.train(resume_from_checkpoint=True), trainer.evaluate()
    build().evaluate()
    found = {name: (s["update"], s["accuracy"][0], s["responses"][0]) for name, s in stages(tmp_path).items()}
    assert found == {"start": (0, 0, "x"), "sft": (0, 0.75, "b"), "final": (2, 0, "x")}
    stored = json.loads((tmp_path / "held_out.json").read_text())
    assert dict(zip(stored["prompts"], stored["solutions"], strict=True)) == {"A?": "a", "B?": "b"}
    assert trainer.gain_over_start().before == 0


def test_the_probe_shows_responses_of_each_kind_and_one_next_command(
    tmp_path, model_dir, problem_file, monkeypatch, capsys
):
    def sample(_, prompts, *__):
        return [TOKENIZER.encode("\\boxed{5}\n") + [EOS] * (row != 0) for row in range(len(prompts))]

    monkeypatch.setattr(LocalEngine, "__call__", sample)
    given = flags(tmp_path, model_dir, problem_file, prompt_template="raw")
    assert main(["probe", *given, "--pass_rates", str(tmp_path / "rates.jsonl")]) == 0
    shown = capsys.readouterr().out
    responses = re.findall(r"Prompt: +(.*)\nResponse: (.*)\nGold: +(.*)\nRewards: +(.*)", shown)
    assert responses == [
        ("What is 4+1?", "\\boxed{5}\\n", "5", "math_reward 1.0"),
        ("What is 0+1?", "\\boxed{5}\\n", "1", "math_reward 0.0"),
        ("What is 1+1?", "\\boxed{5}\\n", "2", "math_reward 0.0"),
    ]
    assert shown.count("trl-zvp") == 1 and shown.endswith(f"Next: trl-zvp train {' '.join(given)}\n")
