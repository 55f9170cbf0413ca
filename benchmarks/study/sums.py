"""The small task: add digits, writing down every partial sum. `03+07+02+09=` is answered by `03,10,12,21`."""

import itertools
import random
import zlib
from collections.abc import Callable, Iterator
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


def dataset(split: str, size: int, seed: int = 0, flipped: float = 0.0) -> Dataset:
    """`flipped` is the share of verdicts that `grader` gets wrong on these problems."""
    return Dataset.from_list([row | {"flipped": flipped} for row in itertools.islice(problems(split, seed), size)])


def grader(seed: int) -> Callable[..., list[float]]:
    """Gives 1 where every partial sum is right. The total alone could be guessed once in twenty tries."""
    rng = random.Random(seed)

    def all_sums_right(completions: list[str], solution: list[str], flipped: list[float], **_: Any) -> list[float]:
        rows = zip(completions, solution, flipped, strict=True)
        return [float((text == wanted) != (rng.random() < share)) for text, wanted, share in rows]

    return all_sums_right


@torch.no_grad()
def chances(model: Qwen3ForCausalLM, data: Dataset) -> torch.Tensor:
    """Each problem's exact chance that a sample is right, since only one response is."""
    texts = [prompt + solution + "<eos>" for prompt, solution in zip(data["prompt"], data["solution"], strict=True)]
    ids = tokenizer()(texts, return_tensors="pt")["input_ids"]
    log_probs = model(ids).logits[:, WIDTH - 1 : -1].log_softmax(dim=-1)
    return log_probs.gather(-1, ids[:, WIDTH:, None]).sum(dim=(1, 2)).exp()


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
