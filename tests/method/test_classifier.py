"""Rewards that aren't 0 and 1."""

import math
import re

import pytest
import torch
from trl import GRPOConfig

from tests.reference import reference_change
from tests.support import (
    MIXED,
    RIGHT,
    TOKENIZER,
    WRONG,
    Script,
    make_trainer,
    relative_error,
    settings,
    step_logs,
    tiny_model,
    weight_change,
)
from trl_zvp import DynamicSamplingTrainer, InputError, ZVPConfig, ZVPWarning, probe_model
from trl_zvp.method.classifier import GroupClassifier, correctness_columns

NAN = math.nan


def judged(*batches, names=("reward",), **changes):
    """The signs of the last batch's groups."""
    classifier = GroupClassifier(names, torch.ones(len(names)), ZVPConfig(use_cpu=True, **changes))
    for batch in batches:
        rewards = torch.tensor(batch, dtype=torch.float32).view(len(batch), -1, len(names))
        rollouts = classifier(
            rewards, torch.full(rewards.shape[:2], 9), torch.zeros(rewards.shape[:2], dtype=torch.bool)
        )
    return rollouts.signs[:, 0].tolist()


@pytest.mark.parametrize(
    ("batches", "signs"),
    [
        ([[[0, 0], [1, 1], [0, 1]]], [-1, 1, 0]),
        ([[[-1, -1], [1, 1]]], [-1, 1]),
        ([[[-1, -1]]], [-1]),
        ([[[2, 2], [0, 0]]], [1, -1]),
        ([[[0.1, 0.1], [1, 1], [0, 0]]], [0, 1, -1]),
        ([[[0.6, 0.6]]], [0]),
        ([[[0, 0], [-1, -1]]], [0, -1]),
        ([[[-1, 0]], [[0, 0]]], [0]),
        ([[[-1, 1]], [[0, 0]]], [-1]),
        ([[[-2, -1]], [[-1, -1], [-2, -2]]], [0, -1]),
        ([[[0, 3]], [[1, 1]]], [0]),
        ([[[math.inf, math.inf], [1, 1]]], [0, 1]),
        ([[[0.1 + 0.2 + 0.7, 0.99999994]]], [1]),
    ],
)
def test_a_tie_gets_a_side_only_beyond_doubt(batches, signs):
    assert judged(*batches) == signs


def test_a_threshold_decides_every_tie():
    assert judged([[0.1, 0.1], [0.6, 0.6], [0, 0]], zvp_reward_threshold=0.0) == [1, 1, -1]
    assert judged([[0, 0], [-1, -1]], zvp_reward_threshold=-0.5) == [1, -1]


def test_a_total_is_right_or_wrong_only_if_every_function_agrees():
    groups = [[[1, 0]] * 2, [[0, 0]] * 2, [[1, -1]] * 2]
    assert judged(groups, names=["a", "b"]) == [0, -1, 0]
    assert judged([[[1, 1]] * 2], names=["a", "b"]) == [1]


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (["xmlcount_reward_func", "soft_format_reward_func", "int_reward_func", "correctness_reward_func"], [3]),
        (["correct_format", "Accuracy"], [1]),
        (["is_correct", "math_reward"], [1]),
        (["incorrect_penalty", "solved"], []),
        (["math_correct", "code_correct"], []),
    ],
)
def test_the_correctness_reward_is_found_by_its_name(names, columns):
    assert correctness_columns(names, None) == columns


def test_one_correctness_reward_for_each_task():
    options = {"names": ["math", "code", "format"], "zvp_correctness_reward": ["math", "code"]}
    assert judged([[[1, NAN, 0]] * 2, [[NAN, 0, 1]] * 2, [[NAN, 2, 1]] * 2], **options) == [1, -1, 1]
    with pytest.raises(InputError, match="scored one response"):
        judged([[[1, 1, 0]] * 2], **options)


def test_partial_credit_is_left_to_grpo_and_the_advice_works_when_pasted(tmp_path):
    script = Script([[0.1] * 4, RIGHT, [0.1] * 4, [1, 0.1, 0, 0.1]])
    trainer = make_trainer(tmp_path, script, config_class=GRPOConfig)
    with pytest.warns(ZVPWarning, match="values seen: 0, 0.1, 1") as caught:
        change = weight_change(trainer)
    (log,) = step_logs(trainer)
    assert (log["accuracy"], log["groups/frac_undecided"], log["groups/frac_all_right"]) == (5 / 16, 0.5, 0.25)
    expected = reference_change(
        tiny_model(), script.groups.values(), {"zvp_reward_threshold": 0.5, "zvp_negative_weight": 0}
    )
    assert relative_error(change, expected) < 1e-3

    statement, setting = re.findall("`(.*?)`", str(caught.pop(ZVPWarning).message))
    exec(f"{statement}\nargs = ZVPConfig(use_cpu=True, {setting})", names := {})
    assert names["args"].zvp_reward_threshold == 0.55


def test_graded_rewards_on_one_side_get_the_shaped_term_on_top(tmp_path):
    script = Script([[-0.5, -1, -1, -0.5]] * 4)
    trainer = make_trainer(tmp_path, script, zvp_shape_one_sided=True)
    change = weight_change(trainer)
    for response in (response for group in script.groups.values() for response in group):
        response.correctness, response.format = 0, response.correctness
    assert relative_error(change, reference_change(tiny_model(), script.groups.values(), {}, format_weight=1)) < 1e-3
    assert step_logs(trainer)[0]["groups/frac_all_wrong"] == 1


def test_what_was_seen_survives_a_resume_and_evaluation_adds_nothing(tmp_path):
    script = Script([[-1, 0, 0, 0]] * 4 + [WRONG] * 4)
    make_trainer(tmp_path, script, save_strategy="steps").train()
    resumed = make_trainer(tmp_path, script, max_steps=2)
    resumed.evaluate(resumed.train_dataset)
    assert resumed.classifier.seen == {}
    resumed.train(True)
    assert step_logs(resumed)[-1]["groups/frac_undecided"] == 1


def test_the_probe_and_the_baselines_judge_alike(tmp_path):
    script = Script([RIGHT, [0.1] * 4, [2, 2, 2, 2], MIXED])
    trainer = make_trainer(tmp_path, script, DynamicSamplingTrainer)
    trainer.train()
    args = ZVPConfig(**settings(tmp_path, per_device_eval_batch_size=4))
    result = probe_model(
        tiny_model(),
        trainer.train_dataset,
        script.correctness,
        args,
        processing_class=TOKENIZER,
        rollout_func=script.rollout,
    )
    assert (result.undecided, result.all_right, result.accuracy) == (0.5, 0.25, 0.25)
    assert step_logs(trainer)[0]["groups/frac_undecided"] == 0.5
    assert "zvp_reward_threshold=1.5" in str(result)
