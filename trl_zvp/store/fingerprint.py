"""A model's fingerprint: its log-probabilities on a few fixed tokens. It tells the trained model from any other."""

from typing import Any

import torch

from trl_zvp.store.files import Record

_TEXT = "12+30=42. The sum of two even numbers is even, and the capital of France is Paris."
_POSITIONS, _CANDIDATES = 16, 4
# The mean gap in nats that each may cause. docs/models.md has the gaps that they do cause.
_FLOAT32, _HALF, _OTHER_QUANTISATION = 0.01, 0.25, 1.5


def log_probabilities(model: Any, ids: list[int]) -> torch.Tensor:
    """`(len(ids), vocabulary)`, on the CPU. The class's own forward is used, which has no trainer's autocast."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            inputs = torch.tensor([ids], device=model.get_input_embeddings().weight.device)
            logits = type(model).forward(model.eval(), input_ids=inputs, attention_mask=torch.ones_like(inputs)).logits
    finally:
        for module, training in modes.items():
            module.training = training
    return logits[0, -len(ids) :].float().log_softmax(dim=-1).cpu()  # learned prompt tokens come first


def fixed_tokens(tokenizer: Any) -> list[int]:
    return tokenizer.encode(_TEXT)[:_POSITIONS]


def _rounding(model: Any) -> Record:
    is_quantised = getattr(model, "quantization_method", None) is not None
    half = any(p.dtype.itemsize < 4 for p in model.parameters()) or torch.backends.cuda.matmul.allow_tf32
    return {"half": half, "quantised": is_quantised}


def fingerprint_of(model: Any, tokenizer: Any) -> Record:
    """The likeliest tokens at each position, which rounding moves least."""
    ids = fixed_tokens(tokenizer)
    values, tokens = log_probabilities(model, ids).topk(_CANDIDATES)
    return {"ids": ids, "tokens": tokens.tolist(), "log_probs": values.double().round(decimals=4).tolist()} | _rounding(
        model
    )


def gap(model: Any, stored: Record) -> float:
    """The mean distance, in nats, from the log-probabilities in `stored`."""
    own = log_probabilities(model, stored["ids"]).gather(1, torch.tensor(stored["tokens"]))
    return float((own - torch.tensor(stored["log_probs"])).abs().mean())


def departure(model: Any, stored: Record | None, dequantised: bool = False) -> str | None:
    """How `model` differs from the one that gave `stored`, beyond what their precisions explain, or `None`."""
    if not stored:
        return None
    now, tokens = _rounding(model), torch.tensor(stored["tokens"])
    if max(int(tokens.max()), *stored["ids"]) >= len(model.get_input_embeddings().weight):
        return "its vocabulary is smaller"
    limit = _HALF if now["half"] or stored["half"] else _FLOAT32
    limit = limit if (now["quantised"] or dequantised) == stored["quantised"] else _OTHER_QUANTISATION
    found = gap(model, stored)
    return (
        None if found <= limit else f"its log-probabilities differ by {found:.2f} nats, and rounding explains {limit}"
    )
