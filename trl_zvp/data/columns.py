"""Find the problem and the answer among a data set's columns."""

import re
from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from trl_zvp.errors import InputError

# In order of preference. A final answer goes before a worked solution, from which it would have to be extracted.
PROBLEM_COLUMNS = ("problem", "question", "prompt", "query")
ANSWER_COLUMNS = ("final_answer", "answer", "answers", "reward_model.ground_truth", "ground_truth", "solution")


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def find_column(names: Sequence[str], wanted: str | None, known: Sequence[str]) -> list[str]:
    """The columns that fit best, whatever their case and spacing. `a.b` means field `b` of column `a`."""
    if wanted in names:
        return [str(wanted)]
    for candidate in [wanted] if wanted else known:
        column, _, field = candidate.partition(".")
        if found := [name for name in names if _key(name) == _key(candidate)]:
            return found
        if field and (found := [f"{name}.{field}" for name in names if _key(name) == _key(column)]):
            return found
    return []


def read_column(
    data: Dataset, source: str, role: str, wanted: str | None, known: Sequence[str]
) -> tuple[str, list[Any]]:
    """The name and values of the column that holds the `role`, "problem" or "answer"."""
    found = find_column(data.column_names, wanted, known)
    if len(found) == 1 and found[0] in data.column_names:
        return found[0], data[found[0]][:]
    if len(found) == 1:
        column, _, field = found[0].partition(".")
        cells = data[column][:]
        if any(isinstance(cell, dict) and field in cell for cell in cells):
            return found[0], [cell.get(field) if isinstance(cell, dict) else None for cell in cells]
    if len(found) > 1:
        fault = f"several columns could hold the {role}"
    else:
        fault = f"there is no column {wanted!r}" if wanted else f"no {role} column (looked for {', '.join(known)})"
    raise InputError(f"{source}: {fault}. Columns found: {data.column_names}. Name the right one with {role}_column.")
