"""Answers that say one thing in a longer or shorter form: choices, named values, plus-minus signs and ratios."""

import itertools
import re
from typing import NamedTuple

from trl_zvp.grading.latex import BRACED, BRACKETED, NUMBER, items, without_fonts
from trl_zvp.grading.units import MEANINGFUL

_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-J]) ?\)[.:]?|([A-J]) ?(?:\)|[.:](?= |$)|$|(?= \(.*\)$)))(.*)")
_CHOICE_LAST = re.compile(r"(.*\S) \((?:(?i:option|choice) )?([A-J])\)")
_ANOTHER_CHOICE = re.compile(r"(?<![\w\\])[A-J](?: ?[).:,]|$)|^[,;/&+*^]")
_SUBSCRIPT = rf"_ ?(?:{BRACED}|\\[a-zA-Z]+(?:{BRACED})?|\w)"
_NAME = re.compile(rf"(?:{_SUBSCRIPT}|(?<=[\w}}']){BRACKETED}|\^\{{?\*\}}?|[^\W\d_]|[\\{{}}|' ])++")
_NOT_IN_A_NAME = re.compile(r"\\(?:frac|sqrt|cdot|times|div|pm|in|not)(?![a-z])")
_VARIABLE = re.compile(rf"(?:[A-Za-z]|\\(?!pi)[a-z]+|\\angle ?[A-Z]+)(?:{_SUBSCRIPT})?")
_SIGN = re.compile(r"\\(pm|mp)(?![a-z])")
_MOST_SIGNS = 3
RELATION = re.compile(r"[<>=]|\\(?:[lgn]e|in|notin)(?![a-z])")


class Choice(NamedTuple):
    """An option of a multiple-choice problem."""

    letter: str
    value: str  # empty where the letter stands alone


def as_choice(text: str) -> Choice | None:
    """`(C) 24` as its letter and its value. Several options are a hedge or a list, and no choice."""
    if not re.search("[A-J]", text):
        return None
    plain = without_fonts(text)
    if first := _CHOICE.fullmatch(plain):
        letter, value = first[1] or first[2], first[3].strip()
    elif last := _CHOICE_LAST.fullmatch(plain):
        letter, value = last[2], last[1]
    else:
        return None
    return None if _ANOTHER_CHOICE.search(value) or MEANINGFUL.search(value) else Choice(letter, value)


def as_named(text: str) -> tuple[str, str] | None:
    """`S_{\\max} = 40` as its name, in one spelling, and its value."""
    name, _, value = (part.strip() for part in text.partition("="))
    if not value or RELATION.search(value) or not _NAME.fullmatch(name):
        return None
    if RELATION.search(name) or _NOT_IN_A_NAME.search(name) or MEANINGFUL.search(name):
        return None
    return re.sub(r"[\\{} ]", "", without_fonts(name)).casefold(), value


def expand_equal_names(text: str) -> str:
    """`p = q = 5` as `p = 5, q = 5`. math-verify would drop `q`."""
    if text.count("=") < 2:
        return text
    expanded = []
    for item in items(text):
        *names, value = (part.strip() for part in item.split("="))
        shared = len(names) > 1 and all(map(_VARIABLE.fullmatch, names))
        expanded += [f"{name}={value}" for name in names] if shared else [item]
    return ", ".join(expanded)


def expand_signs(text: str) -> str:
    """Each part with a plus-minus sign as the list of its values. Signs are independent, unless one is minus-plus."""
    if not _SIGN.search(text):
        return text
    if text.startswith(r"\{") and text.endswith(r"\}") and text.count(r"\{") == 1:
        return rf"\{{{expand_signs(text[2:-2])}\}}"
    expanded = []
    for item in items(text):
        pieces = _SIGN.split(item)
        signs = pieces[1::2]
        if len(signs) > _MOST_SIGNS:
            return text
        tied = [tuple(pair[sign == "mp"] for sign in signs) for pair in ("+-", "-+")]
        for chosen in tied if "mp" in signs else itertools.product("+-", repeat=len(signs)):
            pieces[1::2] = chosen
            expanded.append(re.sub(r"(^|[(\[{,=])\s*\+", r"\1", "".join(pieces)))
    return ", ".join(expanded)


def expand_ratio(text: str) -> str:
    """`2:4:6` as its terms over the first. math-verify would divide them all, and find it equal to `2:6:4`."""
    if text.count(":") < 2 or "," in text or "=" in text:
        return text
    first, *others = (term.strip() for term in text.split(":"))
    if not re.fullmatch(NUMBER, first) or float(first):
        return "(1, " + ", ".join(rf"\frac{{{term}}}{{{first}}}" for term in others) + ")"
    return f"({', '.join([first, *others])})"
