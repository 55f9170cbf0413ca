"""The FLOPs of the updates on one rollout batch, by formula, from the lengths of its responses."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import Qwen3Config

from trl_zvp.heads.micro_batches import Cut, MicroBatch, ResponseSize, chunks, cut_by_tokens
from trl_zvp.heads.packing import IGNORED, pack
from trl_zvp.trainers.skipping import old_passes

LONGEST_PROMPT = 200


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int = 128
    vocabulary: int = 151_936
    tied: bool = True  # whether the head shares the embeddings' weight

    @property
    def _matrices(self) -> list[tuple[int, int]]:
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        return [(self.hidden, width) for width in (queries, queries, keys, keys, *[self.intermediate] * 3)]

    @property
    def linear_weights(self) -> int:
        return self.layers * sum(a * b for a, b in self._matrices)

    @property
    def embedding_weights(self) -> int:
        return self.hidden * self.vocabulary * (1 if self.tied else 2)

    @property
    def cache_per_token(self) -> int:
        """The bytes of a key and a value in each layer, in bf16."""
        return 4 * self.layers * self.key_heads * self.head_size

    def adapter_weights(self, rank: int) -> int:
        return self.layers * sum(a + b for a, b in self._matrices) * rank

    def config(self) -> Qwen3Config:
        return Qwen3Config(
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            head_dim=self.head_size,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
        )


@dataclass(frozen=True)
class Setup:
    shape: Shape
    lora_rank: int  # on all linear layers; 0 trains every weight
    group: int
    size: int  # rows in a micro-batch
    per_update: int  # responses, on all processes
    per_rollout: int
    limit: int
    processes: int = 1

    @property
    def needs_old(self) -> bool:
        return self.per_rollout > self.per_update


class Pass(NamedTuple):
    """What one call of the model runs."""

    tokens: int  # through the linear layers
    scored: int  # through the head
    squares: int  # the sum of the squared lengths of attention's rows


def flops(setup: Setup, run: Pass, backward: bool, one_pass_head: bool = False) -> int:
    """Matrix products only, at 2 FLOPs a weight and token. Activation checkpointing repeats the forward pass."""
    s, frozen = setup.shape, setup.lora_rank > 0
    weights, adapters = s.linear_weights, s.adapter_weights(setup.lora_rank)
    head, attention = s.hidden * s.vocabulary * run.scored, s.layers * s.heads * s.head_size * run.squares
    if not backward:
        return 2 * ((weights + adapters) * run.tokens + head + attention)
    # TRL's head takes its logits anew in the backward pass. Causal attention's backward pass is 2.5 forward passes.
    per_head = 4 if one_pass_head else 6
    if not frozen:
        per_head = 8
    return ((6 if frozen else 8) * weights + 8 * adapters) * run.tokens + per_head * head + 9 * attention


def packed(part: MicroBatch) -> Pass:
    """Through the package's own packing. An empty part is the one token that an idle process runs."""
    if not part:
        return Pass(1, 0, 1)
    start = max(row.prompt for row in part)
    ids = torch.zeros(len(part), start + max(row.response for row in part), dtype=torch.long)
    for index, row in enumerate(part):
        ids[index, start - row.prompt : start + row.response] = row.group + 1
    labels = ids.masked_fill(ids == 0, IGNORED)
    labels[:, :start] = IGNORED
    laid = pack(ids, ids != 0, labels)
    assert laid is not None
    return Pass(
        len(laid.source), int(laid.predicts.sum()), sum(each.numel() * each.size(1) for each in laid.rows.buckets)
    )


def padded(part: MicroBatch, width: int) -> Pass:
    """In TRL's favour, attention skips the padding, as FlashAttention does. So does TRL's head on a GPU."""
    return Pass(len(part) * width, sum(r.response for r in part), sum((r.prompt + r.response) ** 2 for r in part))


class Count(NamedTuple):
    """Processes meet after every pass, so each is charged at the slowest one's cost."""

    old: int  # for the old log-probabilities
    loss: int  # forward and backward
    micro_batches: int  # that run on a process


def _shares(setup: Setup, rows: list[ResponseSize]) -> list[MicroBatch]:
    return chunks(rows, len(rows) // setup.processes)


def _updates(setup: Setup, rows: list[ResponseSize]) -> Iterator[tuple[MicroBatch, ...]]:
    """Each process's rows in each update, after TRL's shuffle."""
    rng = random.Random(0)
    shuffled = [rng.sample(share, len(share)) for share in _shares(setup, rows)]
    return zip(*(chunks(share, setup.per_update // setup.processes) for share in shuffled), strict=True)


def stock(setup: Setup, rows: list[ResponseSize]) -> Count:
    """TRL 1.20 sorts an update's rows by length. It pads prompts to the longest that the process has sampled."""
    shares = _shares(setup, rows)
    prompts = [max(row.prompt for row in share) for share in shares]
    old, loss = [], []
    for share, prompt in zip(shares, prompts, strict=True):
        width = prompt + max(row.response for row in share)
        old.append([flops(setup, padded(part, width), False) for part in chunks(share, setup.size)])
    for update in _updates(setup, rows):
        parts = [chunks(sorted(share, key=lambda row: row.response), setup.size) for share in update]
        for turn in zip(*parts, strict=True):
            runs = (padded(part, prompt + part[-1].response) for part, prompt in zip(turn, prompts, strict=True))
            loss.append(max(flops(setup, run, True) for run in runs))
    return Count(setup.needs_old * sum(map(max, zip(*old, strict=True))), sum(loss), len(loss))


def ours(setup: Setup, rows: list[ResponseSize]) -> Count:
    """Through the package's own cutting."""
    old = []
    for share in _shares(setup, rows) if setup.needs_old else ():
        lengths = [row.prompt + row.response for row in share]
        passes = old_passes(lengths, [row.runs for row in share], setup.size, setup.processes)
        old.append([flops(setup, packed([share[index] for index in part]), False) for part in passes])
    turns: Cut = []
    for update in _updates(setup, rows):
        cut = cut_by_tokens([row for share in update for row in share], setup.size, setup.processes)
        turns += [turn for turn in cut if any(turn)] or cut[-1:]
    loss = sum(max(flops(setup, packed(part), True, one_pass_head=True) for part in turn) for turn in turns)
    slowest = (max(each[i] for each in old if i < len(each)) for i in range(max(map(len, old), default=0)))
    return Count(sum(slowest), loss, len(turns))


def draw(setup: Setup, skipped: float, least: int = 4096) -> list[list[ResponseSize]]:
    """Rollout batches with `least` responses or more in all. A share of the groups, at random places, is skipped.

    Prompts have 60 to 200 tokens. A response's length is log-normal around a quarter of the limit: the prompt and the
    response each add a standard deviation of 0.5 to its logarithm.
    """
    rng, count = random.Random(0), math.ceil(least / setup.per_rollout) * setup.per_rollout // setup.group
    left_out = set(random.Random(1).sample(range(count), round(skipped * count)))
    rows: list[ResponseSize] = []
    for group in range(count):
        prompt, median = rng.randint(60, LONGEST_PROMPT), setup.limit / 4 * rng.lognormvariate(0, 0.5)
        for _ in range(setup.group):
            length = min(math.ceil(median * rng.lognormvariate(0, 0.5)), setup.limit)
            rows.append(ResponseSize(len(rows), group, prompt, length, group not in left_out))
    return chunks(rows, setup.per_rollout)
