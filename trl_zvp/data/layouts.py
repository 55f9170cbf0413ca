"""The column layouts of public data sets, and the whole problem and its answer from any of them."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any, NamedTuple

from datasets import Dataset

from trl_zvp.data.choices import answer_letters, read_options, with_options
from trl_zvp.data.columns import Column, column_error, find_column, is_blank, named_column, same_names
from trl_zvp.data.conversations import split_conversation
from trl_zvp.errors import InputError

logger = logging.getLogger(__name__)


class Layout(NamedTuple):
    """The first layout whose `problem` column exists is used. Its other columns are optional."""

    problem: str
    before: tuple[str, ...] = ()  # further parts of the problem
    after: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()  # tried after ANSWER_COLUMNS
    holds_reply: bool = False  # the problem's column is a conversation that may end with the answer


LAYOUTS = (
    Layout("problem"),  # MATH, NuminaMath, MathQA
    Layout("question.stem"),  # ARC, CommonsenseQA and OpenBookQA as their authors ship them
    Layout("question", before=("passage", "body")),  # GSM8K, MGSM, MMLU, AQuA, AGIEval, SVAMP, ASDiv
    Layout("prompt"),  # TRL, verl
    Layout("query"),
    Layout("question_stem"),  # OpenBookQA
    Layout("sQuestion", answers=("lSolutions",)),  # MAWPS as its authors ship it
    Layout("instruction", after=("input",), answers=("output", "response")),  # Alpaca
    Layout("input", answers=("target", "output")),  # MAWPS, BIG-Bench Hard
    Layout("conversations", holds_reply=True),  # ShareGPT, Open-Reasoner-Zero's files
    Layout("conversation", holds_reply=True),
    Layout("messages", holds_reply=True),
    Layout("0.value", answers=("1.ground_truth.value",)),  # Open-Reasoner-Zero on the Hub
)
PROBLEM_COLUMNS = tuple(layout.problem for layout in LAYOUTS)
# In order of preference. A final answer goes before a worked solution, from which it would have to be extracted.
ANSWER_COLUMNS = (
    *("final_answer", "answer_number", "answer", "answers"),
    *("reward_model.ground_truth", "ground_truth", "solution"),
)
# Other tasks use these names for other things, such as the number to reach in Countdown.
_MATH_ANSWER_COLUMNS = ("final_ans", "correct_answer", "expected_answer", "target")
# Any layout may come with options, in one column or in one each, and with a column that names the right one.
_OPTIONS = ("options", "choices", "question.choices")
_OPTION_EACH = ("{}", "option_{}", "choice_{}")
_KEYS = ("answerKey", "correct", "correct_option", "answer_index", "answer_idx", "label", "gold")
_PROBLEM_PART = re.compile(
    r"(?:\w+_)?(?:context|passage|paragraph|body|story|article|premise|option|choice|distractor)s?(?:_?(?:\d+|[a-j]))?"
    r"|(?:background|scenario|setup|stem|fact|document|table|input|instruction|ending|candidate)s?(?:_?\d+)?"
    r"|hypothesis|numbers|op[a-e]|(?:context|passage|table)_text"
)


@dataclass
class Content:
    """What a data set's rows ask, and their answers."""

    problems: Column
    answers: Column | None = None
    letters: dict[int, str] = field(default_factory=dict)  # the answers of the rows with options
    parts: list[Column] = field(default_factory=list)  # the columns that the problems were made from


def is_header(names: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a table's row holds one of the `wanted` columns or, without any, those of a layout."""
    if wanted:
        return any(same_names(names, name) or same_names(names, name.partition(".")[0]) for name in wanted)
    # A note above the header may well start with "Instruction" or "Input".
    return any(
        same_names(names, layout.problem)
        and (not layout.answers or any(same_names(names, n) for n in (*layout.after, *layout.answers, *ANSWER_COLUMNS)))
        for layout in LAYOUTS
    )


def read_content(
    data: Dataset,
    source: str,
    problem_column: str | None,
    answer_column: str | None,
    math_answers: bool,
    placed: Sequence[Column],
    options_count_from: int | None,
) -> Content:
    """Read `data` by its layout. The template puts the columns `placed` into the prompt itself."""
    layout, main = _find_layout(data, source, problem_column, math_answers)
    turns = [split_conversation(cell, layout.holds_reply) for cell in main.cells]
    content = Content(Column(main.name, [problem for problem, _ in turns]), parts=[main])
    answer_names = (*ANSWER_COLUMNS, *layout.answers, *(_MATH_ANSWER_COLUMNS if math_answers else ()))
    content.answers = _find_answers(data, source, answer_column, answer_names)
    if content.answers is None and any(reply is not None for _, reply in turns):
        content.answers = Column(main.name, [reply for _, reply in turns])

    # A column that names the right option is never put into a prompt, whatever the template says.
    kept = (main.name.partition(".")[0], *_KEYS)
    free = data.remove_columns([column.name for column in placed if not same_names(kept, column.name)])
    if not problem_column:
        _add_parts(content, free, source, layout)
        _add_options(content, free, source, () if answer_column else _KEYS, options_count_from)
    _check_unused(content, free, source, is_chosen=bool(problem_column))
    content.parts += placed
    if math_answers and content.answers is None:
        raise _no_answers(data, source, answer_names)
    return content


def read_placed_content(
    data: Dataset,
    source: str,
    answer_column: str | None,
    math_answers: bool,
    placed: Sequence[Column],
    texts: list[str],
) -> Content:
    """For a template without `{problem}`. The `texts` of the columns `placed` stand for the problems."""
    names = [column.name for column in placed]
    layout = next((layout for layout in LAYOUTS if same_names(names, layout.problem)), Layout(""))
    further = (*layout.answers, *(_MATH_ANSWER_COLUMNS if math_answers else ()))
    answer_names = (*ANSWER_COLUMNS, *(name for name in further if not same_names(names, name)))
    answers = _find_answers(data, source, answer_column, answer_names)
    if math_answers and answers is None:
        raise _no_answers(data, source, answer_names)
    content = Content(Column(", ".join(names), texts), answers, parts=list(placed))
    _check_unused(content, data, source, is_chosen=True)
    return content


def _find_answers(data: Dataset, source: str, wanted: str | None, known: Sequence[str]) -> Column | None:
    return named_column(data, source, "answer", wanted) if wanted else find_column(data, source, "answer", known)


def _no_answers(data: Dataset, source: str, known: Sequence[str]) -> InputError:
    return column_error(data, source, "answer", f"no answer column (looked for {', '.join(known)})")


def _find_layout(data: Dataset, source: str, wanted: str | None, math_answers: bool) -> tuple[Layout, Column]:
    if wanted:
        column = named_column(data, source, "problem", wanted)
    elif found := find_column(data, source, "problem", PROBLEM_COLUMNS):
        column = found
    else:
        raise column_error(data, source, "problem", f"no problem column (looked for {', '.join(PROBLEM_COLUMNS)})")
    layout = next((layout for layout in LAYOUTS if same_names([column.name], layout.problem)), Layout(column.name))
    # Beside a column that the user chose, `target` or `output` of another task need not be an answer.
    return (layout._replace(answers=()) if wanted and not math_answers else layout), column


def _add_parts(content: Content, data: Dataset, source: str, layout: Layout) -> None:
    problems = content.problems.cells
    for name in (*reversed(layout.before), *layout.after):
        if part := find_column(data, source, "problem", [name]):
            content.parts.append(part)
            for row, cell in enumerate(part.cells):
                if is_blank(cell) or not _is_text(problems[row]):
                    continue
                text, problem = str(cell).strip(), problems[row].strip()
                if name in layout.after:
                    problems[row] = f"{problem}\n\n{text}"
                elif text not in problem:
                    problems[row] = f"{text}\n\n{problem}"


def _add_options(
    content: Content, data: Dataset, source: str, key_names: Sequence[str], count_from: int | None
) -> None:
    problems, listed = content.problems.cells, find_column(data, source, "problem", _OPTIONS)
    columns = [listed] if listed else _option_columns(data)
    if not columns:
        return
    cells = listed.cells if listed else _side_by_side(columns)
    filled = [row for row, cell in enumerate(cells) if not is_blank(cell) and _is_text(problems[row])]
    options = {row: found for row in filled if (found := read_options(cells[row]))}
    if listed and (unread := [row for row in filled if row not in options]):
        raise _left_out(source, listed.name, unread[0], content.problems.name)
    found_keys = (find_column(data, source, "answer", [name]) for name in key_names)
    keys = [key for key in (content.answers, *found_keys) if key]
    # Columns `a` to `d` may as well be coefficients, unless the answers are their names.
    by_label_only = not listed and len(columns[0].name) == 1
    keyed = answer_letters(source, keys, options, count_from, columns[0].name, by_label_only)
    if by_label_only and not keyed:
        return
    content.parts += columns
    if keyed:
        key, content.letters = keyed
        # Rows without options, such as AGIEval's cloze rows, keep the plain answer.
        if content.answers is None or len(options) == len(problems):
            content.answers = key
    for row, own in options.items():
        # "Is it odd or even?" with the answer "odd" is whole as it stands.
        if keyed and key.cells[row] in own.texts and all(_is_within(text, problems[row]) for text in own.texts):
            content.letters[row] = key.cells[row]
        else:
            problems[row] = with_options(problems[row], own)


def _option_columns(data: Dataset) -> list[Column]:
    for pattern in _OPTION_EACH:
        names: list[str] = []
        for letter in ascii_uppercase:
            if len(found := same_names(data.column_names, pattern.format(letter))) != 1:
                break
            names += found
        if len(names) > 1:
            return [Column(name, data[name][:]) for name in names]
    return []


def _side_by_side(columns: list[Column]) -> list[dict[str, Any]]:
    rows = zip(*(column.cells for column in columns), strict=True)
    return [dict(zip(ascii_uppercase, row, strict=False)) for row in rows]


def _check_unused(content: Content, data: Dataset, source: str, is_chosen: bool) -> None:
    used = {column.name for column in (*content.parts, content.answers) if column}
    has_lettered = {"A", "B", "C"} <= set(data.column_names)
    for name in (name for name in data.column_names if name not in used):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).casefold()
        if not (_PROBLEM_PART.fullmatch(words) or (has_lettered and name in ("A", "B", "C"))):
            continue
        for row, (cell, problem) in enumerate(zip(data[name][:], content.problems.cells, strict=True)):
            # Ready-made messages are finished prompts, and a bare number is no passage.
            if isinstance(cell, str | list | dict) and _is_text(problem) and not _is_within(cell, problem):
                if not is_chosen:
                    raise _left_out(source, name, row, content.problems.name)
                logger.warning("%s: column %r looks like part of the problem, and is left out.", source, name)
                break


def _left_out(source: str, name: str, row: int, problem: str) -> InputError:
    return InputError(
        f"{source}, row {row + 1}: column {name!r} looks like part of the problem, and the prompt would lack it. To "
        f"add it, give a prompt template that holds {{{name}}} and {{problem}}. To leave it out, set problem_column "
        f"to {problem!r}."
    )


def _is_text(problem: object) -> bool:
    return isinstance(problem, str) and not is_blank(problem)


def _is_within(cell: object, problem: str) -> bool:
    """Whether the problem already holds every word of the cell."""
    if isinstance(cell, list | dict):
        return all(_is_within(item, problem) for item in (cell.values() if isinstance(cell, dict) else cell))
    return is_blank(cell) or set(re.findall(r"\w+", str(cell))) <= set(re.findall(r"\w+", problem))
