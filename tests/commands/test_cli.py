"""`train`, `probe` and `demo` as a user runs them."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.support import MIXED, RIGHT, TOKENIZER, WRONG, Script, flags, make_trainer, settings, tiny_model
from trl_zvp import ZVPConfig, last_number_reward, probe_model
from trl_zvp.cli import main
from trl_zvp.data.arithmetic import arithmetic_problems
from trl_zvp.recipe import parse_recipe

REWARDS = """
def topic_is_sums(completions, topic, **_):
    return [float(t == "sums") for t in topic]

def constant(completions, **_):
    return [1.0] * len(completions)
"""


def logs(run):
    return json.loads((run / "trainer_state.json").read_text())["log_history"]


def test_flags_override_the_file_which_overrides_its_parent(tmp_path):
    (tmp_path / "parent.yaml").write_text(
        "model_name_or_path: m\ndataset_name: d\nzvp_alpha: 0.5\nseed: 1\nmethod: ds\n"
    )
    child = "\ufeffextends: parent.yaml\r\nseed: 2\r\nlearning_rate: 1e-5\r\nsave_strategy: no\r\n"
    (tmp_path / "child.yaml").write_bytes(child.encode())
    task, args, _ = parse_recipe(["--config", str(tmp_path / "child.yaml"), "--method", "grpo"])
    assert (task.method, args.zvp_alpha, args.seed, args.learning_rate) == ("grpo", 0.5, 2, 1e-5)
    assert args.save_strategy == "no"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"zvp_alpa": 0.2}, "Did you mean 'zvp_alpha'"),
        ({"zvp_shaping": "flat"}, "'asymmetric', 'symmetric', 'constant'"),
        ({"method": "ppo"}, "'zvp', 'grpo', 'ds', 'greso'"),
        ({"num_generations": 5}, "divisible"),
        ({"answer_column": "result"}, "Columns found: ['problem', 'answer']"),
        ({"reward_funcs": "nowhere.reward"}, "Can't import the reward function 'nowhere.reward'"),
        ({"reward_weights": [1, 2]}, "2 reward_weights"),
        ({"zvp_correctness_reward": "mine"}, "Choose from: 'math_reward'"),
        ({"prompt_template": "Solve it."}, "{problem}"),
        ({"eval_strategy": "steps"}, "eval_dataset_name"),
        ({"push_to_hub": True}, "token"),
        ({"resume_from_checkpoint": "nowhere"}, "Can't resume from nowhere"),
        ({"config": "nowhere.yaml"}, "Can't read the config file nowhere.yaml"),
        ({}, "'no/model' is neither a folder nor a model"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(tmp_path, problem_file, capsys, changes, cause):
    assert main(["train", *flags(tmp_path / "run", "no/model", problem_file, **changes)]) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("trl-zvp: error: ")]
    assert cause in line


def test_own_rewards_with_weights_on_a_task_without_answers(tmp_path, model_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    (tmp_path / "tasks.csv").write_text("prompt,topic\na,sums\nb,poems\nc,poems\nd,poems\n")
    rewards = {"reward_funcs": ["my_rewards.topic_is_sums", "my_rewards.py:constant"], "reward_weights": [2, 0.1]}
    assert (
        main(["train", *flags("run", model_dir, "tasks.csv", zvp_correctness_reward="topic_is_sums", **rewards)]) == 0
    )
    log = logs(tmp_path / "run")[0]
    assert (log["reward"], log["groups/frac_all_wrong"]) == pytest.approx((0.6, 0.75))


def test_both_methods_log_the_same_groups_and_only_zvp_learns_from_ties(tmp_path, model_dir, problem_file):
    for method in ("grpo", "zvp"):
        changes = {"method": method, "eval_dataset_name": problem_file, "train_on_held_out": True}
        assert main(["train", *flags(tmp_path / method, model_dir, problem_file, **changes)]) == 0
    (_, grpo, *_), (_, zvp, *_, evaluation) = logs(tmp_path / "grpo"), logs(tmp_path / "zvp")  # the start comes first
    shares = [name for name in zvp if "groups/frac" in name]
    assert shares and [grpo[name] for name in shares] == [zvp[name] for name in shares]
    assert (grpo["groups/frac_all_wrong"], grpo["grad_norm"], evaluation["eval_acc@4"]) == (1, 0, 0)
    assert zvp["grad_norm"] > 0


def test_a_folder_is_never_taken_over_by_another_run(tmp_path, model_dir, problem_file, capsys):
    def train(**changes):
        return main(["train", *flags(tmp_path, model_dir, problem_file, save_strategy="steps", **changes)])

    assert train() == 0
    saved = (tmp_path / "model.safetensors").read_bytes()
    assert train(method="grpo") == train(zvp_alpha=0.2) == 2
    assert "method was 'zvp', is now 'grpo'" in capsys.readouterr().err
    assert train() == 0
    assert (tmp_path / "model.safetensors").read_bytes() == saved
    assert train(method="grpo", resume_from_checkpoint=True, max_steps=2) == 0
    assert [log["step"] for log in logs(tmp_path) if "loss" in log] == [1, 2]


def test_an_adapter_trains_further(tmp_path, model_dir, problem_file):
    lora = {"use_peft": True, "lora_target_modules": "all-linear"}
    assert main(["train", *flags(tmp_path / "a", model_dir, problem_file, **lora)]) == 0
    assert main(["train", *flags(tmp_path / "b", tmp_path / "a", problem_file, learning_rate=1e-4, seed=5)]) == 0
    first, second = (load_file(tmp_path / run / "adapter_model.safetensors") for run in "ab")
    assert 0 < max((first[name] - second[name]).abs().max() for name in first) < 1e-4


def test_probe_gives_the_shares_and_changes_nothing(tmp_path):
    script, model = Script([RIGHT, WRONG, MIXED, WRONG], cut_off={(1, 0), (2, 0)}), tiny_model()
    data, args = make_trainer(tmp_path, script).train_dataset, ZVPConfig(**settings(tmp_path / "unused"))
    result = probe_model(model, data, script.correctness, args, processing_class=TOKENIZER, rollout_func=script.rollout)
    tokens = [sum(len(r.tokens) for r in group) for group in script.groups.values()]
    assert (result.all_right, result.all_wrong, result.mixed, result.cut_off) == (0.25, 0.5, 0.25, 2 / 16)
    assert result.wasted_tokens == pytest.approx(1 - tokens[2] / sum(tokens))
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)
    assert args.output_dir == str(tmp_path / "unused") and "Next:" not in str(result)
    assert not (tmp_path / "unused").exists()


def test_probe_says_what_to_mend(tmp_path, model_dir, problem_file, capsys):
    assert main(["probe", *flags(tmp_path, model_dir, problem_file, max_eval_problems=5)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for text in (
        "On 5 problems",
        "all-wrong groups 100.0%",
        "Raise max_completion_length",
        "Next: trl-zvp probe --output_dir",
    ):
        assert text in printed


def test_demo(tmp_path, model_dir, capsys):
    assert main(["demo", "--output_dir", str(tmp_path), "--model_name_or_path", model_dir, "--max_steps", "2"]) == 0
    printed = capsys.readouterr().out
    for text in ("Next: trl-zvp init", "accuracy before", "accuracy after", "GRPO would have wasted"):
        assert text in printed
    assert not torch.equal(load_file(tmp_path / "model.safetensors")["lm_head.weight"], tiny_model().lm_head.weight)


def test_the_demos_task():
    train, held_out = arithmetic_problems(seed=0, held_out=48)
    sums = [
        [frozenset(map(int, re.findall(r"\d+", prompt))) for prompt in data["prompt"]] for data in (train, held_out)
    ]
    assert (len(held_out), len({*sums[0], *sums[1]})) == (48, len(train) + 48)
    assert [str(sum(pair)) for pair in sums[1]] == held_out["solution"][:]
    assert last_number_reward(["3 + 4 = 7.", "7 or 17", "7.5", "-7", ""], ["7"] * 5) == [1, 0, 0, 0, 0]
