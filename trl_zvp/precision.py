"""Which floating-point type a model runs in on this machine."""

import torch
from transformers import PreTrainedConfig


def emulates_bf16() -> bool:
    """Whether the GPU has no bf16 hardware, like a T4 or a V100. torch emulates that type there, slowly."""
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def in_place_of_bf16(config: PreTrainedConfig) -> str:
    """The type that the model takes on such a GPU. Gemma's activations overflow in fp16."""
    return "float32" if "gemma" in config.model_type else "float16"


def fast_dtype(config: PreTrainedConfig) -> str:
    """The type to load the model in: "auto" for its own, unless the GPU would emulate that."""
    return in_place_of_bf16(config) if config.dtype == torch.bfloat16 and emulates_bf16() else "auto"
