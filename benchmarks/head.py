"""The LM head alone, forward and backward: Liger, TRL's head, full logits, and the floor of bare matrix products."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PretrainedConfig
from trl.trainer.utils import add_fused_lm_head

from benchmarks.measure import clock, in_fresh_process, peak_mib, print_row, reset_peak
from trl_zvp.liger_head import device_obstacle, score_tokens


@dataclass(frozen=True)
class Size:
    device: str
    dtype: torch.dtype
    hidden: int
    tokens: int
    vocabulary: int = 151_936


class _HeadOnly(torch.nn.Module):
    """What TRL's fused head needs of a model. Its backbone returns its input."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.config = PretrainedConfig()
        self.base_model = lambda hidden, **_: SimpleNamespace(last_hidden_state=hidden)
        head = torch.nn.Linear(1, 1, bias=False)
        head.weight = weight  # type: ignore[assignment]
        self.get_output_embeddings = lambda: head


def _floor(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    with torch.no_grad():
        gradient = torch.zeros_like(weight) if weight.requires_grad else None
        for chunk in hidden.split(1024):
            logits = chunk @ weight.T
            torch.mm(logits, weight)
            if gradient is not None:
                gradient.addmm_(logits.T, chunk)


def _liger(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    score_tokens(hidden, weight, targets, 1.0)[0].sum().backward()


def _trl(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    model = _HeadOnly(weight)
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    model(hidden[None], labels=targets[None], fused_lm_head=True).log_probs.sum().backward()


def _full_logits(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    log_probs = (hidden @ weight.T).float().log_softmax(dim=1)
    with torch.no_grad():
        (log_probs.exp() * log_probs).sum(dim=1)
    log_probs.gather(1, targets[:, None]).sum().backward()


HEADS: dict[str, Callable[..., None]] = {"floor": _floor, "Liger": _liger, "TRL": _trl, "full logits": _full_logits}


def measure(size: Size, name: str, trained: bool) -> list[tuple[float, float] | None]:
    """Seconds and extra MiB at the usual number of tokens and at ten times that; `None` where it can't run."""
    if name == "Liger" and device_obstacle(torch.device(size.device), size.dtype, size.hidden):
        return [None, None]
    place: dict[str, Any] = {"device": size.device, "dtype": size.dtype}
    weight = torch.nn.Parameter(torch.randn(size.vocabulary, size.hidden, **place).mul_(0.02), trained)

    def once(tokens: int) -> tuple[float, float] | None:
        hidden = torch.randn(tokens, size.hidden, **place, requires_grad=True)
        targets, weight.grad = torch.randint(size.vocabulary, (tokens,), device=size.device), None
        before, start = reset_peak(size.device), clock(size.device)
        try:
            HEADS[name](hidden, weight, targets)
        except torch.OutOfMemoryError:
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
        results = {name: in_fresh_process(measure, size, name, trained) for name in HEADS}
        for name, row in results.items():
            cells = []
            for own, floor in zip(row, results["floor"], strict=True):
                cells += [f"{own[0] / floor[0]:.1f}", f"{own[1]:,.0f}"] if own and floor else ["can't run", ""]
            print_row("trained" if trained else "frozen", name, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.head", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    on_cpu = parser.parse_args().device == "cpu"
    compare(Size("cpu", torch.float32, 576, 384) if on_cpu else Size("cuda", torch.bfloat16, 2048, 4096))
