"""The small task: add digits, writing down every partial sum. `03+07+02+09=` is answered by `03,10,12,21`."""

import itertools
import random
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from benchmarks.characters import character_tokenizer

DIGITS = 7
WIDTH = 3 * DIGITS  # tokens in a prompt, and in a right response with its end
SPLITS = ("supervised", "train", "validation", "test")


def tokenizer() -> PreTrainedTokenizerFast:
    return character_tokenizer("0123456789+=,")


def problems(split: str, seed: int = 0) -> Iterator[dict[str, str]]:
    """Endless random problems. A problem's hash decides its split, so no two splits share one."""
    rng = random.Random(f"{split}/{seed}")
    while True:
        digits = [rng.randrange(10) for _ in range(DIGITS)]
        prompt = "+".join(f"{digit:02}" for digit in digits) + "="
        if SPLITS[zlib.crc32(prompt.encode()) % len(SPLITS)] == split:
            yield {"prompt": prompt, "solution": ",".join(f"{total:02}" for total in itertools.accumulate(digits))}


def dataset(split: str, size: int, seed: int = 0) -> Dataset:
    return Dataset.from_list(list(itertools.islice(problems(split, seed), size)))


def all_sums_right(completions: list[str], solution: list[str], **_: Any) -> list[float]:
    """1 where every partial sum is right. The total alone could be guessed once in twenty tries."""
    return [float(text == wanted) for text, wanted in zip(completions, solution, strict=True)]


def supervised_models(seed: int = 0) -> Iterator[Qwen3ForCausalLM]:
    """One model, yielded after each step of supervised training."""
    torch.manual_seed(seed)
    characters, stream = tokenizer(), problems("supervised", seed)
    config = Qwen3Config(
        vocab_size=len(characters),
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=24,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # rows are 42 tokens long
        pad_token_id=characters.pad_token_id,
        eos_token_id=characters.eos_token_id,
    )
    model = Qwen3ForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    while True:
        texts = [row["prompt"] + row["solution"] + "<eos>" for row in itertools.islice(stream, 32)]
        ids = characters(texts, return_tensors="pt")["input_ids"]
        labels = ids.masked_fill(torch.arange(2 * WIDTH) < WIDTH, -100)
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield model
