"""Look columns up by name, whatever its case and spacing."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from datasets import Dataset, Value

from trl_zvp.data.conversations import is_conversation, message_text
from trl_zvp.errors import InputError
from trl_zvp.grading.extract import extract_answer

# TRL passes or reads these itself, so a column of the same name would break the call of a reward function or be lost.
RESERVED = ("prompt", "solution", "prompts", "completion", "completions", "completion_ids")
_WORKED = (
    *("worked", "worked_response", "worked_solution", "demonstration"),
    *("response", "completion", "output", "solution", "answer"),
)


class Column(NamedTuple):
    name: str  # as the data spells it; `a.b` is field `b` of column `a`
    cells: list[Any]


def is_blank(cell: object) -> bool:
    """Whether a cell holds nothing. A zero is something."""
    return cell is None or cell == [] or cell != cell or (isinstance(cell, str) and not cell.strip())


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def same_names(names: Iterable[str], wanted: str) -> list[str]:
    """Those of `names` that spell `wanted`."""
    return [name for name in names if _key(name) == _key(wanted)]


def find_column(data: Dataset, source: str, role: str, candidates: Sequence[str]) -> Column | None:
    """The first candidate that holds anything, else the first that exists. `role` is "problem" or "answer"."""
    blank = None
    for candidate in candidates:
        column = _read(data, source, role, candidate)
        if column and not all(map(is_blank, column.cells)):
            return column
        blank = blank or column
    return blank


def named_column(data: Dataset, source: str, role: str, name: str) -> Column:
    """The column that the user named."""
    if column := Column(name, data[name][:]) if name in data.column_names else _read(data, source, role, name):
        return column
    raise column_error(data, source, role, f"there is no column {name!r}")


def worked_responses(data: Dataset, name: str) -> list[str | None]:
    """The texts in the column `name` as the source wrote them, with `None` for the empty ones.

    Where `load_problems` needed that name for something else, they are in `original_NAME`.
    """
    is_moved = name in RESERVED and f"original_{name}" in data.column_names
    column = named_column(data, "The training data", "sft", f"original_{name}" if is_moved else name)
    if all(map(is_blank, column.cells)):
        raise column_error(data, "The training data", "sft", f"the column {name!r} is empty in every row")
    return [None if is_blank(cell) else _response_text(cell) for cell in column.cells]


def likely_worked_column(data: Dataset, is_math: bool) -> str | None:
    """The name to suggest as `sft_column` for data from `load_problems`, if a column seems to hold right responses."""
    names = {name.removeprefix("original_"): name for name in data.column_names if name != "solution"}
    found = [name for wanted in _WORKED for name in same_names(names, wanted)]
    if not is_math and "solution" in data.column_names:  # there a gold answer is mostly a whole response
        gold = data["solution"][:100]
        found += [name for name, own in names.items() if data[own][:100] == gold] or ["solution"]
    for name in found:
        texts = [_response_text(cell) for cell in data[names.get(name, name)][:] if not is_blank(cell)][:100]
        gradable = [text for text in texts if not is_math or extract_answer(text)]
        if len(gradable) > len(texts) / 2:
            return name
    return None


def _response_text(cell: object) -> str:
    if is_conversation(cell):
        return message_text(cell[-1])
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def column_error(data: Dataset, source: str, role: str, fault: str) -> InputError:
    """An error that `problem_column`, `answer_column` or `sft_column` cures."""
    return InputError(f"{source}: {fault}. Columns found: {data.column_names}. Name the right one with {role}_column.")


def _read(data: Dataset, source: str, role: str, name: str) -> Column | None:
    found, fields = same_names(data.column_names, name), list[str]()
    if not found:
        top, *fields = name.split(".")
        found = [c for c in same_names(data.column_names, top) if not isinstance(data.features[c], Value)]
    if len(found) > 1:
        raise column_error(data, source, role, f"several columns could hold the {role}")
    if not found:
        return None
    cells = data[found[0]][:]
    for field in fields:
        if not any(isinstance(cell, dict) and field in cell for cell in cells):
            return None
        cells = [cell.get(field) if isinstance(cell, dict) else None for cell in cells]
    return Column(".".join([found[0], *fields]), cells)
