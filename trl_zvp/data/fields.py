"""The `{name}` fields of a template's text, and the columns that fill them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from trl_zvp.data.columns import is_blank, same_names
from trl_zvp.data.conversations import is_conversation, message_text
from trl_zvp.data.layouts import ANSWER_COLUMNS, PROBLEM_COLUMNS
from trl_zvp.errors import InputError, warn

_FIELD = re.compile(r"\{([^\W\d][\w .-]*)\}")
# `\n{context}` is a line break typed on a command line, and in `\times {b}` the space parts the two.
_BRACE = re.compile(
    r"\\[{}]|\}"
    r"|(?:(?P<pair>\\(?:[dtc]?frac|[dt]?binom|overset|underset|stackrel|textcolor|begin)\s*)"
    r"|\\(?:sqrt|boxed|text[a-z]*|math[a-z]+)\s+|\\(?![nt]\{)[a-zA-Z]+\*?(?:\[[^\]]*\])?|[\^_])\{"
    r"|(?P<plain>\{)"
)
_GOLD = {"original_solution", *(name.partition(".")[0] for name in ANSWER_COLUMNS)}


@lru_cache(maxsize=256)
def _split(text: str) -> tuple[str, ...]:
    """Plain text and field names in turn. The argument of a LaTeX command is no field, unless it is `{problem}`."""
    arguments, has_second, first_end = set(), list[bool](), None
    for brace in _BRACE.finditer(text):
        if brace[0] == "}":
            first_end = brace.end() if has_second and has_second.pop() else None
        elif brace[0] not in ("\\{", "\\}"):
            is_second = first_end is not None and not text[first_end : brace.start()].strip()
            if is_second or not brace["plain"]:
                arguments.add(brace.end() - 1)
            has_second.append(bool(brace["pair"]))
            first_end = None
    pieces, position = [], 0
    for found in _FIELD.finditer(text):
        if found[1] == "problem" or found.start() not in arguments:
            pieces += [text[position : found.start()], found[1]]
            position = found.end()
    return (*pieces, text[position:])


def field_names(texts: Iterable[str]) -> list[str]:
    """The names in braces, each once."""
    return list(dict.fromkeys(name for text in texts for name in _split(text)[1::2]))


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace the fields that have a value, all at once, so that braces in a value stay text."""
    pieces = list(_split(text))
    pieces[1::2] = [values.get(name, f"{{{name}}}") for name in pieces[1::2]]
    return "".join(pieces)


def is_gold(name: str) -> bool:
    """Whether gold answers usually go by that name."""
    return name.casefold().replace(" ", "_") in _GOLD


def field_columns(fields: Iterable[str], columns: Sequence[str], answer_column: str | None) -> dict[str, str]:
    """The column that fills each field, where there is one. No column that holds gold answers does."""
    gold = {answer_column, answer_column.partition(".")[0]} if answer_column else set()
    filled = {}
    for field in fields:
        # In mathematics, `A` is not `a`.
        found = [name for name in columns if name == field or (len(name) > 1 and name.casefold() == field.casefold())]
        name = field if field in found else next(iter(found), None)
        if name and field != "problem" and name not in gold and not is_gold(name):
            filled[field] = name
    return filled


def cell_text(cell: object) -> str:
    """A cell as it stands in a prompt."""
    if isinstance(cell, str):
        return cell
    if is_conversation(cell):
        return "\n\n".join(map(message_text, cell))
    return "" if is_blank(cell) and cell != [] else str(cell)


def check_fields(fields: list[str], filled: dict[str, str], columns: list[str], has_problems: bool) -> None:
    """Raise if the prompts would hold nothing of their rows. Warn of what they would lack."""
    if "problem" in fields and not has_problems:
        raise InputError("The prompt template holds {problem}, but the data was read for a template without it.")
    if "problem" not in fields:
        if not filled:
            raise nothing_to_fill(fields, columns)
        asking = [name for wanted in PROBLEM_COLUMNS for name in same_names(columns, wanted)]
        if asking and not set(asking).intersection(filled.values()):
            warn(f"The prompt template has no {{problem}}, so column {asking[0]!r} is left out of the prompts.")
    for field in fields:
        # Short names and phrases in braces are mostly meant as text.
        if field not in (*filled, "problem") and field.isidentifier() and len(field) > 2 and not is_gold(field):
            reason = "it holds the gold answers" if same_names(columns, field) else f"the columns are {columns}"
            warn(f"The prompt template's {{{field}}} stays as typed, since {reason}.")


def report_blanks(texts: Mapping[str, list[str]], rows: list[int]) -> None:
    """Warn of fields whose text is empty in some of the `rows`."""
    for field, cells in texts.items():
        if blank := [row + 1 for row, cell in zip(rows, cells, strict=True) if is_blank(cell)]:
            warn(f"The prompt template's {{{field}}} is empty in {len(blank)} of the rows, first in row {blank[0]}.")


def nothing_to_fill(fields: list[str], columns: list[str]) -> InputError:
    """The error for a template that would give every row the same prompt."""
    return InputError(
        f"The prompt template holds no {{problem}}, and none of {fields} is a column that it may use. Gold answers are "
        f"never filled in. Columns found: {columns}."
    )
