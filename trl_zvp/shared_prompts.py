"""Run a prompt through the backbone once for all of its responses in a micro-batch.

The responses are laid one after another behind their prompt. Each keeps its positions and attends only to the prompt
and to itself, so hidden states and gradients are those of separate rows.
"""

import torch
from torch import nn
from transformers import PreTrainedModel

# Architectures in which tokens meet only in attention, through the mask and the positions that they are given.
_MODEL_TYPES = ("llama", "qwen2", "qwen3")


def can_share_prompts(model: PreTrainedModel) -> bool:
    """Whether sharing gives exactly what separate rows give for this causal language model."""
    config = model.config
    return (
        config.model_type in _MODEL_TYPES
        and config._attn_implementation == "sdpa"
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        # Separate rows draw separate dropout masks.
        and not config.attention_dropout
        and not any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())
        # Activated LoRA finds its tokens by their distance from the end of the row.
        and not any(getattr(c, "alora_invocation_tokens", None) for c in getattr(model, "peft_config", {}).values())
    )


def _cost(rows: int, width: int, hidden_size: int) -> int:
    # Per token and layer, the linear maps take about 24 * hidden ** 2 operations, and attention 4 * width * hidden.
    return rows * width * (6 * hidden_size + width)


def shared_hidden_states(
    backbone: nn.Module, input_ids: torch.Tensor, attention_mask: torch.Tensor, prompt_width: int, hidden_size: int
) -> torch.Tensor | None:
    """The backbone's `(B, S, hidden)` output, or `None` where sharing would save less than a fifth of the work.

    Args:
        backbone: The model without its head.
        input_ids: `(B, S)` left-padded prompts, followed by right-padded responses.
        attention_mask: `(B, S)`.
        prompt_width: Columns before the responses.
        hidden_size: The model's width, for the estimate of the work.
    """
    rows, width = input_ids.shape
    response_width = width - prompt_width
    prompts = input_ids.masked_fill(attention_mask == 0, -1)[:, :prompt_width]
    _, group, sizes = prompts.unique(dim=0, return_inverse=True, return_counts=True)
    packed_width = prompt_width + int(sizes.max()) * response_width
    if _cost(len(sizes), packed_width, hidden_size) > 0.8 * _cost(rows, width, hidden_size):
        return None

    # Where each token goes: its group's row, with its response moved behind the group's earlier ones.
    slot = (group[:, None] == group).tril(-1).sum(dim=1)
    columns = torch.arange(width, device=input_ids.device)
    place = (group[:, None], columns + (columns >= prompt_width) * slot[:, None] * response_width)
    packed_ids = input_ids.new_zeros(len(sizes), packed_width).index_put(place, input_ids)
    real = attention_mask.new_zeros(len(sizes), packed_width).index_put(place, attention_mask).bool()

    packed = torch.arange(packed_width, device=input_ids.device)
    response = ((packed - prompt_width) // response_width).clamp(min=-1)  # -1 in the prompt
    positions = packed - response.clamp(min=0) * response_width
    visible = (packed <= packed[:, None]) & ((response == -1) | (response == response[:, None]))
    # Padding attends to itself, because a softmax over nothing is NaN.
    mask = (visible & real[:, None, None, :]) | (packed == packed[:, None])
    output = backbone(input_ids=packed_ids, attention_mask=mask, position_ids=positions[None], use_cache=False)
    # index_select, since the backward pass of advanced indexing sums in no fixed order on a CPU.
    flat = (place[0] * packed_width + place[1]).flatten()
    return output.last_hidden_state.flatten(0, 1).index_select(0, flat).unflatten(0, (rows, width))
