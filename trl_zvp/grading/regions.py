"""Read inequalities in one unknown, joined by "and" or "or", as the set of numbers that they describe."""

import re
from typing import Any, NamedTuple

import sympy

from trl_zvp.grading.latex import AND, OR, items, rewriter
from trl_zvp.grading.towers import parse_masked, stand_ins

INEQUALITY = re.compile(r"[<>]|\\[lgn]e(?![a-z])")
_GREATER = re.compile(r"(>|\\ge(?![a-z]))")

# {x | 1 < x < 3} is its condition. Over any set but the reals it is not, and stays as it is.
without_set_builder = rewriter(
    [
        (
            r"\\\{ ?([a-zA-Z]) ?(?:\\in ?(?:\\mathbb ?\{?R\}?|R) ?)?(?:[|:]|\\text\{ ?such that ?\})"
            r"((?:(?!\\\}).)*?\1(?:(?!\\\}).)*?)"
            r"(?:,.? ?\1 ?\\in ?(?:\\mathbb ?\{?R\}?|R) ?)?\\\}( ?\\cup ?(?=\\\{.*[|:]))?",
            lambda m: m[2] + (f",{OR} " if m[3] else ""),
        )
    ]
)


class Region(NamedTuple):
    """A set of real numbers, with the name of its unknown if it has one."""

    unknown: str | None
    numbers: Any


def ascending(text: str) -> str:
    """`7 > a > 1` as `1 < a < 7`. math-verify compares chains link by link."""
    parts = []
    for item in items(text):
        pieces = _GREATER.split(item)
        if len(pieces) > 3 and not re.search(r"[<=]|\\[ln]e(?![a-z])", item):
            pieces[1::2] = ["<" if sign == ">" else r"\le " for sign in pieces[1::2]]
            item = "".join(reversed(pieces))
        parts.append(item)
    return ", ".join(parts)


def as_region(joined: str) -> Region | None:
    """The set that the text describes, or `None` if it isn't made of plain bounds on one unknown."""
    alternatives: list[Any] = []
    unknowns = set()
    for item in items(joined):
        part = _bounds(parse_masked(item.lstrip(f"{AND}{OR} ")))
        if part is None:
            return None
        unknowns.add(part.unknown)
        both = sympy.Intersection(alternatives[-1], part.numbers) if alternatives else sympy.EmptySet
        # A bare comma means "and", unless no number would meet both.
        if item.startswith(AND) or (not item.startswith(OR) and not both.is_empty):
            alternatives[-1:] = [both]
        else:
            alternatives.append(part.numbers)
    if len(unknowns) > 1 or (None in unknowns and len(items(joined)) > 1):
        return None
    return Region(unknowns.pop(), sympy.Union(*alternatives))


def _bounds(value: sympy.Basic) -> Region | None:
    if not isinstance(value, sympy.Basic) or stand_ins(value):
        return None
    if isinstance(value, sympy.Set):
        is_plain = not value.free_symbols and not isinstance(value, sympy.FiniteSet)
        return Region(None, value.doit()) if is_plain else None
    if len(value.free_symbols) != 1:
        return None
    (unknown,) = value.free_symbols
    if isinstance(value, sympy.Eq) and value.lhs == unknown and isinstance(value.rhs, sympy.Set):
        return Region(str(unknown), value.rhs.doit())
    links = value.args if isinstance(value, sympy.And) else [value]
    if not all(link.is_Relational and unknown in link.args for link in links):
        return None
    return Region(
        str(unknown), sympy.Intersection(*(link.func(*(a.doit() for a in link.args)).as_set() for link in links))
    )
