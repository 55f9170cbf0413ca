"""Stand-ins for numbers too large to write out, such as power towers, so that comparing them computes nothing."""

import functools
import math
import re
from typing import Any

import sympy

from trl_zvp.grading.latex import BRACED, BRACKETED, NUMBER
from trl_zvp.grading.parse import parse

# Each takes an estimate of its digits, then what identifies it. SymPy knows nothing of it, and so can't evaluate it.
Huge = sympy.Function("Huge")
_MOST_DIGITS = 10_000
_COMPUTABLE_DIGITS = 10**6  # SymPy writes these out within the time limit
_ROUNDABLE_DIGITS = 10**100  # and gives the leading digits of these at once
_STEP = 64  # exponents are rounded down to a multiple, so that 2^(n+1) and 2 * 2^n get the same stand-in
_MAY_BE_HUGE = re.compile(r"[!^]|\\(?:exp|Gamma|binom)")
# The parser itself evaluates what it has to sort or to count with.
_EVALUATED = re.compile(r"[,;<>]|=.*=|\\(?:[lg]e|binom|Gamma)(?![a-z])|\\sqrt\[")
_POWER = re.compile(rf"(?<![\w.\\])(?:{NUMBER}|e|\\pi|{BRACKETED})(?: ?\^ ?(?:{BRACED}|\d+)| ?!)+")
_SMALL_POWER = re.compile(r"[^!^]{1,30}(?:\^\{?-?\w{1,2}\}?)|\d{1,3}!")


@functools.lru_cache(maxsize=1024)
def parse_masked(text: str) -> Any:
    """As `parse`, with a stand-in for each huge power or factorial."""
    if not _MAY_BE_HUGE.search(text):
        return parse(text)
    hidden: dict[str, Any] = {}

    def hide(power: re.Match[str]) -> str:
        if _SMALL_POWER.fullmatch(power[0]) or len(power[0]) == len(text):
            return power[0]
        value = parse_masked(power[0])
        if not stand_ins(value):
            return power[0]
        hidden[name := f"huge{len(hidden)}"] = value
        return rf"\variable{{{name}}}"

    value = _mask(parse(_POWER.sub(hide, text) if _EVALUATED.search(text) else text))
    if value is None or not hidden:
        return value
    return value.xreplace({symbol: hidden[symbol.name] for symbol in value.free_symbols if symbol.name in hidden})


def stand_ins(value: sympy.Basic) -> set[Any]:
    """The stand-ins in what `parse_masked` gave."""
    return value.atoms(Huge) if isinstance(value, sympy.Basic | sympy.MatrixBase) else set()


def is_worth_computing(gold: sympy.Basic, answer: sympy.Basic) -> bool:
    """Whether values with other stand-ins may yet be equal, like n! and n (n - 1)!, and SymPy can soon tell."""
    digits = max(huge.args[0] for huge in stand_ins(gold) | stand_ins(answer))
    computable, on_both_sides = bool(digits <= _COMPUTABLE_DIGITS), bool(stand_ins(gold) and stand_ins(answer))
    if computable == on_both_sides:
        return computable
    values = [value.rhs if isinstance(value, sympy.Eq) else value for value in (gold, answer)]
    if not all(isinstance(value, sympy.Expr) and not value.free_symbols for value in values):
        return False
    if any(value.has(sympy.UnevaluatedExpr) for value in values):  # math-verify compares a percentage exactly
        return False
    # A floor or a sine needs every digit of its argument.
    around = {f.func for value in values for f in value.atoms(sympy.Function) if f.has(Huge)} - {Huge, sympy.log}
    if around:
        return computable and around <= {sympy.Mod, sympy.floor, sympy.ceiling}
    return bool(digits <= _ROUNDABLE_DIGITS)


def _mask(value: sympy.Basic) -> Any:
    if isinstance(value, sympy.MatrixBase):
        return value.applyfunc(_mask)
    if not isinstance(value, sympy.Basic) or not value.args:
        return value
    arguments = [_mask(argument) for argument in value.args]
    stand_in = None
    if isinstance(value, sympy.Pow):
        stand_in = _mask_power(*arguments)
    elif isinstance(value, sympy.exp):
        stand_in = _mask_power(sympy.E, *arguments)
    elif isinstance(value, sympy.factorial | sympy.gamma | sympy.binomial):
        digits = 3 * min(map(_size, arguments))
        if digits > _MOST_DIGITS:
            stand_in = _huge(digits * 2, sympy.Function(f"huge_{value.func}")(*(a.doit() for a in arguments)))
    if stand_in is not None:
        return stand_in
    if all(new is old for new, old in zip(arguments, value.args, strict=True)):
        return value
    if isinstance(value, sympy.core.relational.Relational | sympy.Mod):
        return value.func(*arguments, evaluate=False)
    return value.func(*arguments)


def _mask_power(base: sympy.Basic, exponent: sympy.Basic) -> Any:
    """The stand-in for a power, or `None` if it needs none."""
    size = _size(exponent)
    if size <= 3 or not isinstance(base, sympy.Expr):
        return None
    base = base.doit()
    if base in (0, 1, -1, sympy.I):
        return None
    digits = size * (math.log10(max(abs(base.p), base.q)) if base.is_Rational else 1)
    if base.has(Huge):
        digits = math.inf if digits > _MOST_DIGITS else 0
    if digits <= _MOST_DIGITS:
        return None
    exponent = exponent.doit()
    if not (base.is_Rational and 0 < base.p < 10**9 and base.q < 10**9):
        return _huge(digits, base, exponent)
    factors = []
    for prime, times in sympy.factorrat(base).items():
        constant, rest = (times * exponent).as_coeff_Add()
        left = constant % _STEP if constant.is_Rational else 0
        rounded = constant - left + rest
        factors.append(_huge(_size(rounded) * math.log10(prime), prime, rounded) * sympy.Integer(prime) ** left)
    return sympy.Mul(*factors)


def _size(value: sympy.Basic) -> float:
    """The absolute value of a number, infinite for a stand-in, and 0 for an unknown."""
    if value.has(Huge):
        return math.inf
    if not (isinstance(value, sympy.Expr) and value.is_number):
        return 0
    size = abs(value if value.is_Number else value.evalf(15))
    return float(size) if size.is_Number and size.is_finite else 0


def _huge(digits: float, *identity: sympy.Basic) -> Any:
    return Huge(int(digits) if digits <= _ROUNDABLE_DIGITS else sympy.oo, *identity)
