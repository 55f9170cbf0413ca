"""`load_problems`: from any supported source to the `prompt` and `solution` that a trainer takes."""

import os
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from datasets import Dataset

from trl_zvp.data.answers import refuse_decimal_commas, report_unreadable, solutions_of
from trl_zvp.data.columns import RESERVED, Column, is_blank
from trl_zvp.data.conversations import Messages, rendered_text
from trl_zvp.data.escapes import mend_damage, refuse_damage
from trl_zvp.data.fields import cell_text, check_fields, field_columns, nothing_to_fill, report_blanks
from trl_zvp.data.files import OpenedSource
from trl_zvp.data.images import has_images, with_images
from trl_zvp.data.layouts import Content, read_content, read_placed_content
from trl_zvp.data.overlap import held_out_rows, parse_split, problem_keys
from trl_zvp.data.sources import ORIGINAL_DAPO, hub_source, open_source
from trl_zvp.data.storage import side_by_side, to_dataset
from trl_zvp.data.templates import WHOLE_PROBLEM, Template, is_built_in, make_prompt, resolve_template, template_fields
from trl_zvp.errors import InputError, require_choice, require_count
from trl_zvp.grading.extract import gold_answer

_IMAGE_MARK = "<image>"  # verl's data says so where an image goes, and TRL puts in the model's own token


@dataclass
class Problems:
    """Problems that are read and checked, but not yet prompts."""

    rows: list[int]  # their places in the source
    problems: list[Any]
    solutions: list[Any] | None  # text, unless `math_answers` is off
    extras: Dataset  # with the problem's own column, from which `infer_template` works
    split: str | None = None  # the one that was read; `None` for a file
    answer_column: str | None = None  # the source's, which no template may put into a prompt
    has_problems: bool = True  # if not, `problems` holds the text of the columns that the template named
    is_rendered: bool = False  # whether a chat template has already made `problems` into text
    keys: set[str] = field(default_factory=set)  # from `problem_keys`, also of those that `max_problems` left out
    left_out: int = 0  # how many rows were among `without`

    @property
    def has_images(self) -> bool:
        return has_images(self.extras)

    def prompts(self, template: Template) -> list[str | Messages]:
        """One prompt for each problem."""
        template = resolve_template(template)
        if self.is_rendered and is_built_in(template):
            return list(self.problems)
        if self.is_rendered and not isinstance(template, str):
            raise InputError(
                "The problems are chats that a chat template has already rendered, so they can't go into a message. "
                "Remove the system prompt, and set the prompt template to 'raw'."
            )
        fields = template_fields(template)
        # The template knows the columns by the source's names.
        names = {"prompt" if name == "original_prompt" else name: name for name in self.extras.column_names}
        columns = field_columns(fields, list(names), self.answer_column)
        check_fields(fields, columns, list(names), self.has_problems)
        texts = {field: [cell_text(cell) for cell in self.extras[names[name]][:]] for field, name in columns.items()}
        report_blanks(texts, self.rows)
        prompts = [
            make_prompt(problem, template, {field: cells[index] for field, cells in texts.items()})
            for index, problem in enumerate(self.problems)
        ]
        if len(set(map(type, prompts))) > 1:
            raise InputError("Some problems are text and others are messages. Set the prompt template to 'user'.")
        return prompts

    def with_template(self, template: Template) -> Dataset:
        """The data set for a trainer."""
        columns: dict[str, list[Any]] = {"prompt": self.prompts(template)}
        if self.solutions is not None:
            columns["solution"] = self.solutions
        return side_by_side(to_dataset(columns), self.extras)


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
    damaged_latex: str | None = None,
    options_count_from: int | None = None,
) -> Dataset:
    """Read problems, and return them with the columns `prompt` and `solution` (the final answer, as text).

    Other columns are kept, and so reach reward functions. Raises `InputError` for a source that it can't read.

    Args:
        source: A JSONL, JSON, CSV, TSV or Parquet file, a saved data set, a Hub id, a short name, or a `Dataset`.
        template: `"chat"`, `"base"`, `"raw"`, `"user"`, or your own text or list of messages, with `{problem}` or
            the names of columns in braces.
        split: Of a saved or Hub data set. Unset: `"train"`, or its only one. `"held_out:100"` gives the problems
            that a recipe with `held_out_problems: 100` holds out.
        config_name: Of a Hub data set.
        problem_column: Use this column alone. Unset: the whole problem, from the columns of a known layout.
        answer_column: Unset: a final answer if there is one, else a worked solution. `a.b` names a nested field.
        max_problems: Keep a random subset of this size, in its original order.
        seed: Of that subset.
        deduplicate: Keep the first of rows with the same problem and answer. Unset: only for the original DAPO set.
        math_answers: `False` for other tasks: answers are then optional, and text, lists and objects stay as
            written.
        damaged_latex: `"mend"` or `"keep"` LaTeX whose backslash was read as an escape. Unset: that is an error.
        options_count_from: 0 or 1, where an answer is the place of the right option. Unset: the data must show it.
    """
    return read_problems(
        source,
        template=resolve_template(template),
        split=split,
        config_name=config_name,
        problem_column=problem_column,
        answer_column=answer_column,
        max_problems=max_problems,
        seed=seed,
        deduplicate=deduplicate,
        math_answers=math_answers,
        damaged_latex=damaged_latex,
        options_count_from=options_count_from,
    ).with_template(template)


@dataclass
class _Reading:
    """The arguments of `load_problems`, and those that only the commands give."""

    template: Template | None = None  # the columns that it names count as used; without `{problem}` none is looked for
    split: str | None = None
    config_name: str | None = None
    problem_column: str | None = None
    answer_column: str | None = None
    max_problems: int | None = None
    seed: int = 0
    deduplicate: bool | None = None
    math_answers: bool = True
    damaged_latex: str | None = None
    options_count_from: int | None = None
    default_splits: Sequence[str] = ("train",)  # the first that the source has is read, or its only one
    without: Collection[str] = ()  # the keys of the problems to leave out
    whole_rows: bool = False  # as for `problem_keys`
    recipe_version: int | None = None  # 1 takes ambiguous data as it stands, and a rendered chat for any other problem

    def __post_init__(self) -> None:
        require_choice("damaged_latex", self.damaged_latex, (None, "mend", "keep"))
        require_choice("options_count_from", self.options_count_from, (None, 0, 1))
        if self.max_problems is not None:
            require_count("max_problems", self.max_problems)
        if self.recipe_version == 1:
            self.damaged_latex, self.options_count_from = self.damaged_latex or "keep", self.options_count_from or 0
        self.own_split, self.held_out = parse_split(self.split)
        self.fields = ["problem"]
        if self.template is not None and self.template != "auto":
            self.fields = template_fields(resolve_template(self.template))
        self.has_problems = "problem" in self.fields or bool(self.problem_column)


def read_problems(source: str | os.PathLike[str] | Dataset, **options: Any) -> Problems:
    """`load_problems` up to the template, which may depend on a model that isn't loaded yet. See `_Reading`."""
    how = _Reading(**options)
    name, opened = _open(source, how)
    data = with_images(opened.data, name)
    damaged_latex = how.damaged_latex or (hub_source(name) and "mend")  # we know that those sets are LaTeX
    if damaged_latex == "mend":
        data = mend_damage(data, name)
    content, placed = _content(data, name, how)
    if damaged_latex is None:
        refuse_damage(name, [*content.parts, *filter(None, [content.answers])])
    problems, solutions = content.problems.cells, solutions_of(content, how.math_answers)

    asked = [problems, *(column.cells for column in sorted(placed, key=lambda column: column.name))]
    rows, keys = _distinct_rows(data, name, _filled_rows(data, name, *content.problems), asked, solutions, how)
    rows, left_out = _without(name, rows, keys, how.without)
    all_keys = {keys[row] for row in rows}
    if how.max_problems is not None and how.max_problems < len(rows):
        rows = sorted(random.Random(how.seed).sample(rows, how.max_problems))
    if how.math_answers and content.answers and solutions:
        if opened.separator == ";":
            refuse_decimal_commas(name, content.answers)
        where = f"{name}, column {content.answers.name!r}"
        report_unreadable(where, {row: solutions[row] for row in rows}, data.column_names)

    extras = _keep(data.remove_columns(["solution"] if _is_copied(content, solutions) else []), rows)
    rendered = _rendered(name, problems, rows) if how.has_problems and how.recipe_version != 1 else {}
    kept = [rendered[row] if rendered else _tidy(problems[row], has_images(data)) for row in rows]
    is_joined = content.problems.name not in data.column_names or problems != content.parts[0].cells
    if how.has_problems and (is_joined or has_images(data)):
        extras = side_by_side(_make_room(extras, WHOLE_PROBLEM), to_dataset({WHOLE_PROBLEM: kept}))
    return Problems(
        rows,
        kept,
        solutions and [solutions[row] for row in rows],
        extras,
        split=how.split if how.held_out else opened.split,
        answer_column=content.answers.name if content.answers else None,
        has_problems=how.has_problems,
        is_rendered=bool(rendered),
        keys=all_keys,
        left_out=left_out,
    )


def _open(source: str | os.PathLike[str] | Dataset, how: _Reading) -> tuple[str, OpenedSource]:
    """What messages call the source, and its rows."""
    if isinstance(source, Dataset):
        name, opened = "The data set", OpenedSource(source.with_format(None))
    elif isinstance(source, str | os.PathLike):
        name, wanted = os.fspath(source), [] if "problem" in how.fields else how.fields
        wanted = [how.problem_column] if how.problem_column else wanted
        splits = ["train"] if how.held_out else how.default_splits
        opened = open_source(name, how.own_split, splits, how.config_name, wanted)
    else:
        raise InputError(f"Give a file, a name or a datasets.Dataset, not a {type(source).__name__}.")
    if not len(opened.data):
        raise InputError(f"{name} has no rows. Columns found: {opened.data.column_names}.")
    return name, opened


def _content(data: Dataset, source: str, how: _Reading) -> tuple[Content, list[Column]]:
    """With the columns that the template places in the prompt itself."""
    columns = field_columns(how.fields, data.column_names, how.answer_column)
    placed = [Column(column, data[column][:]) for column in dict.fromkeys(columns.values())]
    if how.has_problems:
        named = how.problem_column, how.answer_column
        return read_content(data, source, *named, how.math_answers, placed, how.options_count_from), placed
    if not placed:
        raise nothing_to_fill(how.fields, data.column_names)
    texts = ["\n\n".join(map(cell_text, cells)) for cells in zip(*(column.cells for column in placed), strict=True)]
    return read_placed_content(data, source, how.answer_column, how.math_answers, placed, texts), placed


def _distinct_rows(
    data: Dataset,
    source: str,
    rows: list[int],
    asked: list[list[object]],
    solutions: list[object] | None,
    how: _Reading,
) -> tuple[list[int], list[str]]:
    """The rows that are left once problems are held out and repeats are dropped, and the key of every row."""
    keys = problem_keys(data, asked=asked)
    if how.held_out:
        rows = held_out_rows(source, {row: keys[row] for row in rows}, how.held_out)
    is_original_dapo = (hub_source(source) or [source])[0] == ORIGINAL_DAPO
    if how.deduplicate or (how.deduplicate is None and is_original_dapo):
        compared: list[Sequence[object]] = [keys, *asked, *([solutions] if solutions else [])]
        firsts = {tuple(str(cells[row]) for cells in compared): row for row in reversed(rows)}
        rows = sorted(firsts.values())
    return rows, problem_keys(data, whole_rows=True) if how.whole_rows else keys


def _without(source: str, rows: list[int], keys: list[str], unwanted: Collection[str]) -> tuple[list[int], int]:
    """The rows whose keys are wanted, and the number of the others."""
    kept = [row for row in rows if keys[row] not in unwanted]
    if not kept:
        raise InputError(
            f"Every problem in {source} is also held out, so none is left to train on. To split one file, set "
            "held_out_problems in place of the held-out data. To score on what is trained, set train_on_held_out."
        )
    return kept, len(rows) - len(kept)


def _rendered(source: str, problems: list[str | Messages], rows: list[int]) -> dict[int, str]:
    """The problems' texts by row, if they are chats that are already rendered."""
    texts = {row: text for row in rows if (text := rendered_text(problems[row]))}
    if texts and len(texts) < len(rows):
        plain = next(row for row in rows if row not in texts)
        raise InputError(
            f"{source}: row {min(texts) + 1} is a chat that a chat template has already rendered, and row {plain + 1} "
            "is not. Write all problems in one of the two ways."
        )
    return texts


def _tidy(problem: str | Messages, has_images: bool) -> str | Messages:
    if isinstance(problem, str):
        return (problem.replace(_IMAGE_MARK, "") if has_images else problem).strip()
    if not has_images:
        return problem
    return [m | {"content": _tidy(m["content"], True)} if isinstance(m["content"], str) else m for m in problem]


def _is_copied(content: Content, solutions: list[object] | None) -> bool:
    """Whether the source's own `solution` holds final answers as text, so that the new one makes it needless."""
    name, cells = content.answers or ("", [])
    return name == "solution" and solutions == cells == [gold_answer(cell) for cell in cells]


def _keep(data: Dataset, rows: list[int]) -> Dataset:
    for name in RESERVED:
        data = _make_room(data, name)
    if len(rows) == len(data):
        return data
    kept = data.with_format("arrow")[:].filter(np.isin(np.arange(len(data)), rows))  # `select` draws a progress bar
    return Dataset(kept, info=data.info.copy())


def _make_room(data: Dataset, name: str) -> Dataset:
    if name not in data.column_names:
        return data
    return _make_room(data, f"original_{name}").rename_column(name, f"original_{name}")


def _filled_rows(data: Dataset, name: str, column: str, problems: list[object]) -> list[int]:
    """The rows that aren't empty throughout. Each must have a problem."""
    rows = []
    for row, problem in enumerate(problems):
        if is_blank(problem) and all(map(is_blank, data[row].values())):
            continue
        is_messages = isinstance(problem, list) and all(isinstance(m, dict) and "content" in m for m in problem)
        if is_blank(problem) or not (isinstance(problem, str) or is_messages):
            fault = "is empty" if is_blank(problem) else f"holds {str(problem)[:40]}, not text or chat messages"
            raise InputError(f"{name}, row {row + 1}: column {column!r} {fault}. Columns found: {data.column_names}.")
        if isinstance(problem, str) and problem.strip() == column:
            raise InputError(f"{name}, row {row + 1}: the header is repeated. Columns found: {data.column_names}.")
        rows.append(row)
    if not rows:
        raise InputError(f"{name} has no rows. Columns found: {data.column_names}.")
    return rows
