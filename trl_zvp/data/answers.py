"""From a data set's answers to the `solution` that rewards get."""

import re
from typing import Any

from trl_zvp.data.columns import Column
from trl_zvp.data.layouts import Content
from trl_zvp.errors import InputError, warn
from trl_zvp.grading.extract import gold_answer
from trl_zvp.grading.reward import is_readable

# ASDiv's `9 (apples)`. The brackets of `2 (x)`, `3 (mod 5)` and `6 (million)` are part of the value.
_WITH_NOUN = re.compile(r"(-?\d[\d.,/: ]*%?) \(([^\W\d][^()]*|\$)\)")
_NOUN = re.compile(r"(?!.*(?:illion|thousand|hundred|dozen|\bmod\b|\b(?:sin|cos|tan|log)\b))(?=.*\w{3})[^\d+*^=\\]+")
_COMMA_NUMBER = re.compile(r"[^\d,(\[{]*\d+(?:[. \u00a0\u202f]\d{3})*,\d+(?:[eE][-+]?\d+)?[^\d,]*")


def solutions_of(content: Content, math_answers: bool) -> list[Any] | None:
    """Each row's final answer as text. For other tasks than mathematics, text, lists and objects stay as they are."""
    if content.answers is None:
        return None
    always_nouns = any(part.name.casefold() == "body" for part in content.parts)

    def solution(cell: object) -> object:
        if not math_answers:
            return cell if isinstance(cell, str | list | dict) else gold_answer(cell)
        gold = gold_answer(cell)
        return _without_nouns(gold, always_nouns) if gold.endswith(")") else gold

    return [content.letters.get(row) or solution(cell) for row, cell in enumerate(content.answers.cells)]


def _without_nouns(gold: str, always_nouns: bool) -> str:
    parts = [_WITH_NOUN.fullmatch(part.strip()) for part in gold.split(";")]
    numbers = [part[1].strip() for part in parts if part and (always_nouns or _NOUN.fullmatch(part[2]))]
    return ", ".join(numbers) if len(numbers) == len(parts) else gold


def refuse_decimal_commas(source: str, answers: Column) -> None:
    """For a table with semicolons, which spreadsheets write where the decimal sign is a comma."""
    for row, cell in enumerate(answers.cells):
        if "," in cell and _COMMA_NUMBER.fullmatch(gold := gold_answer(cell)):
            raise InputError(
                f"{source}, row {row + 1}, column {answers.name!r}: in a file with semicolons, {gold!r} could be a "
                "decimal or a list. Write a decimal with a point (2.5), a list with a space after each comma (2, 5), "
                "and no thousands separator."
            )


def report_unreadable(where: str, solutions: dict[int, str], columns: list[str]) -> None:
    """Warn of gold answers, given by row, that can't be graded against. Raise if that is all of them."""
    verdicts = {solution: is_readable(solution) for solution in set(solutions.values())}
    unreadable = [row for row, solution in solutions.items() if not verdicts[solution]]
    examples = ", ".join(f"row {row + 1}: {solutions[row][:40]!r}" for row in unreadable[:3])
    if len(unreadable) == len(solutions):
        raise InputError(
            f"{where}: none of the {len(solutions)} gold answers can be read ({examples}). Columns found: {columns}. "
            "Name the column of final answers with answer_column."
        )
    if unreadable:
        warn(
            f"{where}: {len(unreadable)} of {len(solutions)} gold answers can't be read ({examples}). Their responses "
            "get no reward."
        )
