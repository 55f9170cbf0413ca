"""The formula, against values worked out on paper."""

import pytest
import torch

from trl_zvp import InputError, zvp_advantages

ENTROPY = torch.tensor([[1.0, 3.0, 2.0, 9.0]] * 3)
MASK = torch.tensor([[1, 1, 1, 0]] * 3)
SIGNS = torch.tensor([1, -1, 0])


@pytest.mark.parametrize(
    ("options", "right", "wrong"),
    [
        ({}, [0.1, 0.3, 0.2], [-0.2, 0.0, -0.1]),
        ({"entropy_peak": "running"}, [0.1, 0.3, 0.2], [0.0, 0.0, -0.1]),
        ({"shaping": "symmetric"}, [0.1, 0.3, 0.2], [-0.1, -0.3, -0.2]),
        ({"shaping": "constant"}, [0.1, 0.1, 0.1], [-0.1, -0.1, -0.1]),
        ({"alpha": 2.0, "positive_weight": 0.5, "negative_weight": 3.0}, [1.0, 3.0, 2.0], [-12.0, 0.0, -6.0]),
        ({"alpha": 0.0}, [0.0, 0.0, 0.0], [0.0, 0.0, 0.0]),
    ],
)
def test_values(options, right, wrong):
    expected = torch.tensor([[*right, 0.0], [*wrong, 0.0], [0.0] * 4])
    torch.testing.assert_close(zvp_advantages(ENTROPY, MASK, SIGNS, **options), expected)


@pytest.mark.parametrize("peak", ["response", "running"])
def test_untrained_tokens_change_nothing(peak):
    generator = torch.Generator().manual_seed(0)
    entropy, mask = torch.rand(40, 6, generator=generator), torch.rand(40, 6, generator=generator) < 0.4
    signs = torch.randint(-1, 2, (40,), generator=generator)
    mask[:10] = False
    shaped = zvp_advantages(entropy, mask, signs, entropy_peak=peak)
    assert torch.equal(zvp_advantages(entropy.masked_fill(~mask, torch.nan), mask, signs, entropy_peak=peak), shaped)
    assert (shaped * signs[:, None] >= 0).all()


def test_only_the_papers_peak_looks_ahead():
    later = ENTROPY.clone().index_fill(1, torch.tensor([2]), 5.0)
    assert zvp_advantages(later, MASK, SIGNS)[1, 0] == pytest.approx(-0.4)
    assert zvp_advantages(later, MASK, SIGNS, entropy_peak="running")[1, 0] == 0


def test_no_gradient_flows_through_the_entropy():
    assert not zvp_advantages(ENTROPY.clone().requires_grad_(), MASK, SIGNS).requires_grad


def test_an_unknown_shaping_lists_the_known():
    with pytest.raises(InputError, match="'asymmetric', 'symmetric', 'constant'"):
        zvp_advantages(ENTROPY, MASK, SIGNS, shaping="linear")
