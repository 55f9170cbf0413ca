"""The first small task: routes through one maze with loops. A cell is one token."""

import functools
import itertools
import random
import zlib
from collections.abc import Iterator
from typing import Any

import networkx as nx
from datasets import Dataset
from transformers import PreTrainedTokenizerFast

from benchmarks.characters import character_tokenizer

SIDE, LOOPS = 12, 24
DISTANCES = range(12, 25)  # from start to goal, in moves
DETOUR = 2  # the most that a demonstration makes
MAX_MOVES = 35
MAX_TOKENS = MAX_MOVES + 1
SPLITS = ("supervised", "train", "validation", "test")


def _build() -> nx.Graph:
    """A random spanning tree of the grid, and further passages that close loops."""
    rng, grid = random.Random(0), nx.grid_2d_graph(SIDE, SIDE)
    passages = [tuple(chr(0x4E00 + SIDE * row + column) for row, column in edge) for edge in sorted(grid.edges)]
    rng.shuffle(passages)
    maze, parts, spare = nx.Graph(), nx.utils.UnionFind(), []
    for a, b in passages:
        if parts[a] == parts[b]:
            spare.append((a, b))
        else:
            parts.union(a, b)
            maze.add_edge(a, b)
    maze.add_edges_from(spare[:LOOPS])
    return maze


MAZE = _build()
DISTANCE = dict(nx.all_pairs_shortest_path_length(MAZE))


def tokenizer() -> PreTrainedTokenizerFast:
    return character_tokenizer("".join(sorted(MAZE)))


@functools.cache
def prompts(split: str) -> list[str]:
    """Each is a goal and a start. A hash of the pair decides its split, whichever way it is walked."""
    pairs = [a + b for a, b in itertools.permutations(sorted(MAZE), 2) if DISTANCE[a][b] in DISTANCES]
    return [pair for pair in pairs if SPLITS[zlib.crc32("".join(sorted(pair)).encode()) % len(SPLITS)] == split]


def dataset(split: str, size: int, seed: int = 0) -> Dataset:
    return Dataset.from_dict({"prompt": random.Random(f"{split}/{seed}").sample(prompts(split), size)})


def is_right(prompt: str, moves: str) -> bool:
    """The moves lead from the start to the goal through open passages, and enter no cell twice."""
    goal, route = prompt[0], prompt[1] + moves
    return (
        route[-1] == goal
        and len(set(route)) == len(route) <= MAX_MOVES + 1
        and all(itertools.starmap(MAZE.has_edge, itertools.pairwise(route)))
    )


def correct(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [float(is_right(prompt, moves)) for prompt, moves in zip(prompts, completions, strict=True)]


@functools.cache
def demonstrations(prompt: str) -> list[str]:
    """Every right response with a short detour at most."""
    goal, start = prompt[0], prompt[1]

    def extend(route: str) -> Iterator[str]:
        if route[-1] == goal:
            yield route[1:]
            return
        for cell in MAZE[route[-1]]:
            if cell not in route and len(route) + DISTANCE[cell][goal] <= DISTANCE[start][goal] + DETOUR:
                yield from extend(route + cell)

    return list(extend(start))
