"""Each advantage rule, on paper and through the trainer against the float64 reference."""

import math

import pytest
import torch

from tests.reference import reference_change
from tests.support import RIGHT, WRONG, Script, make_trainer, relative_error, tiny_model, weight_change
from trl_zvp import InputError, Responses, ZVPConfig, group_signs
from trl_zvp.choices import CHOICES, Method

NAN, FIFTH = math.nan, 5**-0.5


def advantages(rule, rewards, right_above=0):
    group = torch.tensor([rewards], dtype=torch.float32).expand(len(rewards), -1)
    entropy = torch.tensor([1.0, 3.0]).expand(len(rewards), -1)
    settings = ZVPConfig(use_cpu=True, zvp_entropy_peak="response")
    signs, grpo = group_signs(group[:1], right_above)[0], torch.full((len(rewards),), 7.0)
    batch = Responses(group[0], group, group > right_above, signs, grpo, entropy, torch.ones_like(entropy), settings)
    return Method(rule).rule(batch).flatten().tolist()


@pytest.mark.parametrize(
    ("rule", "rewards", "expected"),
    [
        ("grpo", [0, 1], [7, 7]),
        ("zvp", [0, 0], [6.8, 7, 6.8, 7]),
        ("zvp", [1, 1], [7.1, 7.3, 7.1, 7.3]),
        ("ngrpo", WRONG, [-FIFTH] * 4),
        ("ngrpo", [-1] * 4, [-FIFTH] * 4),
        ("ngrpo", RIGHT, [0] * 4),
        ("ngrpo", [0.7] * 8, [0] * 8),
        ("ngrpo", [1, 0, 0], [0.75**0.5, -(0.75**0.5), -(0.75**0.5)]),
        ("ngrpo", [0, NAN, 0, 0], [-0.5, 0, -0.5, -0.5]),
        ("ngrpo", [NAN, NAN], [0, 0]),
        ("maxrl", [1, 0, 0, 0], [3, -1, -1, -1]),
        ("maxrl", [1, NAN, 1, 0], [0.5, 0, 0.5, -1]),
        ("maxrl", WRONG, [0] * 4),
        ("maxrl", RIGHT, [0] * 4),
        ("right_only", [1, 0, 0, 0], [4, 0, 0, 0]),
        ("right_only", [1, NAN, 1, 0], [1.5, 0, 1.5, 0]),
        ("right_only", WRONG, [0] * 4),
        ("right_only", RIGHT, [1] * 4),
    ],
)
def test_values_worked_out_on_paper(rule, rewards, expected):
    assert advantages(rule, rewards) == pytest.approx(expected, abs=1e-4)


def test_other_scales_never_turn_a_rule_around():
    assert advantages("ngrpo", [0, 0], right_above=-0.5) == [0, 0]
    with pytest.raises(InputError, match="no reward below 0"):
        advantages("maxrl", [1, -1, -1])


@pytest.mark.parametrize("rule", CHOICES["advantage_rule"])
def test_a_step_matches_the_reference(tmp_path, rule):
    script = Script([RIGHT, WRONG, [1, 0, 0, 0], [1, None, 1, 0]])
    changes = {"advantage_rule": rule, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
    trainer = make_trainer(tmp_path, script, **changes)
    assert trainer.method == rule
    assert (
        relative_error(weight_change(trainer), reference_change(tiny_model(), script.groups.values(), changes)) < 1e-3
    )
