"""From a data set's answers to the `solution` that rewards get."""

import re
import warnings

from trl_zvp.data.layouts import Content
from trl_zvp.errors import InputError, ZVPWarning
from trl_zvp.grading.extract import gold_answer
from trl_zvp.grading.reward import is_readable

# ASDiv's `9 (apples)`. The brackets of `2 (x)`, `3 (mod 5)` and `6 (million)` are part of the value.
_WITH_NOUN = re.compile(r"(-?\d[\d.,/: ]*%?) \(([^\W\d][^()]*|\$)\)")
_NOUN = re.compile(r"(?!.*(?:illion|thousand|hundred|dozen|\bmod\b|\b(?:sin|cos|tan|log)\b))(?=.*\w{3})[^\d+*^=\\]+")


def final_answers(content: Content, math_answers: bool) -> list[str] | None:
    """Each row's final answer, as text."""
    if content.answers is None:
        return None
    golds = [content.letters.get(row) or gold_answer(cell) for row, cell in enumerate(content.answers.cells)]
    always_nouns = any(part.name.casefold() == "body" for part in content.parts)
    return [_without_nouns(gold, always_nouns) if math_answers and gold.endswith(")") else gold for gold in golds]


def _without_nouns(gold: str, always_nouns: bool) -> str:
    parts = [_WITH_NOUN.fullmatch(part.strip()) for part in gold.split(";")]
    numbers = [part[1].strip() for part in parts if part and (always_nouns or _NOUN.fullmatch(part[2]))]
    return ", ".join(numbers) if len(numbers) == len(parts) else gold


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
        warnings.warn(
            f"{where}: {len(unreadable)} of {len(solutions)} gold answers can't be read ({examples}). Their responses "
            "get no reward.",
            ZVPWarning,
            stacklevel=4,
        )
