"""Decide whether an answer is the gold one. The mathematics is math-verify's. This can stall: run it in a worker."""

import functools
import re
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from math_verify import verify
from math_verify.grader import should_treat_as_complex

from trl_zvp.grading.notation import as_words, is_product, is_set_as_text, normalise, readings, spelling, stated_value

# math-verify's own removal of units takes the variable off "5t".
_NORMALISATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
# Relative bounds on top of math-verify's absolute ones, which round to six decimals and take under 1e-15 for 0.
_DIGITS, _EXACT_TOLERANCE, _DECIMAL_TOLERANCE = 120, 1e-100, 1e-4
_RATIONAL = re.compile(r"(-?)(?:([0-9]+)|\\frac\{([0-9]+)\}\{([1-9][0-9]*)\})")
_BASE = re.compile(r"[\dA-F]+_\{?(\d+)\}?")


def is_equivalent(gold: str, parts: list[str]) -> bool:
    """Whether the parts of an answer, taken together, are the gold answer."""
    wanted, *given = (normalise(text) for text in [gold, *parts])
    as_text = any(map(is_set_as_text, [gold, *parts]))
    if len(given) > 1:
        if all(_same(wanted, part, as_text) for part in given):  # one answer, written in several ways
            return True
        given = [readings(part)[0] for part in given]
    return _same(wanted, ", ".join(given), as_text)


def _same(gold: str, answer: str, as_text: bool) -> bool:
    if not answer:
        return False
    if spelling(gold) == spelling(answer):
        return True
    words, others = as_words(gold), as_words(answer)
    if words and others and (words == others or as_text or not is_product(gold)):
        return words == others
    if (base := _BASE.fullmatch(gold)) and (other := _BASE.fullmatch(answer)) and base[1] != other[1]:
        return False  # the parser drops a number's base
    answer = stated_value(answer)
    pairs = [(gold, answer)]
    if gold.endswith(r"\%") != answer.endswith(r"\%"):  # "how many percent?" is answered with and without the sign
        pairs.append((gold.removesuffix(r"\%"), answer.removesuffix(r"\%")))
    return any(_same_value(_parse(g), _parse(a)) for x, y in pairs for g in readings(x) for a in readings(y))


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    """All of `text` as a SymPy object, or `None`.

    `math_verify.parse` would search the text for a fragment that parses, and hand plain ones to SymPy's `eval`.
    """
    if plain := _RATIONAL.fullmatch(text):  # most answers, and the parser takes milliseconds over each
        return sympy.Rational(int(plain[1] + (plain[2] or plain[3])), int(plain[4] or 1))
    text = normalize_latex(text, _NORMALISATION)
    try:
        return latex2sympy(text, is_real=not should_treat_as_complex(text), normalization_config=None)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # the parser raises plain Exception for bad syntax
        return None


def _same_value(gold: Any, answer: Any) -> bool:
    if gold is None or answer is None:
        return False
    try:
        if gold == answer:
            return True
        if _numerically_apart(gold, answer):
            return False
        verified = verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True)
        return verified or _same_decimal(gold, answer) or _same_equation(gold, answer)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # SymPy can't compare the two
        return False


def _same_equation(gold: Any, answer: Any) -> bool:
    """One equation as a multiple of the other. math-verify solves both, and misses this when they aren't linear."""
    if not (isinstance(gold, sympy.Eq) and isinstance(answer, sympy.Eq) and len(gold.free_symbols) > 1):
        return False
    factor = sympy.cancel(((gold.lhs - gold.rhs) / (answer.lhs - answer.rhs)).doit())
    return bool(factor.is_number and factor.is_nonzero)


def _numbers(value: Any) -> list[Any] | None:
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


def _numerically_apart(gold: Any, answer: Any) -> bool:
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


def _evaluate(number: Any) -> Any:
    try:
        return number.evalf(_DIGITS, strict=True, maxn=4 * _DIGITS)
    except sympy.PrecisionExhausted:  # its terms cancel
        return sympy.S.Zero


def _same_decimal(gold: Any, answer: Any) -> bool:
    """Decimals that math-verify tells apart by binary noise alone, such as 6.1 x 10^23 and 0.61 x 10^24."""
    if not all(isinstance(v, sympy.Expr) and v.is_number for v in (gold, answer)):
        return False
    return (gold.has(sympy.Float) or answer.has(sympy.Float)) and _close(
        gold.doit().evalf(), answer.doit().evalf(), 1e-14
    )


def _close(a: Any, b: Any, tolerance: float) -> bool:
    return bool(a.is_finite and b.is_finite and abs(a - b) <= tolerance * max(abs(a), abs(b)))
