"""Log-probabilities and entropy from Liger's fused linear cross-entropy, without the full logits."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from trl_zvp.shared_prompts import shared_hidden_states

IGNORED = -100
# Liger's PyTorch path holds about seven float32 copies of a chunk's logits. See docs/performance.md for this size.
_CPU_CHUNK_TOKENS = 128
_LOGIT_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


def score_tokens(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `(N,)` log-probabilities of `targets` and entropies, from `(N, H)` hidden states and a `(V, H)` head."""
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    if len(targets) == 0:
        # Liger refuses no tokens. The result still depends on both inputs, or other processes would wait for this one.
        nothing = (hidden @ weight[0]).float()
        return nothing, nothing

    device = hidden.device.type
    # Liger wants one dtype, and its backward pass runs outside autocast.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    # Every call builds a whole weight gradient, so a trained head is scored in one call.
    trained = weight.requires_grad and torch.is_grad_enabled()
    size = _CPU_CHUNK_TOKENS if device == "cpu" and not trained else len(targets)
    with torch.autocast(device, enabled=False):
        chunks = [
            LigerFusedLinearScaledCrossEntropyFunction.apply(
                x, weight, y, float(temperature), IGNORED, 1, True, None, torch.float32
            )
            for x, y in zip(hidden.split(size), targets.split(size), strict=True)
        ]
    nll, entropy = map(torch.cat, zip(*chunks, strict=True))
    return -nll, entropy


def model_obstacle(model: PreTrainedModel) -> str | None:
    """Why Liger can't stand in for this model's head, or `None`."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if find_spec("liger_kernel") is None:
        return "liger-kernel is not installed (it installs on Linux only)"
    if type(head) is not nn.Linear:
        return f"the LM head is a {type(head).__name__}, and Liger would read its weight around the adapter or wrapper"
    if head.bias is not None:
        return "the LM head has a bias"
    if head.weight.is_meta:
        return "the LM head is offloaded"
    if getattr(config, "final_logit_softcapping", None):
        return "the model puts a soft cap on its logits"
    for name in _LOGIT_SCALES:
        if getattr(config, name, None) not in (None, 1):
            return f"the model scales its logits ({name})"
    return None


def device_obstacle(device: torch.device, dtype: torch.dtype, hidden_size: int) -> str | None:
    """Why Liger's kernel for this device doesn't run, or `None`. On Hopper it needs bf16 and Liger's CuTe DSL extra."""
    hidden = torch.zeros(8, hidden_size, device=device, dtype=dtype)
    weight = torch.zeros(1024, hidden_size, device=device, dtype=dtype)
    try:
        score_tokens(hidden, weight, torch.zeros(8, device=device, dtype=torch.long), 1.0)
    except Exception as error:  # Liger picks and compiles a kernel on the first call, and each fails in its own way
        return (
            f"Liger's kernel doesn't run on {device} in {dtype} ({type(error).__name__}: {error}); "
            'on Hopper it needs bf16 and `pip install "liger-kernel[cutedsl]"`'
        )
    return None


def liger_is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """TRL's head is a Triton kernel on a GPU, where only Liger's native kernels can be expected to beat it."""
    if device.type != "cuda":
        return device.type == "cpu"
    native = torch.version.hip is None and torch.cuda.get_device_capability(device) in ((9, 0), (10, 0), (10, 3))
    return native and dtype == torch.bfloat16 and find_spec("cutlass") is not None


def liger_forward(
    model: PreTrainedModel,
    *,
    temperature: float,
    share_prompts: bool,
    labels: torch.Tensor,
    **inputs: Any,
) -> FusedCausalLMOutput:
    """Run the backbone, and score the positions whose next token has a label. Outputs are `(B, S - 1)`."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    hidden = None
    plain = share_prompts and inputs.keys() == {"input_ids", "attention_mask"}
    # The prompts end at the first label. A micro-batch that is masked throughout has none, and gives 0.
    if plain and (prompt_width := int((labels != IGNORED).any(dim=0).int().argmax())):
        hidden = shared_hidden_states(
            model.base_model, inputs["input_ids"], inputs["attention_mask"], prompt_width, model.config.hidden_size
        )
    if hidden is None:
        hidden = model.base_model(**{**inputs, "use_cache": False}).last_hidden_state

    weight = model.get_output_embeddings().weight
    if isinstance(weight, DTensor):  # sharded by FSDP2
        weight = weight.full_tensor()
    targets = labels[:, 1:].to(weight.device)
    scored = (targets != IGNORED).nonzero(as_tuple=True)
    log_probs, entropy = (
        values.new_zeros(targets.shape).index_put(scored, values)
        for values in score_tokens(hidden.to(weight.device)[scored], weight, targets[scored], temperature)
    )
    return FusedCausalLMOutput(log_probs=log_probs, entropy=entropy)


def route_forward(model: PreTrainedModel, fused_forward: Callable[..., FusedCausalLMOutput] | None) -> None:
    """Send this instance's `fused_lm_head=True` calls to `fused_forward`, or leave them to TRL if it is `None`."""
    trl_forward = model.forward

    @functools.wraps(type(model).forward)  # `generate` checks its arguments against the signature
    def forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if fused_lm_head and fused_forward is not None:
            return fused_forward(self, *args, **kwargs)
        if fused_lm_head:
            return trl_forward.__func__(self, *args, fused_lm_head=True, **kwargs)
        # TRL's forward stays bound to the model that it patched: a deep copy would run the original's weights.
        return trl_forward(*args, **kwargs) if self is model else type(self).forward(self, *args, **kwargs)

    model.forward = MethodType(forward, model)
