"""Decide whether two pieces of LaTeX have one value. The mathematics is math-verify's."""

import math
import re
from typing import Any

import sympy
from math_verify import verify

from trl_zvp.grading.parse import parse
from trl_zvp.grading.towers import is_worth_computing, parse_masked, stand_ins

# Relative bounds on top of math-verify's absolute ones, which round to six decimals and take under 1e-15 for 0.
_DIGITS, _EXACT_TOLERANCE, _DECIMAL_TOLERANCE = 120, 1e-100, 1e-4
_ROUNDING_TOLERANCE = 0.02  # of 1/3 = 0.33
_OTHER_EQUALITY = re.compile(r"\\equiv|\d_")  # a congruence, or numbers in other bases


def same_value(gold: str, answer: str) -> bool:
    """Whether two normalised texts are equal as mathematics."""
    ours, theirs = parse_masked(gold), parse_masked(answer)
    if ours is None or theirs is None:
        return False
    if not _OTHER_EQUALITY.search(answer) and any(map(_is_false, theirs.atoms(sympy.Eq) - ours.atoms(sympy.Eq))):
        return False  # math-verify would take 3 = 4 for its right side
    if not (stand_ins(ours) or stand_ins(theirs)):
        return same_object(ours, theirs)
    if stand_ins(ours) != stand_ins(theirs):
        return is_worth_computing(ours, theirs) and same_object(parse(gold), parse(answer))
    if all(isinstance(value, sympy.Expr) and not value.free_symbols for value in (ours, theirs)):
        return bool(sympy.expand((ours - theirs).doit()) == 0)  # no tolerance, as a stand-in may be tiny
    return same_object(ours, theirs)


def same_object(gold: sympy.Basic, answer: sympy.Basic) -> bool:
    """Whether two parsed values are equal."""
    if gold is None or answer is None:
        return False
    if gold.has(sympy.zoo, sympy.nan) or answer.has(sympy.zoo, sympy.nan):  # all divisions by 0 parse alike
        return False
    if gold == answer:
        return True
    if _numerically_apart(gold, answer):
        return False
    if any(isinstance(value, sympy.Symbol) for value in (gold, answer)) and gold.doit() == answer.doit():
        return True  # math-verify compares a lone symbol by its name only
    verified = verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True)
    return verified or _same_decimal(gold, answer) or _same_equation(gold, answer)


def _is_false(equation: sympy.Eq) -> bool:
    """Whether it sets two different numbers equal. The right one may have lost its sign for percent or degrees."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in equation.args):
        return False
    left, right = (_evaluate(side.doit()) for side in equation.args)
    tolerance = _ROUNDING_TOLERANCE if equation.has(sympy.Float) else 1e-12
    return left != right and not any(_close(left * scale, right, tolerance) for scale in (1, 100, 180 / math.pi))


def _same_equation(gold: sympy.Basic, answer: sympy.Basic) -> bool:
    """One equation as a multiple of the other. math-verify solves both, and misses this when they aren't linear."""
    if not (isinstance(gold, sympy.Eq) and isinstance(answer, sympy.Eq) and len(gold.free_symbols) > 1):
        return False
    factor = sympy.cancel(((gold.lhs - gold.rhs) / (answer.lhs - answer.rhs)).doit())
    return bool(factor.is_number and factor.is_nonzero)


def _numbers(value: sympy.Basic) -> list[Any] | None:
    """The numbers in a value, or `None` if it has unknowns."""
    if isinstance(value, sympy.Eq):
        return _numbers(value.rhs)
    if isinstance(value, sympy.Interval):
        value = sympy.Tuple(value.start, value.end)
    if isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase | sympy.Union):
        parts = [_numbers(part) for part in (value if isinstance(value, sympy.MatrixBase) else value.args)]
        return None if None in parts else [number for part in parts for number in part or ()]
    is_percentage = isinstance(value, sympy.Expr) and value.has(sympy.UnevaluatedExpr)
    return [value] if isinstance(value, sympy.Expr) and value.is_number and not is_percentage else None


def _numerically_apart(gold: sympy.Basic, answer: sympy.Basic) -> bool:
    """Whether the numbers differ. math-verify takes tiny differences for none, and is slow to reject large ones."""
    sides = [value.lhs for value in (gold, answer) if isinstance(value, sympy.Eq)]
    if len(set(sides)) == 2 and not all(side.is_Symbol for side in sides):
        return False  # one equation is the other rearranged, so their right sides may differ
    ours, theirs = _numbers(gold), _numbers(answer)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    tolerance = _DECIMAL_TOLERANCE if any(n.has(sympy.Float) for n in ours + theirs) else _EXACT_TOLERANCE
    values, others = [_evaluate(n) for n in ours], [_evaluate(n) for n in theirs]
    # math-verify checks the order, where it matters.
    return not all(any(a == b or _close(a, b, tolerance) for b in others) for a in values)


def _evaluate(number: sympy.Basic) -> Any:
    try:
        return number.evalf(_DIGITS, strict=True, maxn=4 * _DIGITS)
    except sympy.PrecisionExhausted:  # its terms cancel
        return sympy.S.Zero


def _same_decimal(gold: sympy.Basic, answer: sympy.Basic) -> bool:
    """Decimals that math-verify tells apart by binary noise alone, such as 6.1 x 10^23 and 0.61 x 10^24."""
    if not all(isinstance(v, sympy.Expr) and v.is_number for v in (gold, answer)):
        return False
    return (gold.has(sympy.Float) or answer.has(sympy.Float)) and _close(
        gold.doit().evalf(), answer.doit().evalf(), 1e-14
    )


def _close(a: sympy.Basic, b: sympy.Basic, tolerance: float) -> bool:
    return bool(a.is_finite and b.is_finite and abs(a - b) <= tolerance * max(abs(a), abs(b)))
