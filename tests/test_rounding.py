import pytest
import torch

from trl_zvp.rounding import round_stochastically


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_below_half_a_step_is_kept_on_average(dtype):
    torch.manual_seed(0)
    base = (0.02 * torch.randn(1000, 1000)).to(dtype).float()
    update = 0.02 * torch.finfo(dtype).eps / 20 * torch.randn_like(base)

    def kept(rounded):
        return float(((rounded.float() - base) * update).sum() / update.square().sum())

    assert kept((base + update).to(dtype)) < 0.3
    assert kept(round_stochastically(base + update, dtype, "weight")) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_goes_to_one_of_its_neighbours_by_its_distance(dtype, step, sign):
    rounded = round_stochastically(torch.full((100_000,), sign * (1 + step / 4)), dtype, "weight").float()
    assert set(rounded.tolist()) == {sign, sign * (1 + step)}
    assert float((rounded != sign).float().mean()) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_values_on_the_grid_stay(dtype):
    values = torch.tensor([0.0, -0.0, 1.0, -0.37, 1e-6, torch.finfo(dtype).max]).to(dtype)
    assert round_stochastically(values.float(), dtype, "weight").equal(values)


def test_the_noise_goes_by_the_name_and_leaves_the_global_stream_alone():
    weight, state = torch.linspace(0, 1, 1000), torch.get_rng_state()
    first, again, other = (round_stochastically(weight, torch.bfloat16, name) for name in "aab")
    assert first.equal(again)
    assert not first.equal(other)
    assert torch.get_rng_state().equal(state)
