"""Why a part of the tuned path would change a model's results or its user's choice.

Each function gives the reason, or `None`.
"""

from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel

from trl_zvp.heads.attention import chosen_kernels
from trl_zvp.heads.layers import attention_layers, recurrent_layers

# Packing follows these. A chunk, or a choice of keys, would show only on a row longer than any check's.
_PACKED_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "moe", "mlp"}


def head_obstacle(model: PreTrainedModel) -> str | None:
    """Our heads compute `hidden @ weight.T` times a scale, and nothing else."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(head) is not nn.Linear:
        return f"the LM head is a {type(head).__name__}, whose weight can't be read around the adapter or wrapper"
    if head.bias is not None:
        return "the LM head has a bias"
    if head.weight.is_meta and hasattr(head, "_hf_hook"):  # without the hook, FSDP has yet to load it
        return "the LM head is offloaded"
    if getattr(config, "final_logit_softcapping", None):
        return "the model puts a soft cap on its logits"
    return None


def row_obstacle(model: PreTrainedModel) -> str | None:
    """Why a token's state may depend on more than the tokens before it in its row. It takes PEFT's wrapper too."""
    adapters, model = getattr(model, "peft_config", {}), model.get_base_model() if is_peft_model(model) else model
    config, layers = model.config.get_text_config(), attention_layers(model)
    if not type(model).__module__.startswith("transformers.models."):
        return "the model has code of its own"
    if not layers and not recurrent_layers(model):
        return "the model has none of transformers' usual layers"
    if any(hasattr(module, "recurrent_states") for module in model.modules()):
        return "the model keeps its recurrent state outside the cache"
    if not any(kind in config._attn_implementation for kind in ("sdpa", "eager", "flash", "flex")):
        return f"the model's attention is {config._attn_implementation}"
    if not all(getattr(each, "is_causal", True) for each in [config, *layers]):
        return "the model's attention is not causal"
    if any(kind in str(getattr(config, "rope_parameters", None)) for kind in ("dynamic", "longrope")):
        return "the model scales its positions by the length of the batch"
    for adapter in adapters.values():
        if adapter.peft_type not in ("LORA", "IA3") or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is neither a plain LoRA nor an IA3"
    return None


def packing_obstacle(model: PreTrainedModel) -> str | None:
    """What the config tells of the layers. Packed attention is SDPA, which must not replace one that the user chose."""
    config, kernels = model.config.get_text_config(), chosen_kernels() or ()
    if unknown := set(getattr(config, "layer_types", None) or ()) - _PACKED_LAYERS:
        return f"the model has {min(unknown)} layers"
    if getattr(config, "attn_temperature_tuning", False):
        return "the model's attention scales a token by its column, and not by its position"
    if not getattr(config, "rope_parameters", None) and not recurrent_layers(model):
        return "the model's positions are not rotary, so TRL's padding moves them"
    if (chosen := config._attn_implementation) != "sdpa":
        return f"the model keeps its {chosen} attention, and only attn_implementation='sdpa' is packed"
    if "CUDNN_ATTENTION" in kernels and "FLASH_ATTENTION" not in kernels:
        return "SDPA keeps its cuDNN kernel, which would be built anew for each packed shape"
    return None
