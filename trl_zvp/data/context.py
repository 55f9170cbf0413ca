"""Prompts as tokens, and whether they fit the model."""

from collections.abc import Iterable, Mapping

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from trl_zvp.data.conversations import Messages
from trl_zvp.errors import InputError

LONGEST_PROMPT = 1_000_000  # characters
_TEMPLATE_TOKENS = 4096  # more than a chat template adds


def context_size(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes, if its config says."""
    config = config.get_text_config()
    size, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if size and rope.get("rope_type") in ("yarn", "dynamic", "linear"):
        return max(size, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", size)))
    return size


def encode(
    prompt: str | Messages, tokenizer: PreTrainedTokenizerBase, chat_options: Mapping[str, object] | None
) -> list[int]:
    """As TRL does."""
    if isinstance(prompt, str):
        return tokenizer.encode(prompt, verbose=False)
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **chat_options or {})["input_ids"]


def require_fit(
    source: str,
    prompts: Iterable[tuple[int, str | Messages]],
    tokenizer: PreTrainedTokenizerBase,
    chat_options: Mapping[str, object] | None,
    size: int | None,
) -> None:
    """Raise if one of the numbered `prompts` leaves no room for a response."""
    most = max(LONGEST_PROMPT, 8 * (size or 0))
    for row, prompt in prompts:
        if (characters := len(str(prompt))) > most:  # tokenising it would take minutes and gigabytes
            raise InputError(
                f"{source}, row {row + 1}: its prompt has {characters:,} characters, and the limit is {most:,}. "
                "Shorten or remove that row."
            )
        is_text = isinstance(prompt, str) or all(isinstance(message.get("content"), str) for message in prompt)
        # A token holds a byte or more, so few prompts need to be tokenised.
        may_not_fit = size and is_text and len(str(prompt).encode(errors="replace")) + _TEMPLATE_TOKENS >= size
        if may_not_fit and (length := len(encode(prompt, tokenizer, chat_options))) >= (size or 0):
            raise InputError(
                f"{source}, row {row + 1}: its prompt has {length:,} tokens, and the model's context holds {size:,}. "
                "Shorten or remove that row."
            )
