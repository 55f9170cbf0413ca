"""`auto`, on paper and through the trainer."""

import math
import random
import warnings

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from tests.reference import reference_change
from tests.support import (
    MIXED,
    RIGHT,
    WRONG,
    Script,
    make_trainer,
    relative_error,
    step_logs,
    tiny_model,
    weight_change,
)
from trl_zvp import GRESOTrainer, InputError, Responses, ZVPConfig
from trl_zvp.errors import ZVPWarning
from trl_zvp.method.rules.auto import auto

ONE = [1, 0, 0, 0]


def on_paper(verdicts, grpo):
    verdicts, grpo, unused = torch.tensor(verdicts), torch.tensor(grpo, dtype=torch.float32), [None] * 3
    groups = (values.expand(len(grpo), -1) for values in (verdicts, grpo))
    return auto(Responses(*unused, None, grpo, *unused, verdicts, *groups)).tolist()


@pytest.mark.parametrize(
    ("verdicts", "grpo", "expected"),
    [
        ([1, -1, -1, -1], [1.5, -0.5, -0.5, -0.5], [4, 0, 0, 0]),
        ([1, 1, 1, -1], [0.5, 0.5, 0.5, -1.5], [4 / 3, 4 / 3, 4 / 3, 0]),
        ([1, 1], [0, 0], [1, 1]),
        ([-1, -1], [0, 0], [0, 0]),
        ([-1, -1], [0.7, -0.7], [0.7, -0.7]),
        ([1, 1], [0.7, -0.7], [1.7, 0.3]),
        ([1, 1, -1, -1], [1.1, 0.5, -0.7, -0.9], [2.3, 1.7, 0.1, -0.1]),
        ([1, -1, 0], [1, -0.4, -0.6], [2, 0, -0.6]),
        ([1, -1], [-0.7, 0.7], [-0.7, 0.7]),
        ([0, 0], [0.7, -0.7], [0.7, -0.7]),
    ],
)
def test_values_worked_out_on_paper(verdicts, grpo, expected):
    assert on_paper(verdicts, grpo) == pytest.approx(expected, abs=1e-6)


def test_it_keeps_grpos_order_within_a_verdict_and_never_its_rounding():
    rng = random.Random(0)
    for _ in range(300):
        verdicts = [rng.choice([1, -1]) for _ in range(rng.randint(2, 17))]
        level = {1: rng.random(), -1: -rng.random()}
        plain = on_paper(verdicts, [level[verdict] for verdict in verdicts])
        assert [advantage == 0 for advantage in plain] == [verdict < 0 for verdict in verdicts]
        grpo = [level[verdict] + rng.gauss(0, 0.5) for verdict in verdicts]
        own = on_paper(verdicts, grpo)
        for side in (1, -1):
            shifts = [a - g for a, g, verdict in zip(own, grpo, verdicts, strict=True) if verdict == side]
            assert shifts == pytest.approx(shifts[:1] * len(shifts), abs=1e-5)


@pytest.mark.parametrize("backend", ["liger", "trl"])
@pytest.mark.parametrize(
    ("groups", "changes"),
    [
        ([RIGHT, WRONG, ONE, [1, None, 1, 0]], {}),
        ([RIGHT, [-1] * 4, [1, -1, -1, -1], [None, None, 1, None]], {"num_iterations": 2, "max_steps": 2}),
        ([RIGHT, [0.5] * 4, [1, 0.5, 0, 0], ONE], {"temperature": 0.7}),
        ([[9, 8, 7, 7], [1, 2, 3, 3], [9, 6, 2, 1], [6, 1, 1, 1]], {"zvp_reward_threshold": 5}),
    ],
    ids=["0 and 1", "-1 and 1", "partial credit", "threshold"],
)
@pytest.mark.parametrize("with_format", [False, True])
def test_a_step_with_tools_matches_the_reference(tmp_path, backend, groups, changes, with_format):
    script = Script(groups, formats=[MIXED, [0, 1, 1, 0], [0, 3, 1, 0], [0, 9, 9, 9]], tool_mask=True)
    rewards = {"extra": {"reward_funcs": [script.format, script.correctness]}, "reward_weights": [0.25, 1.0]}
    trainer = make_trainer(
        tmp_path, script, method="auto", entropy_backend=backend, **changes | (rewards if with_format else {})
    )
    weight = 0.25 if with_format else None
    expected = reference_change(tiny_model(), script.groups.values(), changes | {"advantage_rule": "auto"}, weight)
    assert trainer.method == "auto" and relative_error(weight_change(trainer), expected) < 1e-3


@pytest.mark.parametrize(
    ("groups", "weights", "cause"),
    [
        ([[0.2, 0.9, 0.4, 0.4], [0.7, 0.1, 0, 1]] * 2, [1, 1], "zvp_reward_threshold"),
        ([[-1, 0, 0, -1], [0] * 4] * 2, [1, 1], "zvp_reward_threshold"),
        ([[1, 2, 2, 1], [1] * 4] * 2, [1, 1], "zvp_reward_threshold"),
        ([RIGHT, ONE] * 2, [1, 0], "no positive weight"),
        ([RIGHT, ONE] * 2, [1, -1], "no positive weight"),
    ],
)
def test_where_it_cannot_tell_it_is_grpo_and_says_so(tmp_path, groups, weights, cause):
    script = Script(groups, formats=[MIXED] * 4)
    shared = {"extra": {"reward_funcs": [script.format, script.correctness]}, "reward_weights": weights}
    expected = weight_change(make_trainer(tmp_path, script, GRPOTrainer, GRPOConfig, **shared))
    with pytest.warns(ZVPWarning, match=f"left 4 of the last 4 groups to GRPO.*{cause}"):
        assert relative_error(weight_change(make_trainer(tmp_path, script, method="auto", **shared)), expected) < 1e-4


def test_an_infinite_reward_leaves_the_weights_finite(tmp_path):
    script = Script([[1, -math.inf, 0, 0], ONE, RIGHT, WRONG])
    assert weight_change(make_trainer(tmp_path, script, method="auto")).isfinite().all()


def test_wrong_groups_teach_nothing_so_giving_up_gains_nothing(tmp_path):
    script = Script([WRONG] * 4, lengths=(0, 6))
    assert any(len(response.tokens) == 1 for group in script.groups.values() for response in group)
    assert weight_change(make_trainer(tmp_path, script)).any()
    trainer = make_trainer(tmp_path, script, method="auto")
    assert not weight_change(trainer).any() and "collapse" not in trainer.alarms.fired


def test_only_right_responses_run_and_nothing_is_warned_of(tmp_path):
    trainer = make_trainer(tmp_path, Script([RIGHT, WRONG, ONE, MIXED]), method="auto", max_steps=9)
    trainer.train()
    assert step_logs(trainer)[0]["skipped/frac_responses"] == 9 / 16 and not trainer.alarms.fired


@pytest.mark.parametrize("changes", [{"top_p": 0.9}, {"top_k": 20}, {"generation_kwargs": {"min_p": 0.1}}])
def test_narrowed_sampling_is_warned_of(tmp_path, changes):
    with pytest.warns(ZVPWarning, match="can narrow it. Set (top_p=1|top_k=0|min_p=0) "):
        make_trainer(tmp_path, method="auto", **changes)
    with warnings.catch_warnings(action="error", category=ZVPWarning):
        make_trainer(tmp_path, method="auto", temperature=0.7)
        make_trainer(tmp_path, **changes)


def test_the_method_is_a_setting_of_every_trainer(tmp_path):
    assert make_trainer(tmp_path).method == "zvp"
    assert make_trainer(tmp_path, None, GRESOTrainer, method="auto").method == "auto"
    assert make_trainer(tmp_path, method="auto", prompt_selection="greso").method == "auto+greso"
    assert make_trainer(tmp_path, method="auto", advantage_rule="grpo").method == "grpo"  # as `compare` does
    with pytest.raises(InputError, match=r"method.*auto"):
        ZVPConfig(tmp_path, use_cpu=True, method="Auto")
