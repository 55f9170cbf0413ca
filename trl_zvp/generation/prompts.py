"""Tokenise a prompt as its author meant it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from trl_zvp.data.conversations import Messages, message_text

Prompt = str | Messages


def prompt_text(prompt: Prompt) -> str:
    """For a reader. One message needs no role."""
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return message_text(prompt[0])
    return "\n\n".join(f"{message['role']}: {message_text(message)}" for message in prompt)


def with_one_bos(ids: list[int], prompt: Prompt, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """A chat that was rendered to text starts with BOS already, and many tokenizers add another."""
    is_doubled = isinstance(prompt, str) and tokenizer.bos_token and prompt.startswith(tokenizer.bos_token)
    return ids[1:] if is_doubled and ids[:2] == [tokenizer.bos_token_id] * 2 else ids


def is_prefilled(messages: Messages) -> bool:
    """Whether the last turn is the start of the response."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def continuing(apply_chat_template: Callable[..., BatchEncoding]) -> Callable[..., BatchEncoding]:
    """The same for a batch of conversations, except that it leaves a last turn of the assistant's open."""

    def apply(conversation: list[Messages], **options: object) -> BatchEncoding:
        prefilled = {is_prefilled(messages) for messages in conversation}
        if prefilled == {True}:
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        if len(prefilled) == 1:
            return apply_chat_template(conversation=conversation, **options)
        parts = [apply([messages], **options) for messages in conversation]
        names = dict.fromkeys(name for part in parts for name in part)
        return BatchEncoding({name: _join([part[name] for part in parts if name in part]) for name in names})

    return apply


def _join(parts: list[Any]) -> object:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [row for part in parts for row in part]
