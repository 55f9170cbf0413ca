"""A tiny model of each family, with what makes it special set so small that a short row reaches it."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import TINY, tiny_model

IMAGE_TOKEN = 2
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Its last two layers read the keys of the first two, and its two kinds of layer have heads of two sizes.
GEMMA_4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 16, "initializer_range": 0.1}
GEMMA_4 |= {"sliding_window": 7, "layer_types": 2 * WINDOWS["layer_types"], "final_logit_softcapping": 30.0}
GEMMA_4 |= {"vocab_size_per_layer_input": TINY["vocab_size"], "hidden_size_per_layer_input": 8}
GEMMA_4 |= {"use_bidirectional_attention": "vision"}
M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
QWEN_3_5 = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN_3_5 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA = {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 16, "num_local_experts": 0}
MAMBA |= {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
GEMMA_VISION = VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"num_position_embeddings": 16}


def with_vision(model_type, text, vision, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=TINY | text, vision_config=dict(vision), **changes)
    return AutoModelForImageTextToText.from_config(config)


def llava():
    vision = VISION | {"model_type": "clip_vision_model"}
    return with_vision("llava", {"model_type": "llama"}, vision, image_token_index=IMAGE_TOKEN)


def ministral_3(steady=1000):
    """Its queries grow with their position, beyond the first `steady`."""
    rope = {"rope_type": "default", "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": steady}
    return tiny_model("ministral3", rope_parameters=rope | {"rope_theta": 1e4})


PACKED = {
    "llama": lambda: tiny_model("llama"),
    "qwen2": lambda: tiny_model("qwen2", use_sliding_window=True, **WINDOWS),
    "qwen3": lambda: tiny_model(tie_word_embeddings=True),
    "qwen3 with experts": lambda: tiny_model("qwen3_moe", router_aux_loss_coef=0.0, **EXPERTS),
    "mistral": lambda: tiny_model("mistral", sliding_window=7),
    "ministral 3": ministral_3,
    "gemma 4": lambda: tiny_model("gemma4_text", **GEMMA_4),
    "smollm3": lambda: tiny_model("smollm3", no_rope_layers=[1, 0]),
    "olmo 3": lambda: tiny_model("olmo3", **WINDOWS),
    "phi-3": lambda: tiny_model("phi3", sliding_window=7),
    "granite": lambda: tiny_model("granite", logits_scaling=4.0, attention_multiplier=0.2, residual_multiplier=0.5),
    "cohere": lambda: tiny_model("cohere", logit_scale=0.5),
    "qwen3.5": lambda: tiny_model("qwen3_5_text", **QWEN_3_5),
    "lfm2": lambda: tiny_model("lfm2", layer_types=["conv", "full_attention"]),
    "granite with mamba": lambda: tiny_model("granitemoehybrid", router_aux_loss_coef=0.0, **MAMBA),
    "llava": llava,
    "gemma 3 with vision": lambda: with_vision("gemma3", WINDOWS, VISION, mm_tokens_per_image=4),
    "gemma 4 with vision": lambda: with_vision("gemma4", GEMMA_4, GEMMA_VISION),
    "mistral 3 with vision": lambda: with_vision("mistral3", {"model_type": "mistral"}, VISION),
    "qwen3-vl": lambda: with_vision("qwen3_vl", {"rope_parameters": M_ROPE}, QWEN_VISION),
    "qwen3.5 with vision": lambda: with_vision("qwen3_5", QWEN_3_5 | {"rope_parameters": M_ROPE}, QWEN_VISION),
}

# name: the model, and why the update keeps padded rows. Generation still shares prompts and drops rows.
PADDED = {
    "gpt-oss": (lambda: tiny_model("gpt_oss", num_local_experts=4, router_aux_loss_coef=0.0, **WINDOWS), "eager"),
    "balanced experts": (lambda: tiny_model("qwen3_moe", router_aux_loss_coef=0.1, **EXPERTS), "auxiliary loss"),
    "stablelm": (lambda: tiny_model("stablelm"), "let a packed row see another"),
    "gpt2": (lambda: tiny_model("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), "not rotary"),
}
