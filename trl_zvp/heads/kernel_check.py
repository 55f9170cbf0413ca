"""Compare a kernel alone with plain float32 torch, on the device and in the dtype that it will run in.

No rounding of a backbone enters here, so the tolerance can be tight for a model of any depth. Nor does the model run,
which FSDP and DeepSpeed leave on the CPU until training starts.
"""

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from trl_zvp.heads.attention import packed_attention
from trl_zvp.heads.check import ValuePairs, first_fault
from trl_zvp.heads.layers import attention_layers
from trl_zvp.heads.packing import IGNORED, pack
from trl_zvp.heads.table import Head

_TOKENS, _HIDDEN_SIZE = 32, 128


def head_fault(head: Head, config: PretrainedConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    """What goes wrong in `head` for the vocabulary of a model's text `config`, or `None`."""

    def compare() -> ValuePairs:
        generator = torch.Generator(device).manual_seed(0)
        # Every logit is a small multiple of 1/4, which half precision holds exactly.
        hidden, weight = (
            torch.empty(rows, _HIDDEN_SIZE, device=device).random_(-1, 2, generator=generator) / 2
            for rows in (_TOKENS, config.vocab_size)
        )
        trained = head.differentiable is not None
        inputs = [x.requires_grad_() for x in ([hidden, weight] if trained else [hidden])]
        log_p = (hidden @ weight.T).log_softmax(dim=1)
        targets = log_p.detach().exp().multinomial(1, generator=generator)
        upstream = torch.randn(2, _TOKENS, device=device, generator=generator)

        def results(log_probs: Tensor, entropy: Tensor | None) -> list[Tensor]:
            assert entropy is not None
            loss = log_probs * upstream[0] + (entropy * upstream[1] if trained else 0)
            return [log_probs, entropy, *torch.autograd.grad(loss.sum(), inputs)]

        expected = results(log_p.gather(1, targets)[:, 0], -(log_p.exp() * log_p).sum(dim=1))
        actual = results(*head(hidden.to(dtype), weight.to(dtype), targets[:, 0], 1.0))
        with torch.no_grad():  # another kernel gives the old and the reference log-probabilities
            old, _ = head(hidden.to(dtype), weight.to(dtype), targets[:, 0], 1.0, with_entropy=False)
        names = ("log-probabilities", "entropies", "gradients", "gradients of the head")
        return [*zip(names, actual, expected, strict=False), (names[0], old, expected[0])]

    return first_fault(compare, "plain torch's")


def attention_fault(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> str | None:
    """What goes wrong in `packed_attention` for each shape of head that the model has, or `None`."""
    layers = attention_layers(model)
    for size, group in sorted({(getattr(x, "head_dim", 64), getattr(x, "num_key_value_groups", 1)) for x in layers}):
        if fault := _attention_fault(size, group, device, dtype):
            return fault
    return None


def _attention_fault(size: int, group: int, device: torch.device, dtype: torch.dtype) -> str | None:
    """For heads of this `size`, of which each `group` shares a key head."""
    heads = (2 * group, 2, 2)

    def compare() -> ValuePairs:
        # Three prompts, each with one response.
        ids = torch.arange(3 * 24, device=device).view(3, 24)
        mask = torch.arange(24, device=device) < torch.tensor([[24], [20], [6]], device=device)
        packed = pack(ids, mask, ids.masked_fill(~mask | (ids % 24 < 3), IGNORED))
        assert packed is not None
        owner, distance = packed.source // 24, packed.positions[:, None] - packed.positions
        generator = torch.Generator().manual_seed(0)
        rows: ValuePairs = []
        *inputs, upstream = (
            torch.randn(1, count, len(owner), size, generator=generator).to(device, dtype).float().requires_grad_()
            for count in (*heads, heads[0])
        )
        for window in (None, 8):
            q, k, v = (x.repeat_interleave(heads[0] // x.size(1), dim=1) for x in inputs)
            seen = (owner[:, None] == owner) & (distance >= 0) & (distance < (window or len(owner)))
            plain = (q @ k.mT * size**-0.5).masked_fill(~seen, -torch.inf).softmax(dim=-1) @ v
            q, k, v = (x.to(dtype) for x in inputs)
            options = {"scaling": size**-0.5, "sliding_window": window}
            ours = packed_attention(None, q, k, v, None, packed_rows=packed.rows, **options)[0].transpose(1, 2)
            actual, expected = ([x, *torch.autograd.grad((x * upstream).sum(), inputs)] for x in (ours, plain))
            rows += zip(["attention's outputs"] + ["attention's gradients"] * 3, actual, expected, strict=True)
        return rows

    return first_fault(compare, "plain torch's")
