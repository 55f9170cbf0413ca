"""The cut by tokens, on lengths alone."""

import random

import pytest
import torch

from trl_zvp.heads.micro_batches import ResponseSize, chunks, cut_by_tokens
from trl_zvp.heads.packing import IGNORED, pack


def laid_out(part):
    """The tokens that the linear layers see, and the cells that attention holds."""
    ids = torch.tensor(
        [[0] * (50 - r.prompt) + [r.group + 1] * (r.prompt + r.response) + [0] * (100 - r.response) for r in part]
    )
    packed = pack(ids, ids != 0, ids.masked_fill((ids == 0) | (torch.arange(150) < 50), IGNORED))
    return len(packed.source), sum(bucket.numel() for bucket in packed.rows.buckets)


@pytest.mark.parametrize("processes", [1, 3])
def test_each_running_row_comes_once_within_the_memory_of_the_longest_rows(processes):
    rng = random.Random(0)
    for _ in range(100):
        size, count, group, shortest = rng.randint(1, 4), rng.randint(1, 5), rng.randint(2, 9), rng.choice([1, 95])
        prompts, share = [rng.randint(2, 50) for _ in range(60)], rng.choice([0, 0.3, 1])
        rows = [
            ResponseSize(i, i // group, prompts[i // group], rng.randint(shortest, 100), rng.random() < share)
            for i in range(size * count * processes)
        ]
        cut = cut_by_tokens(rng.sample(rows, len(rows)), size, processes)
        parts, running = [part for turn in cut for part in turn if part], [row for row in rows if row.runs]
        assert [len(turn) for turn in cut] == [processes] * count
        assert sorted(row for part in parts for row in part) == running
        assert list(map(any, cut)) == sorted(map(any, cut))
        assert all(max(laid_out(part)) <= size * max(row.prompt + row.response for row in rows) for part in parts)
        heaviest = [max(laid_out(part)[0] for part in turn if part) for turn in cut if any(turn)]
        assert heaviest == sorted(heaviest, reverse=True)
        if processes == 1:
            assert sum(laid_out(part)[0] for part in parts) <= sum(laid_out(part)[0] for part in chunks(running, size))


def test_a_long_row_runs_beside_several_short_ones():
    rows = [ResponseSize(i, i, 1, length) for i, length in enumerate([89, 29, 29, 29])]
    assert sorted(map(sorted, cut_by_tokens(rows, 2, 2)[0])) == [rows[:1], rows[1:]]
