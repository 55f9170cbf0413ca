"""The second small task: reasoning-gym's `spell_backward`. A letter is one token, and a word has one right answer."""

import functools
import random
import string
import zlib
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerFast

from benchmarks.characters import character_tokenizer
from benchmarks.study.maze import SPLITS

MAX_TOKENS = 12  # ten letters, one to spare, and the end


def tokenizer() -> PreTrainedTokenizerFast:
    return character_tokenizer(string.ascii_lowercase + "=")


@functools.cache
def prompts(split: str) -> list[str]:
    """Each is a word and "=". A hash of the word decides its split."""
    import reasoning_gym

    words = {word.lower() for word in reasoning_gym.create_dataset("spell_backward").words if word.isalpha()}
    return [f"{word}=" for word in sorted(words) if SPLITS[zlib.crc32(word.encode()) % len(SPLITS)] == split]


def dataset(split: str, size: int, seed: int = 0) -> Dataset:
    return Dataset.from_dict({"prompt": random.Random(f"{split}/{seed}").sample(prompts(split), size)})


def demonstrations(prompt: str) -> list[str]:
    return [prompt[-2::-1]]


def correct(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """reasoning-gym's own score gives credit for single letters. This one doesn't."""
    return [float(text in demonstrations(prompt)) for prompt, text in zip(prompts, completions, strict=True)]
