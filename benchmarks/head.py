"""The LM head alone, forward and backward, beside the floor of its bare matrix products."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PretrainedConfig
from trl.trainer.utils import add_fused_lm_head

from benchmarks.measure import apart, clock, peak_mib, print_row, reset_peak
from trl_zvp.heads.table import HEADS


@dataclass(frozen=True)
class Size:
    device: str
    dtype: torch.dtype
    hidden: int
    vocabulary: int
    tokens: int


class _HeadOnly(torch.nn.Module):
    """What TRL's fused head needs of a model. Its backbone returns its input."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.config = PretrainedConfig()
        self.base_model = lambda hidden, **_: SimpleNamespace(last_hidden_state=hidden)
        head = torch.nn.Linear(1, 1, bias=False)
        head.weight = weight  # type: ignore[assignment]
        self.get_output_embeddings = lambda: head


@torch.no_grad()
def _floor(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    gradient = torch.zeros_like(weight) if weight.requires_grad else None
    buffer = hidden.new_empty(min(len(hidden), 1024 if hidden.is_cuda else 256), len(weight))
    for chunk in hidden.split(len(buffer)):
        logits = torch.mm(chunk, weight.T, out=buffer[: len(chunk)])
        torch.mm(logits, weight)
        if gradient is not None:
            gradient.addmm_(logits.T, chunk)


def _ours(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    HEADS[hidden.is_cuda, weight.requires_grad](hidden, weight, targets, 1.0)[0].sum().backward()


def _liger_scaled(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    HEADS[True, True](hidden, weight, targets, 1.0)[0].sum().backward()


def _trl(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    model = _HeadOnly(weight)
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    model(hidden[None], shift_labels=targets[None], fused_lm_head=True).log_probs.sum().backward()


RIVALS: dict[str, Callable[..., None]] = {"floor": _floor, "liger": _ours, "trl": _trl, "Liger's scaled": _liger_scaled}


def measure(size: Size, name: str, trained: bool) -> list[tuple[float, float] | None]:
    """Seconds and extra MiB at the usual number of tokens and at ten times that; `None` where it can't run."""
    place: dict[str, Any] = {"device": size.device, "dtype": size.dtype}
    weight = torch.nn.Parameter(torch.randn(size.vocabulary, size.hidden, **place).mul_(0.02), trained)

    def once(tokens: int) -> tuple[float, float] | None:
        hidden = torch.randn(tokens, size.hidden, **place, requires_grad=True)
        targets, weight.grad = torch.randint(size.vocabulary, (tokens,), device=size.device), None
        before, start = reset_peak(size.device), clock(size.device)
        try:
            RIVALS[name](hidden, weight, targets)
        except (torch.OutOfMemoryError, ImportError):  # on Hopper, Liger's scaled kernel needs an extra
            return None
        return clock(size.device) - start, peak_mib(size.device) - before

    results = []
    for tokens in (size.tokens, 10 * size.tokens):
        once(tokens if size.device == "cuda" else 8)  # a GPU compiles for each shape
        results.append(once(tokens))
    return results


def compare(size: Size) -> None:
    print(f"\n{size.device}, {size.dtype}, {size.hidden} x {size.vocabulary:,}; time as a multiple of the floor's\n")
    titles = [f"{tokens:,} tokens: {what}" for tokens in (size.tokens, 10 * size.tokens) for what in ("time", "MiB")]
    print_row("weights", "head", *titles, header=True)
    for trained in (False, True):
        results = {name: apart(size.device, measure, size, name, trained) for name in RIVALS}
        for name, row in results.items():
            cells = []
            for own, floor in zip(row, results["floor"], strict=True):
                cells += [f"{own[0] / floor[0]:.2f}", f"{own[1]:,.0f}"] if own and floor else ["can't run", ""]
            print_row("trained" if trained else "frozen", name, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.head", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    on_cpu = parser.parse_args().device == "cpu"
    compare(
        Size("cpu", torch.float32, 576, 49_152, 512) if on_cpu else Size("cuda", torch.bfloat16, 2048, 151_936, 4096)
    )
