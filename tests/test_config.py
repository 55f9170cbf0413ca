import math

import pytest

from tests.support import settings
from trl_zvp import DynamicSamplingConfig, GRESOConfig, InputError, ZVPConfig


@pytest.mark.parametrize(
    ("config_class", "name", "value", "valid"),
    [
        (ZVPConfig, "zvp_alpha", -0.1, "finite number >= 0"),
        (ZVPConfig, "zvp_alpha", math.nan, "finite number >= 0"),
        (ZVPConfig, "zvp_alpha", math.inf, "finite number >= 0"),
        (ZVPConfig, "zvp_alpha", "0.1", "finite number >= 0"),
        (ZVPConfig, "zvp_negative_weight", -1, "finite number >= 0"),
        (ZVPConfig, "zvp_reward_threshold", math.nan, "finite number"),
        (ZVPConfig, "zvp_shaping", "Symmetric", "'asymmetric', 'symmetric', 'constant'"),
        (ZVPConfig, "zvp_entropy_peak", "batch", "'response', 'running'"),
        (ZVPConfig, "entropy_backend", "triton", "'auto', 'liger', 'trl'"),
        (ZVPConfig, "max_rollouts", 0, "whole number >= 1"),
        (ZVPConfig, "max_rollouts", 15, "a rollout batch has 16"),
        (DynamicSamplingConfig, "max_sampling_rounds", 0, "whole number >= 1"),
        (GRESOConfig, "greso_p_easy", 1.0, ">= 0.05 and <= 0.95"),
    ],
)
def test_a_bad_setting_fails_with_the_valid_values(tmp_path, config_class, name, value, valid):
    with pytest.raises(InputError, match=f"{name}=.*{valid}"):
        config_class(**settings(tmp_path, **{name: value}))


def test_the_defaults_work_without_a_gpu(tmp_path):
    assert ZVPConfig(str(tmp_path)).zvp_alpha == 0.1


@pytest.mark.parametrize(("max_steps", "expected"), [(-1, 12), (5, 5), (50, 12)])
def test_a_rollout_budget_sets_the_updates(tmp_path, max_steps, expected):
    changes = {"max_steps": max_steps, "max_rollouts": 100, "steps_per_generation": 2, "num_iterations": 2}
    assert ZVPConfig(**settings(tmp_path, **changes)).max_steps == expected
