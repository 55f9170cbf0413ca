"""Tell a base model from one that is tuned for chat."""

import re
from pathlib import Path

from transformers import PreTrainedTokenizerBase


def base_model_sign(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Why the model is taken not to be tuned for chat, if it is. Qwen's base models ship a chat template too."""
    if not tokenizer.chat_template:
        return "has no chat template"
    path, chat = str(tokenizer.name_or_path), str(tokenizer.chat_template)
    # The folders above say nothing about the model, but the Hub's cache keeps its name two levels up.
    name = Path(re.sub(r"[\\/]snapshots[\\/]\w+[\\/]?$", "", path)).name.casefold()
    words = re.split(r"[-_ ]+", name)
    if {"instruct", "chat", "it", "sft", "dpo", "distill", "thinking"}.intersection(words):
        return None
    # A user's folder `base` or `run1-base` is as likely the starting point of an experiment.
    is_published = not Path(path).is_dir() or re.search(r"\d[bm][-_]", name)
    if is_published and {"base", "pt"}.intersection(words[1:]):
        return "is named as a base model"
    end = str(tokenizer.eos_token)
    is_used = end in chat or "eos_token" in chat
    if end in ("<|endoftext|>", "<|end_of_text|>") and "<|im_end|>" in chat and not is_used:
        return f"ends its text with {end}, which its chat template never uses"
    return None
