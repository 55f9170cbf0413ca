"""Why a part of the tuned path would change a model's results or its user's choice.

Each function gives the reason, or `None`.
"""

from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel

from trl_zvp.heads.attention import chosen_kernels

_LOGIT_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
# In these, tokens meet only in attention, and know their place only by the positions that they are given.
_PLAIN_DECODERS = ("llama", "qwen2", "qwen3", "mistral", "gemma3_text", "gemma3")


def head_obstacle(model: PreTrainedModel) -> str | None:
    """Our heads compute `hidden @ weight.T`, and nothing else."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(head) is not nn.Linear:
        return f"the LM head is a {type(head).__name__}, whose weight can't be read around the adapter or wrapper"
    if head.bias is not None:
        return "the LM head has a bias"
    if head.weight.is_meta and hasattr(head, "_hf_hook"):  # without the hook, FSDP has yet to load it
        return "the LM head is offloaded"
    if getattr(config, "final_logit_softcapping", None):
        return "the model puts a soft cap on its logits"
    for name in _LOGIT_SCALES:
        if getattr(config, name, None) not in (None, 1):
            return f"the model scales its logits ({name})"
    return None


def packing_obstacle(model: PreTrainedModel) -> str | None:
    """Packing needs each token's state to depend on nothing but the tokens before it. It takes PEFT's wrapper too."""
    adapters, model = getattr(model, "peft_config", {}), model.get_base_model() if is_peft_model(model) else model
    config = model.config.get_text_config()
    if not {model.config.model_type, config.model_type} <= set(_PLAIN_DECODERS):
        return f"the model is a {model.config.model_type}, and not a Llama, Qwen2, Qwen3, Mistral or Gemma 3"
    if not type(model).__module__.startswith("transformers.models."):
        return "the model has code of its own"
    if not any(kind in config._attn_implementation for kind in ("sdpa", "eager", "flash", "flex")):
        return f"the model's attention is {config._attn_implementation}"
    if config.attention_dropout or getattr(config, "attn_logit_softcapping", None):
        return "the model's attention has dropout or a soft cap"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "the model's attention is not causal"
    if any(kind in str(config.rope_parameters) for kind in ("dynamic", "longrope")):
        return "the model scales its positions by the length of the batch"
    for adapter in adapters.values():
        if adapter.peft_type not in ("LORA", "IA3") or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is neither a plain LoRA nor an IA3"
    return None


def attention_obstacle(model: PreTrainedModel) -> str | None:
    """Packed attention is SDPA, which must not replace an attention that the user chose."""
    chosen, kernels = model.config.get_text_config()._attn_implementation, chosen_kernels() or ()
    if chosen != "sdpa":
        return f"the model keeps its {chosen} attention, and only attn_implementation='sdpa' is packed"
    if "CUDNN_ATTENTION" in kernels and "FLASH_ATTENTION" not in kernels:
        return "SDPA keeps its cuDNN kernel, which would be built anew for each packed shape"
    return None
