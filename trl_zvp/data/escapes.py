r"""Find LaTeX that was typed with one backslash where JSON, YAML or Python reads an escape: `\f` in `\frac`."""

import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trl_zvp.data.columns import Column
from trl_zvp.errors import InputError, ZVPWarning

# For each character: its escape, and the ends of commands that no real text has after it.
_ESCAPES = {
    "\b": ("b", r"[a-zA-Z]+"),
    "\f": ("f", r"rac|orall|box|lat|rown"),
    "\a": ("a", r"[a-z]{2,}"),
    "\v": ("v", r"ec|ar[a-z]+|dots|ee|ert"),
    "\x1b": ("e", r"psilon|quiv|mptyset|xists|xp|ll|ta|nd"),
    "\u2028": ("L", r"eftarrow|eftrightarrow|ambda|ongrightarrow"),
    "\r": ("r", r"ight(?:arrow)?|angle|floor|ceil|[vV]ert|brace|ho(?= ?[$_^=])"),
    "\t": ("t", r"imes|heta|riangle|frac|binom|ilde|herefore|ext(?:bf|it|rm|sf|tt|style)|ext(?= ?\{)"),
    # A line of code may start with `eq = ` or `eq1.`, and a line of prose with `eq. 3`.
    "\n": ("n", r"abla|otin|eq(?<![\n.:]\neq)(?![_.:(]|\d*[ \t]*(?:[=.:(,]|\n|$))"),
}
_CERTAIN = re.compile("|".join(f"{character}(?:{ends})(?![a-zA-Z])" for character, (_, ends) in _ESCAPES.items()))
# Words and formulas begin like these too. They count inside `$...$` on one line, and `\tan` at the start of a text.
_SHORT = re.compile(r"\t(?:anh?|au|op?)(?![a-zA-Z])|\n(?:e|u|ot|eg|mid|eq)(?=[ \d$\\_(])|\r(?:ho|m)(?![a-zA-Z])")
_CONTROL = re.compile(f"[{''.join(_ESCAPES)}][a-zA-Z]")


def _damage(text: str) -> str | None:
    """The first command that has become a control character and its end, as it stands in `text`."""
    if not _CONTROL.search(text):
        return None
    if found := _CERTAIN.search(text):
        return found[0]
    for found in _SHORT.finditer(text):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        in_formula = before.count("$") % 2 and text[found.end() :].partition("\n")[0].count("$") % 2
        # A formula may be wrapped over two lines, but then no space or `$` ends the first.
        if (in_formula and (found[0][0] != "\n" or before[-1] in " $")) or (
            not found.start() and found[0][:2] == "\ta"
        ):
            return found[0]
    return None


def _as_typed(damage: str) -> str:
    return f"\\{_ESCAPES[damage[0]][0]}{damage[1:]}"


def _fault(damage: str) -> str:
    typed = _as_typed(damage)
    return f"{typed} was written with one backslash, so {typed[:2]} became a control character"


def refuse_control_characters(text: str, where: str) -> None:
    """Raise `InputError` if `text` holds a LaTeX command that lost its backslash. Real tabs and newlines pass."""
    if damage := _damage(text):
        raise InputError(
            f"{where}: {_fault(damage)}. Double the backslash (\\{_as_typed(damage)}), or use single quotes in YAML "
            "and a raw string in Python."
        )


def check_escapes(source: str, columns: Sequence[Column], answers: Column | None, json_file: Path | None) -> None:
    """Raise where someone typed such a command into `json_file`. Warn where the data may have been published so."""
    found = [
        (row, column, text, damage)
        for column in (*columns, *([answers] if answers else []))
        for row, cell in enumerate(column.cells)
        for text in texts_in(cell)
        if (damage := _damage(text))
    ]
    if not found:
        return
    raw = json_file.read_text(encoding="utf-8-sig") if json_file else ""
    # A program may write the character as \u000c, and someone who doubles a text's other backslashes knows the rule.
    typed = {d for d in {damage for *_, damage in found} if re.search(r"(?<!\\)" + re.escape(_as_typed(d)), raw)}
    for row, column, text, damage in found:
        if damage in typed and (column is answers or "\\" not in text):
            raise InputError(
                f"{source}, row {row + 1}, column {column.name!r}: {_fault(damage)}. In JSON, double every "
                f"backslash: \\{_as_typed(damage)}."
            )
    rows = sorted({row + 1 for row, *_ in found})
    row, column, _, damage = found[0]
    warnings.warn(
        f"{source}: damaged LaTeX in {len(rows)} of its rows ({', '.join(map(str, rows[:10]))}). In row {row + 1}, "
        f"column {column.name!r}, {_fault(damage)}. The rows are used as they are.",
        ZVPWarning,
        stacklevel=4,
    )


def texts_in(cell: Any) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, list | dict):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from texts_in(item)
