r"""Find LaTeX that was typed with one backslash where JSON, YAML or Python reads an escape: `\f` in `\frac`."""

import logging
import re
from collections.abc import Iterator, Sequence

from datasets import Dataset

from trl_zvp.data.columns import Column
from trl_zvp.data.images import IMAGE_COLUMNS
from trl_zvp.data.storage import side_by_side, to_dataset
from trl_zvp.errors import InputError

logger = logging.getLogger(__name__)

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


def _damage(text: str) -> re.Match[str] | None:
    """The first command that has become a control character and its end, as it stands in `text`."""
    if not _CONTROL.search(text):
        return None
    if found := _CERTAIN.search(text):
        return found
    for found in _SHORT.finditer(text):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        in_formula = before.count("$") % 2 and text[found.end() :].partition("\n")[0].count("$") % 2
        # A formula may be wrapped over two lines, but then no space or `$` ends the first.
        is_wrapped = found[0][0] == "\n" and not before.endswith((" ", "$"))
        if (in_formula and not is_wrapped) or (found.start() == 0 and found[0].startswith("\ta")):
            return found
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
            f"{where}: {_fault(damage[0])}. Double the backslash (\\{_as_typed(damage[0])}), or use single quotes in "
            "YAML and a raw string in Python."
        )


def refuse_damage(source: str, columns: Sequence[Column]) -> None:
    """Raise for the first cell that holds such a command."""
    for column in columns:
        for row, cell in enumerate(column.cells):
            if damage := next(filter(None, map(_damage, texts_in(cell))), None):
                raise InputError(
                    f"{source}, row {row + 1}, column {column.name!r}: {_fault(damage[0])}. In JSON, double every "
                    f"backslash: \\{_as_typed(damage[0])}. Or set damaged_latex to 'mend', which puts such backslashes "
                    "back, or to 'keep', which uses the rows as they are."
                )


def mend_damage(data: Dataset, source: str) -> Dataset:
    """`data` with the backslash back in each such command."""
    for name in [name for name in data.column_names if name not in IMAGE_COLUMNS]:
        cells = data[name][:]
        if rows := [row for row, cell in enumerate(cells) if any(map(_damage, texts_in(cell)))]:
            logger.info("%s: mended the LaTeX of column %r in %d of its rows.", source, name, len(rows))
            for row in rows:
                cells[row] = _mended(cells[row])
            data = side_by_side(data.remove_columns([name]), to_dataset({name: cells}))
    return data


def _mended(cell: object) -> object:
    if isinstance(cell, list):
        return [_mended(item) for item in cell]
    if isinstance(cell, dict):
        return {name: _mended(item) for name, item in cell.items()}
    if not isinstance(cell, str):
        return cell
    text = _CERTAIN.sub(lambda damage: _as_typed(damage[0]), cell)
    while damage := _damage(text):
        text = text[: damage.start()] + _as_typed(damage[0]) + text[damage.end() :]
    return text


def texts_in(cell: object) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, list | dict):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from texts_in(item)
