"""Cut the responses of an optimiser step into micro-batches of packed tokens, for all processes at once."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

# Attention may pad a packed row to 1 / 0.7 of its tokens, so a micro-batch of many rows is filled only this far.
_FILL = 0.7


class ResponseSize(NamedTuple):
    """One response. `place` is its index in the rollout batch of all processes."""

    place: int
    group: int
    prompt: int  # tokens
    response: int
    runs: bool = True  # false where it is skipped


MicroBatch = list[ResponseSize]
Cut = list[list[MicroBatch]]  # for each micro-batch in turn, the rows of each process


def cut_by_tokens(rows: Sequence[ResponseSize], size: int, processes: int) -> Cut:
    """Replace micro-batches of `size` rows by as many, with the least work for the slowest process in each.

    None takes more memory than `size` of the longest row. Those that aren't needed are empty, and come first.
    The largest comes next, so a step that doesn't fit fails at once, and `check` needs to run only two.
    """
    count, room = len(rows) // (size * processes), _FILL * size * max(row.prompt + row.response for row in rows)
    running = sorted(row for row in rows if row.runs)
    choices = [chunks(running, size)]
    # Whole groups share the most, and single rows even out best.
    for pieces in (_groups(running, size, room), [[row] for row in running]):
        fewest = min(math.ceil(_tokens(running) / (room * processes)), math.ceil(len(running) / (size * processes)))
        for used in range(fewest, count + 1):
            if parts := _spread(pieces, used * processes, size, room):
                choices.append(parts)
                break

    def turns(parts: list[MicroBatch]) -> Cut:
        """Processes meet after every micro-batch, so parts of like cost run side by side."""
        return chunks(sorted([[]] * (count * processes - len(parts)) + parts, key=_cost), processes)

    best = min(map(turns, choices), key=lambda cut: (sum(_cost(turn[-1]) for turn in cut), sum(map(any, cut))))
    return sorted(best, key=lambda turn: (any(turn), -_cost(turn[-1])))


def chunks(items: list, size: int) -> list[list]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _tokens(part: MicroBatch) -> int:
    """What attention holds, which has a copy of the prompt for each row."""
    return sum(row.prompt + row.response for row in part)


def _cost(part: MicroBatch) -> int:
    """What the linear layers run, which see each prompt once."""
    return sum(row.response for row in part) + sum({row.group: row.prompt for row in part}.values())


def _fits(part: MicroBatch, size: int, room: float) -> bool:
    return len(part) <= size or _tokens(part) <= room


def _groups(rows: MicroBatch, size: int, room: float) -> list[MicroBatch]:
    """Each group in as few pieces as fit."""
    pieces: list[MicroBatch] = []
    for row in rows:
        if not pieces or pieces[-1][0].group != row.group or not _fits([*pieces[-1], row], size, room):
            pieces.append([])
        pieces[-1].append(row)
    return pieces


def _spread(pieces: list[MicroBatch], count: int, size: int, room: float) -> list[MicroBatch] | None:
    """The largest piece first, each into the lightest of `count` parts that has room. `None` if none has."""
    parts: list[MicroBatch] = [[] for _ in range(count)]
    for piece in sorted(pieces, key=_cost, reverse=True):
        found = next((index for index, part in enumerate(parts) if _fits(part + piece, size, room)), None)
        if found is None:
            return None
        bisect.insort(parts, parts.pop(found) + piece, key=_cost)
    return parts
