"""`load_problems`: from any supported source to the `prompt` and `solution` that a trainer takes."""

import os
import random
import warnings
from dataclasses import dataclass
from typing import Any

from datasets import Dataset, concatenate_datasets

from trl_zvp.data.columns import ANSWER_COLUMNS, PROBLEM_COLUMNS, find_column, read_column
from trl_zvp.data.sources import ORIGINAL_DAPO, hub_source, open_source
from trl_zvp.data.templates import Template, make_prompt, resolve_template
from trl_zvp.errors import InputError, ZVPWarning, require_count
from trl_zvp.grading.extract import gold_answer
from trl_zvp.grading.reward import is_readable

# TRL passes or reads these itself, so a column of the same name would break the call of a reward function or be lost.
_RESERVED = ("prompt", "solution", "prompts", "completion", "completions", "completion_ids")


@dataclass
class Problems:
    """Problems that are read and checked, but not yet prompts."""

    rows: list[int]  # their places in the source
    problems: list[Any]
    solutions: list[str] | None
    extras: Dataset  # with the problem's own column, from which `infer_template` works

    def with_template(self, template: Template) -> Dataset:
        """The data set for a trainer."""
        template = resolve_template(template)
        columns: dict[str, list[Any]] = {"prompt": [make_prompt(problem, template) for problem in self.problems]}
        if self.solutions is not None:
            columns["solution"] = self.solutions
        data = Dataset.from_dict(columns)
        return concatenate_datasets([data, self.extras], axis=1)


def load_problems(
    source: str | os.PathLike[str] | Dataset,
    *,
    template: Template = "chat",
    split: str | None = None,
    config_name: str | None = None,
    problem_column: str | None = None,
    answer_column: str | None = None,
    max_problems: int | None = None,
    seed: int = 0,
    deduplicate: bool | None = None,
    math_answers: bool = True,
) -> Dataset:
    """Read problems, and return them with the columns `prompt` and `solution` (the final answer, as text).

    Other columns are kept, and so reach reward functions. Raises `InputError` for a source that it can't read.

    Args:
        source: A JSONL, JSON, CSV, TSV or Parquet file, a saved data set, a Hub id, a short name, or a `Dataset`.
        template: `"chat"`, `"base"`, `"raw"`, or your own text or list of messages with `{problem}` in it.
        split: Of a saved or Hub data set. Unset: `"train"`, or its only one.
        config_name: Of a Hub data set.
        problem_column: Unset: the first of `problem`, `question`, `prompt` and `query`.
        answer_column: Unset: a final answer if there is one, else a worked solution. `a.b` names a nested field.
        max_problems: Keep a random subset of this size, in its original order.
        seed: Of that subset.
        deduplicate: Keep the first of rows with the same problem and answer. Unset: only for the original DAPO set.
        math_answers: `False` for other tasks: answers are then optional, and need not be readable as mathematics.
    """
    resolve_template(template)
    return read_problems(
        source,
        split=split,
        config_name=config_name,
        problem_column=problem_column,
        answer_column=answer_column,
        max_problems=max_problems,
        seed=seed,
        deduplicate=deduplicate,
        math_answers=math_answers,
    ).with_template(template)


def read_problems(
    source: str | os.PathLike[str] | Dataset,
    *,
    split: str | None = None,
    config_name: str | None = None,
    problem_column: str | None = None,
    answer_column: str | None = None,
    max_problems: int | None = None,
    seed: int = 0,
    deduplicate: bool | None = None,
    math_answers: bool = True,
) -> Problems:
    """`load_problems` up to the template, which may depend on a model that isn't loaded yet."""
    if max_problems is not None:
        require_count("max_problems", max_problems)
    if isinstance(source, Dataset):
        data, name = source, "The data set"
    else:
        name = os.fspath(source)
        data = open_source(
            name, split, config_name, lambda row: bool(find_column(row, problem_column, PROBLEM_COLUMNS))
        )
    if not len(data):
        raise InputError(f"{name} has no rows. Columns found: {data.column_names}.")
    if deduplicate is None:
        deduplicate = (hub_source(name) or [name])[0] == ORIGINAL_DAPO

    problem_name, problems = read_column(data, name, "problem", problem_column, PROBLEM_COLUMNS)
    answer_name, answers, solutions = None, None, None
    if math_answers or answer_column or find_column(data.column_names, None, ANSWER_COLUMNS):
        answer_name, answers = read_column(data, name, "answer", answer_column, ANSWER_COLUMNS)
        solutions = [gold_answer(answer) for answer in answers]

    rows = _filled_rows(data, name, problem_name, problems)
    if deduplicate:
        firsts = {(str(problems[row]), solutions and solutions[row]): row for row in reversed(rows)}
        rows = sorted(firsts.values())
    if max_problems is not None and max_problems < len(rows):
        rows = sorted(random.Random(seed).sample(rows, max_problems))
    if math_answers and solutions is not None:
        _report_unreadable(f"{name}, column {answer_name!r}", {row: solutions[row] for row in rows}, data.column_names)

    extras = data.remove_columns(["solution"] if answer_name == "solution" and solutions == answers else [])
    extras = extras.rename_columns({c: f"original_{c}" for c in extras.column_names if c in _RESERVED})
    if len(rows) < len(data):
        extras = extras.select(rows, keep_in_memory=True).flatten_indices(keep_in_memory=True)
    return Problems(
        rows,
        [problems[row].strip() if isinstance(problems[row], str) else problems[row] for row in rows],
        None if solutions is None else [solutions[row] for row in rows],
        extras,
    )


def _is_blank(cell: object) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def _filled_rows(data: Dataset, name: str, column: str, problems: list[Any]) -> list[int]:
    """The rows that aren't empty throughout. Each must have a problem."""
    rows = []
    for row, problem in enumerate(problems):
        if _is_blank(problem) and all(map(_is_blank, data[row].values())):
            continue
        is_messages = isinstance(problem, list) and all(isinstance(m, dict) and "content" in m for m in problem)
        if _is_blank(problem) or not (isinstance(problem, str) or is_messages):
            fault = "is empty" if _is_blank(problem) else f"holds {str(problem)[:40]}, not text or chat messages"
            raise InputError(f"{name}, row {row + 1}: column {column!r} {fault}. Columns found: {data.column_names}.")
        if isinstance(problem, str) and problem.strip() == column:
            raise InputError(f"{name}, row {row + 1}: the header is repeated. Columns found: {data.column_names}.")
        rows.append(row)
    if not rows:
        raise InputError(f"{name} has no rows. Columns found: {data.column_names}.")
    return rows


def _report_unreadable(where: str, solutions: dict[int, str], columns: list[str]) -> None:
    verdicts = {solution: is_readable(solution) for solution in set(solutions.values())}
    unreadable = [row for row, solution in solutions.items() if not verdicts[solution]]
    examples = ", ".join(f"row {row + 1}: {solutions[row][:40]!r}" for row in unreadable[:3])
    if len(unreadable) == len(solutions):
        raise InputError(
            f"{where}: none of the {len(solutions)} gold answers can be read ({examples}). Columns found: {columns}. "
            "Name the column of final answers with answer_column."
        )
    if unreadable:
        warnings.warn(
            f"{where}: {len(unreadable)} of {len(solutions)} gold answers can't be read ({examples}). Their responses "
            "get no reward.",
            ZVPWarning,
            stacklevel=4,
        )
