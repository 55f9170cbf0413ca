import pytest
import torch

from trl_zvp.liger_head import score_tokens


@pytest.mark.parametrize("tokens", [0, 5, 300])
@pytest.mark.parametrize("frozen", [False, True])
def test_values_and_gradients_match_full_logits(tokens, frozen):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(size, 16, generator=generator) for size in (tokens, 500))
    targets = torch.randint(500, (tokens,), generator=generator)
    upstream = torch.randn(2, tokens, generator=generator)

    def plain(x, w, y, temperature):
        log_probs = (x @ w.T / temperature).log_softmax(dim=1)
        return log_probs[range(tokens), y], -(log_probs.exp() * log_probs).sum(dim=1)

    def run(function, dtype):
        x, w = hidden.to(dtype).clone().requires_grad_(), weight.to(dtype).clone().requires_grad_(not frozen)
        outputs = torch.stack(function(x, w, targets, 0.7))
        (outputs * upstream).sum().backward()
        return [value.double() for value in (outputs, x.grad, w.grad) if value is not None]

    torch.testing.assert_close(run(score_tokens, torch.float32), run(plain, torch.float64), rtol=1e-4, atol=1e-4)
