"""Multiple choice: letter the options, add them to the question, and give the answer as a letter."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from trl_zvp.data.columns import Column, is_blank
from trl_zvp.errors import InputError
from trl_zvp.grading.extract import gold_answer

# Without it, a model that boxes the right option's text would be graded wrong.
_REQUEST = "Answer with the letter of the right option."
_LABEL = r"\(?{}\s*[).:]\s*"


class Options(NamedTuple):
    texts: list[str]
    labels: list[str]  # the data's own, which its answers use


_Reading = Callable[[str, Options], list[int]]  # from an answer to the places of the options that it names


def read_options(cell: object) -> Options | None:
    """The options in a list, an object or MathQA's `a ) 1 , b ) 2`. `None` for anything else."""
    labels = None
    if isinstance(cell, str):
        cell = _parse(cell.strip())
    if isinstance(cell, list) and all(isinstance(item, dict) and {"text", "label"} <= item.keys() for item in cell):
        cell = {field: [item[field] for item in cell] for field in ("text", "label")}
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        cell, labels = cell["text"], cell.get("label")
    elif isinstance(cell, dict) and all(len(str(label)) == 1 for label in cell):
        labels = sorted(label for label in cell if not is_blank(cell[label]))
        cell = [cell[label] for label in labels]
    if not isinstance(cell, list) or not 2 <= len(cell) <= len(LETTERS):
        return None
    if not all(isinstance(item, str | int | float) for item in cell):
        return None
    texts = [str(item).strip() for item in cell]
    prefixes = [re.match(_LABEL.format(letter), text, re.I) for letter, text in zip(LETTERS, texts, strict=False)]
    if all(prefixes):
        texts = [text[prefix.end() :] for text, prefix in zip(texts, prefixes, strict=True) if prefix]
    return Options(texts, [str(label).upper() for label in labels or LETTERS[: len(texts)]])


def _parse(text: str) -> Any:
    if text.startswith(("[", "{")):  # a list or an object in a table's cell
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(text)
    parts = re.split(r"(?:^|[\s,;]+)\(?([a-jA-J])\s?\)\s*", text)
    in_order = not parts[0] and LETTERS.startswith("".join(parts[1::2]).upper())
    return parts[2::2] if in_order else None


def with_options(question: str, options: Options) -> str:
    """The question and its options, unless it lists them already."""
    pairs = list(zip(LETTERS, options.texts, strict=False))
    if all(
        text in question and re.search(rf"\b{letter}\W{{1,4}}{re.escape(text)}", question) for letter, text in pairs
    ):
        return question
    return "\n".join([question.strip(), "", *(f"({letter}) {text}" for letter, text in pairs), "", _REQUEST])


def _by_label(answer: str, options: Options) -> list[int]:
    label = re.fullmatch(r"\(?(\w)(?:\s*[).:]\s*(.*))?", answer, re.S)
    if not label or label[1].upper() not in options.labels:
        return []
    place = options.labels.index(label[1].upper())
    return [place] if label[2] in (None, "", options.texts[place]) else []


def _by_labels(answer: str, options: Options) -> list[int]:
    labels = re.sub(r"[\s,]", "", answer)
    return [options.labels.index(label) for label in labels] if set(labels) <= set(options.labels) else []


def _by_index(answer: str, options: Options, first: int) -> list[int]:
    return [place for place in range(len(options.texts)) if answer.removesuffix(".0") == str(first + place)]


def _by_text(answer: str, options: Options) -> list[int]:
    texts = [text.removesuffix(".0") for text in options.texts]
    return [texts.index(answer.removesuffix(".0"))] if answer.removesuffix(".0") in texts else []


def _letters(cell: object, options: Options, reading: _Reading) -> str:
    places = [reading(gold_answer(part), options) for part in (cell if isinstance(cell, list) else [cell])]
    return ", ".join(LETTERS[place] for part in places for place in part) if all(places) else ""


def answer_letters(
    source: str,
    keys: Sequence[Column],
    options: dict[int, Options],
    count_from: int | None,
    listed_in: str,
    by_label_only: bool,
) -> tuple[Column, dict[int, str]] | None:
    """The first of `keys` that names an option in every row that has some, and each row's letter.

    A whole column is read in one way, since a lone `2` may be a label, a place or an option's text.
    """
    by_index = partial(_by_index, first=count_from or 0)
    readings: list[_Reading] = [_by_label] if by_label_only else [_by_label, by_index, _by_text, _by_labels]
    for key in keys:
        rows = [row for row in options if not is_blank(key.cells[row])]
        fits = [r for r in readings if rows and all(_letters(key.cells[row], options[row], r) for row in rows)]
        if not fits:
            continue
        letters = {row: _letters(key.cells[row], options[row], fits[0]) for row in rows}
        is_like_mmlu = listed_in == "choices" and type(key.cells[rows[0]]) is int
        is_index = re.search("(?i)index|idx", key.name)
        if fits[0] is by_index and count_from is None and not is_like_mmlu:
            _refuse_doubtful_places(source, key, options, letters, could_be_text=_by_text in fits and not is_index)
        return key, letters
    if by_label_only:
        return None
    for key in keys:
        if rows := [row for row in options if not is_blank(key.cells[row])]:
            misses = ([r for r in rows if not _letters(key.cells[r], options[r], way)] for way in readings)
            row = min(misses, key=len)[0]
            raise InputError(
                f"{source}, row {row + 1}: the answer {str(key.cells[row])[:40]!r} in column {key.name!r} is none of "
                f"the options {options[row].texts}. Give every answer as a letter, as the option's text, or as a place "
                f"counted from {count_from or 0} (see options_count_from). To leave the options out, name the question "
                "with problem_column."
            )
    return None


def _refuse_doubtful_places(
    source: str, key: Column, options: dict[int, Options], letters: dict[int, str], could_be_text: bool
) -> None:
    for row, letter in letters.items():
        if could_be_text and letter != _letters(key.cells[row], options[row], _by_text):
            raise InputError(
                f"{source}, row {row + 1}: the answer {key.cells[row]!r} in column {key.name!r} could be a place among "
                f"the options {options[row].texts} or one of them. Give the answers as letters. If they are places, "
                "set options_count_from to 0 or 1."
            )
    if "A" not in letters.values():
        raise InputError(
            f"{source}: column {key.name!r} gives the right option's place, and no row shows whether that counts from "
            "0 or from 1. Set options_count_from to 0 or 1, or give the answers as letters."
        )
