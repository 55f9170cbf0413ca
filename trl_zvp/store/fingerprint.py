"""A model's fingerprint: its log-probabilities on a few fixed tokens. It tells the trained model from any other."""

from typing import TypedDict

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_zvp.patching import patched

_TEXT = "12+30=42. The sum of two even numbers is even, and the capital of France is Paris."
_POSITIONS, _CANDIDATES = 16, 4
# The mean gap in nats that each may cause. docs/models.md has the gaps that they do cause.
_FLOAT32, _HALF, _OTHER_QUANTISATION = 0.01, 0.25, 1.5


class Fingerprint(TypedDict):
    ids: list[int]
    tokens: list[list[int]]  # the likeliest at each position, which rounding moves least
    log_probs: list[list[float]]
    half: bool
    quantised: bool


def _log_probabilities(model: PreTrainedModel, ids: list[int]) -> torch.Tensor:
    """`(len(ids), vocabulary)`, on the CPU. The class's own forward is used, since a trainer replaces the model's."""
    inputs = torch.tensor([ids], device=model.get_input_embeddings().weight.device)
    with torch.no_grad(), patched(*model.modules(), training=False):
        logits = type(model).forward(model, input_ids=inputs, attention_mask=torch.ones_like(inputs)).logits
    return logits[0, -len(ids) :].float().log_softmax(dim=-1).cpu()  # learned prompt tokens come first


def _computes_in_half(model: PreTrainedModel) -> bool:
    has_half_weights = any(weight.dtype.itemsize < 4 for weight in model.parameters())
    return has_half_weights or torch.is_autocast_enabled(model.device.type) or torch.backends.cuda.matmul.allow_tf32


def is_quantised(model: PreTrainedModel) -> bool:
    return getattr(model, "quantization_method", None) is not None


def fingerprint_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Fingerprint:
    ids = tokenizer.encode(_TEXT)[:_POSITIONS]
    values, tokens = _log_probabilities(model, ids).topk(_CANDIDATES)
    return Fingerprint(
        ids=ids,
        tokens=tokens.tolist(),
        log_probs=values.double().round(decimals=4).tolist(),
        half=_computes_in_half(model),
        quantised=is_quantised(model),
    )


def gap(model: PreTrainedModel, stored: Fingerprint) -> float:
    """The mean distance, in nats, from the log-probabilities in `stored`."""
    own = _log_probabilities(model, stored["ids"]).gather(1, torch.tensor(stored["tokens"]))
    return float((own - torch.tensor(stored["log_probs"])).abs().mean())


def departure(model: PreTrainedModel, stored: Fingerprint | None, dequantised: bool = False) -> str | None:
    """How `model` differs from the one that gave `stored`, beyond what their precisions explain, or `None`."""
    if not stored:
        return None
    if max(*map(max, stored["tokens"]), *stored["ids"]) >= len(model.get_input_embeddings().weight):
        return "its vocabulary is smaller"
    limit = _HALF if stored["half"] or _computes_in_half(model) else _FLOAT32
    if (is_quantised(model) or dequantised) != stored["quantised"]:
        limit = _OTHER_QUANTISATION
    if (found := gap(model, stored)) <= limit:
        return None
    return f"its log-probabilities differ by {found:.2f} nats, and rounding explains {limit}"
