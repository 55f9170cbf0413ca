"""The forward passes that sampling one rollout batch takes, from the lengths of its responses."""

from collections import deque
from typing import NamedTuple

from trl_zvp.generation.cache import CacheBudget, Request
from trl_zvp.heads.micro_batches import ResponseSize


class Decoding(NamedTuple):
    steps: int
    read_again: int  # tokens of rows that were set aside, which go through the model a second time


def with_generate(sizes: list[ResponseSize], limit: int, budget: CacheBudget) -> Decoding:
    """Through the package's own policy for a full cache."""
    lengths = {Request([size.group] * size.prompt, limit): size.response for size in sizes}
    steps = read_again = 0
    while batch := budget.admit(list(lengths)):
        read_again += sum(row.length for row in batch if row.response)
        live, width = batch, max(row.length for row in batch)
        while live:
            steps, width = steps + 1, width + 1
            for row in live:
                row.response.append(id(row))  # no two responses are alike
                row.ended = len(row.response) == lengths[row]
            if budget.is_full(len(batch), len(live), width):
                break
            live = [row for row in live if row.room]
    return Decoding(steps, read_again)


def with_vllm(sizes: list[ResponseSize], capacity: int) -> Decoding:
    """A model of its scheduler, for a cache of `capacity` tokens, in which each row holds its own copy of the prompt.

    Rows start in turn while they fit. When the cache is full, the last to have started goes back to wait.
    """
    waiting = deque((size, 0) for size in sizes)  # each with the tokens that it has sampled
    running: list[tuple[ResponseSize, int]] = []
    steps = read_again = 0
    while waiting or running:
        used = sum(size.prompt + done for size, done in running)
        while waiting and used + waiting[0][0].prompt + waiting[0][1] <= capacity:
            size, done = waiting.popleft()
            running.append((size, done))
            used += size.prompt + done
            read_again += size.prompt + done if done else 0
        while used > capacity:
            size, done = running.pop()
            waiting.appendleft((size, done))
            used -= size.prompt + done
        if not running:
            raise ValueError(f"A cache of {capacity} tokens can't hold one row.")
        running = [(size, done + 1) for size, done in running if done + 1 < size.response]
        steps += 1
    return Decoding(steps, read_again)
