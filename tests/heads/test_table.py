"""Each head against full logits in float64."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import ROOT
from trl_zvp.heads import liger
from trl_zvp.heads.table import HEADS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux only")


def problem(tokens, size=16, vocabulary=500):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, size, generator=generator) for rows in (tokens, vocabulary))
    return hidden, weight, torch.randint(vocabulary, (tokens,), generator=generator)


def plain(hidden, weight, targets, temperature):
    log_probs = (hidden @ weight.T / temperature).log_softmax(dim=1)
    return log_probs[range(len(targets)), targets], -(log_probs.exp() * log_probs).sum(dim=1)


def assert_matches(head, tokens, trained=False, entropy_gradient=False, device="cpu"):
    hidden, weight, targets = (x.to(device) for x in problem(tokens))
    upstream = torch.randn(2, tokens, generator=torch.Generator().manual_seed(1)).to(device)

    def run(function, dtype):
        x, w = hidden.to(dtype).clone().requires_grad_(), weight.to(dtype).clone().requires_grad_(trained)
        log_probs, entropy = function(x, w, targets, 0.7)
        (log_probs * upstream[0] + (entropy * upstream[1] if entropy_gradient else 0)).sum().backward()
        with torch.no_grad():
            unwatched = [*function(x, w, targets, 0.7), function(x, w, targets, 0.7, *[False][: function is head])[0]]
        return [value.double() for value in (log_probs, entropy, x.grad, w.grad, *unwatched) if value is not None]

    torch.testing.assert_close(run(head, torch.float32), run(plain, torch.float64), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [0, 1, 300])
@pytest.mark.parametrize(("trained", "entropy_gradient"), [(False, False), (True, False), (False, True), (True, True)])
def test_values_and_gradients(device, tokens, trained, entropy_gradient):
    assert_matches(HEADS[device == "cuda", trained or entropy_gradient], tokens, trained, entropy_gradient, device)


@on_linux
def test_ligers_scaled_cross_entropy_on_a_cpu():
    head = HEADS[True, True]
    assert_matches(type(head)("", HEADS[False, True].kernel, head.differentiable), 40, True, True)


@pytest.mark.parametrize(("gradient", "with_entropy", "products"), [(1, True, 2), (0, True, 1), (0, False, 1)])
def test_a_frozen_head_does_the_fewest_products(gradient, with_entropy, products):
    hidden, weight, targets = problem(300)
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(bool(gradient)):
        log_probs, _ = HEADS[False, False](hidden.requires_grad_(), weight, targets, 1.0, with_entropy)
        if gradient:
            log_probs.sum().backward()
    assert counter.get_total_flops() == products * 2 * 300 * 16 * 500


def assert_half_precision(head, dtype, device="cpu", tokens=200):
    """Most targets are all but certain, where the entropy is a difference of nearly equal numbers."""
    hidden, weight, _ = (x.to(device) for x in problem(tokens, 64))
    logits = hidden.double() @ weight.double().T
    targets = logits.softmax(dim=1).cpu().multinomial(1, generator=torch.Generator().manual_seed(0))[:, 0].to(device)
    exact = torch.special.entr(logits.softmax(dim=1)).sum(dim=1)
    x, w = hidden.to(dtype).requires_grad_(), weight.to(dtype)
    log_probs, entropy = head(x, w, targets, 1.0)
    rounded = torch.special.entr((x @ w.T).double().softmax(dim=1)).sum(dim=1)
    assert (entropy >= 0).all()
    assert (entropy - exact).abs().mean() <= 3 * (rounded - exact).abs().mean()
    log_probs.sum().backward()
    expected = weight.double()[targets] - logits.softmax(dim=1) @ weight.double()
    assert (x.grad - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(device, dtype):
    assert_half_precision(HEADS[device == "cuda", False], dtype, device)


@on_linux
def test_ligers_triton_kernel_in_the_interpreter(tmp_path):
    """Triton reads the variable as it is imported, so this needs a process of its own."""
    command = [sys.executable, "-m", "tests.heads.test_table", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    from tests.heads.test_packing import assert_step_matches

    liger.CHUNK_TOKENS = 16
    triton_head = HEADS[False, False] = HEADS[True, False]
    assert_matches(triton_head, 1)
    assert_matches(triton_head, 37)
    assert_half_precision(triton_head, torch.float16, tokens=60)
    assert assert_step_matches(sys.argv[1], lora=True, temperature=0.8).path.head is triton_head
