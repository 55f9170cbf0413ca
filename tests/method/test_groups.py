from math import nan

import pytest
import torch

from trl_zvp import group_signs
from trl_zvp.method.groups import GroupKind, classify_groups


@pytest.mark.parametrize(
    ("rewards", "threshold", "kind", "signs"),
    [
        ([1, 1, 1], 0, "all_right", [1, 1, 1]),
        ([0, 0, 0], 0, "all_wrong", [-1, -1, -1]),
        ([-1, -1, -1], 0, "all_wrong", [-1, -1, -1]),
        ([1, 0, 1], 0, "mixed", [0, 0, 0]),
        ([0.7] * 8, 0, "all_right", [1] * 8),
        ([0.7, 0.70000005], 0, "all_right", [1, 1]),
        ([0.7, 0.7001], 0, "mixed", [0, 0]),
        ([0.1, 0.1], 0.1, "all_wrong", [-1, -1]),
        ([0, nan, 0], 0, "all_wrong", [-1, 0, -1]),
        ([1, nan, nan], 0, "unscored", [0, 0, 0]),
        ([nan, nan], 0, "unscored", [0, 0]),
        ([1], 0, "unscored", [0]),
    ],
)
def test_kind_and_signs(rewards, threshold, kind, signs):
    rewards = torch.tensor([rewards], dtype=torch.float32)
    assert GroupKind(classify_groups(rewards, threshold).item()).label == kind
    assert group_signs(rewards, threshold).tolist() == [signs]
