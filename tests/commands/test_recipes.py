"""Recipes as people bring them, and rewards that go wrong."""

import json

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForSequenceClassification
from trl import get_quantization_config

from tests.support import TOKENIZER, flags, make_trainer, tiny_model
from trl_zvp import InputError, defaults, evaluate_model, math_reward, think_answer_reward
from trl_zvp.cli import main
from trl_zvp.recipe import parse_recipe
from trl_zvp.store.upgrades import EARLIER_DEFAULTS

START = "model_name_or_path: m\ndataset_name: d\n"


def parse(tmp_path, text, *more):
    (tmp_path / "recipe.yaml").write_text(START + text)
    return parse_recipe(["--config", str(tmp_path / "recipe.yaml"), *more])


def test_the_keys_of_open_r1_and_older_trl_are_translated_aloud(tmp_path, caplog):
    text = "torch_dtype: bfloat16\ndataset_prompt_column: q\nwarmup_ratio: 0.1\noverwrite_output_dir: true\n"
    text += (
        'reward_funcs: [accuracy, format]\nsystem_prompt: "Think.\\nThen answer."\nchat_template: "{{ messages }}"\n'
    )
    task, args, model = parse(
        tmp_path, text + "gradient_checkpointing: true\nreport_to: []\nlr_scheduler_kwargs: {a: 1}"
    )
    assert (model.dtype, task.problem_column, args.get_warmup_steps(50), task.overwrite) == ("bfloat16", "q", 5, False)
    assert task.reward_funcs == ["math_reward", "think_answer_reward"]
    assert all(
        key in caplog.text
        for key in ("torch_dtype", "dataset_prompt_column", "warmup_ratio", "overwrite_out", "format")
    )
    assert parse(tmp_path, "", "--torch_dtype=float16").model.dtype == "float16"
    answers = ["<think>\na\n</think>\n<answer>\n1\n</answer>", "<think>a</think><answer>1</answer>", "1"]
    assert think_answer_reward(answers) == [1, 0, 0]
    parsed = [("a", "\n<answer>\n1\n</answer>"), ("a", "1"), ("a", ""), ("", "<answer>\n1\n</answer>")]
    messages = [[{"role": "assistant", "reasoning_content": thoughts, "content": text}] for thoughts, text in parsed]
    assert think_answer_reward(messages) == [1, 0, 0, 0]


def test_every_bad_key_is_reported_at_once_and_only_a_typo_gets_a_hint(tmp_path):
    text = (
        "max_prompt_length: 5\nlearning_rat: 1\ndataset_label_column: a\nenv:\nlearning_rate:\nnum_generations: 4.0\n"
    )
    text += 'reward_funcs: [tag_count]\nsystem_prompt: "Use \\boxed{}"\nbf16: maybe\nseed: [1]\n'
    with pytest.raises(InputError) as error:
        parse(tmp_path, text, "--temprature", "1", "--colour", "red")
    faults = [
        *("no longer cuts prompts", "Did you mean 'learning_rate'", "'dataset_label_column'.\n", "env must hold"),
        *("learning_rate is empty", "num_generations: 4.0 is not a whole number", "open_r1.rewards.tag_count_reward"),
        *("system_prompt: \\boxed was written with one backslash", "bf16: 'maybe' is not true or false", "seed: [1]"),
        *("Did you mean 'temperature'", "'colour'.\n", "has 12 faults"),
    ]
    assert [fault for fault in faults if fault not in str(error.value)] == []


ALIASES = "".join(f"  a{i}: &a{i} [{', '.join([f'*a{i - 1}' if i else 'x' * 999] * 9)}]\n" for i in range(10))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nbeta: 0\nseed: 2\n", "sets seed more than once"),
        ("env: {A: 1, 'A': 2}\n", "sets A more than once"),
        ("chat_template_kwargs:\n" + ALIASES, "aliases stand for too many"),
        ("chat_template_kwargs: &a {b: *a}\n", "nested too deeply"),
        ("chat_template_kwargs:\n" + "- " * 2000, "recursion"),
        ("run_name: 2024-13-45\n", "month must be"),
    ],
    ids=range(6),
)
def test_absurd_yaml_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"Can't read the config file .*{cause}"):
        parse(tmp_path, text)


def test_values_as_yaml_reads_them(tmp_path):
    text = "reward_weights: [1e-1, 2]\nlearning_rate: 1e-5\nrun_name: 7\nbeta: 0\nmax_rollouts:\nscale_rewards: false\n"
    _, args, model = parse(tmp_path, text + "zvp_correctness_reward: [a, b]\nlora_target_modules: all-linear\n")
    assert (args.reward_weights, args.learning_rate, args.run_name, args.max_rollouts) == ([0.1, 2], 1e-5, "7", None)
    assert (args.zvp_correctness_reward, model.lora_target_modules) == (["a", "b"], "all-linear")


BF16 = "bf16: true\ndtype: bfloat16\n"


@pytest.mark.parametrize(
    ("family", "has_bf16", "text", "more", "expected"),
    [
        ("qwen3", False, BF16, [], ("fp16", "float16")),
        ("qwen3", False, "", [], ("fp16", "float32")),
        ("qwen3", False, "bf16: false\n", [], ("no", "float32")),
        ("gemma3_text", False, BF16, [], ("no", "float32")),
        ("qwen3", False, BF16, ["--bf16", "true"], ("bf16", "bfloat16")),
        ("qwen3", True, BF16, [], ("bf16", "bfloat16")),
    ],
)
def test_a_gpu_without_bf16_takes_another_type(tmp_path, monkeypatch, family, has_bf16, text, more, expected):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation)
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    monkeypatch.setattr("transformers.TrainingArguments._setup_devices", torch.device("cpu"))
    monkeypatch.setattr("transformers.TrainingArguments.world_size", 1)
    _, args, model = parse(tmp_path, text + "load_in_4bit: true\n", "--model_name_or_path", str(tmp_path), *more)
    assert (args.mixed_precision, model.dtype) == expected
    assert get_quantization_config(model).bnb_4bit_compute_dtype == getattr(torch, model.dtype)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_a_recipe_with_bf16_runs_without_a_gpu(tmp_path, caplog):
    _, args, model = parse(tmp_path, BF16 + "use_cpu: false\n")
    assert (args.mixed_precision, model.dtype) == ("no", "float32")
    assert "finds no GPU" in caplog.text


def test_a_setting_that_a_recipe_leaves_out_stays_unset(tmp_path):
    args = parse(tmp_path, "zvp_entropy_peak: running\n", "--disable_dropout", "false").args
    assert set(EARLIER_DEFAULTS) - set(defaults.unset(args)) == {"zvp_entropy_peak", "disable_dropout"}


def test_a_system_prompt_a_reward_model_and_a_factory_in_training_and_evaluation(tmp_path, model_dir, problem_file):
    AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config).save_pretrained(tmp_path / "judge")
    TOKENIZER.save_pretrained(tmp_path / "judge")
    (tmp_path / "recipe.yaml").write_text(
        f"system_prompt: Be brief.\nreward_model_name_or_path: {tmp_path}/judge\nreward_funcs:\n- math_reward\n"
        "- trl.rewards.get_soft_overlong_punishment: {max_completion_len: 20, soft_punish_cache: 20}\n"
    )
    assert (
        main(["train", "--config", str(tmp_path / "recipe.yaml"), *flags(tmp_path / "run", model_dir, problem_file)])
        == 0
    )
    log = json.loads((tmp_path / "run" / "trainer_state.json").read_text())["log_history"][0]
    assert log["rewards/soft_overlong_punishment_reward/mean"] == pytest.approx(-log["completions/mean_length"] / 20)
    assert log["rewards/judge/std"] > 0
    assert json.loads((tmp_path / "run" / "_run.json").read_text())["samples"][0]["prompt"].startswith(
        "s:Be brief.\nu:"
    )
    results = evaluate_model(tmp_path / "run", problem_file, num_samples=2, max_completion_length=4)
    details = results["details"]["sums"]
    assert list(details["rewards"]) == ["math_reward", "soft_overlong_punishment_reward", "judge"]
    assert details["rewards"]["soft_overlong_punishment_reward"] == pytest.approx(-details["mean_length"] / 20)
    assert results["mean"]["acc@2"] == 0


def test_a_text_template_says_that_it_drops_the_chat_template(tmp_path, model_dir, problem_file, capsys):
    for keep, prompt in ((False, "Q: What"), (True, "u:Q: What")):
        changes = {"prompt_template": "Q: {problem}", "keep_chat_template": keep}
        assert main(["train", *flags(tmp_path / str(keep), model_dir, problem_file, **changes)]) == 0
        assert ("chat template is NOT applied" in capsys.readouterr().err) != keep
        assert json.loads((tmp_path / str(keep) / "_run.json").read_text())["samples"][0]["prompt"].startswith(prompt)


async def slow_words(completions, **_):
    return ["1"] * len(completions)


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda completions, **_: ["yes"] * len(completions), "<lambda> returned 'yes'"),
        (slow_words, "slow_words returned '1'"),
        (lambda **_: 1.0, "returned 1.0. It must return a list"),
        (lambda **_: None, "returned None"),
        (math_reward, r"math_reward needs a column 'solution', and the data has \['prompt', 'row'\]"),
    ],
)
def test_a_faulty_reward_is_named(tmp_path, reward, cause):
    with pytest.raises(InputError, match=cause):
        make_trainer(tmp_path, extra={"reward_funcs": reward}).train()


def test_an_error_in_a_reward_keeps_its_traceback(tmp_path, model_dir, problem_file):
    (tmp_path / "mine.py").write_text("def reads(**_):\n    return open('/no/such/file')\n")
    with pytest.raises(FileNotFoundError, match="arose in the reward function reads") as error:
        main(["train", *flags(tmp_path, model_dir, problem_file, reward_funcs=f"{tmp_path}/mine.py:reads")])
    assert error.traceback[-1].name == "reads"


def test_a_prompt_beyond_the_context_is_named_by_row_before_training(tmp_path, model_dir, capsys):
    prompts = ["Short?"] * 5 + ["x" * 200_000]
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"problem": p, "answer": 1}) + "\n" for p in prompts))
    assert main(["train", *flags(tmp_path / "run", model_dir, tmp_path / "p.jsonl")]) == 2
    assert "p.jsonl, row 6: its prompt has 200," in capsys.readouterr().err
    with pytest.raises(InputError, match="row 6: its prompt has 200,000 tokens"):
        make_trainer(tmp_path, extra={"train_dataset": Dataset.from_dict({"prompt": prompts, "row": range(6)})}).train()
