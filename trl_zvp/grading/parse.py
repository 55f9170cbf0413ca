"""Call math-verify's parser on the whole of a normalised answer."""

import functools
import re
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify.grader import should_treat_as_complex

from trl_zvp.grading.latex import BRACED, rewriter

# math-verify's own removal of units takes the variable off "5t".
_NORMALISATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)  # R and r are two variables
_RATIONAL = re.compile(r"(-?)(?:([0-9]+)|\\frac\{([0-9]+)\}\{([1-9][0-9]*)\})")
_FRACTION = r"\\frac\{\d+\}\{\d+\}"
_IN_BRACKETS = rf"[(\[] ?\+?(-?(?:\d+(?: ?/ ?\d+)?|{_FRACTION})) ?[)\]]"
# The parser adds any positive rational to an integer before it, as in a mixed number. It leaves a product alone.
_mark_products = rewriter(
    [
        (rf"(?<=[\d)\]}}]) ?{_IN_BRACKETS}", r"(1\\cdot \1)"),
        (rf"(?<![\w^\]}}]){_IN_BRACKETS}(?= ?(?:\d|\\frac))", r"(1\\cdot \1)"),
        (rf"(\\binom{BRACED}{BRACED}|{_FRACTION})(?= ?(?:\d|\\frac|\\binom))", r"\1\\cdot "),
        (r"(^|[-+=,( ])(\d+) ?(?=\\binom)", r"\1\2\\cdot "),
    ]
)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Any:
    """All of `text` as a SymPy object, or `None`.

    `math_verify.parse` would search the text for a fragment that parses, and hand plain ones to SymPy's `eval`.
    """
    if plain := _RATIONAL.fullmatch(text):  # most answers, and the parser takes milliseconds over each
        return sympy.Rational(int(plain[1] + (plain[2] or plain[3])), int(plain[4] or 1))
    if re.fullmatch(r"-?\d+(?: +\d+)+", text):  # the parser would add them up
        return None
    # The parser takes "\gamma - 1" for the gamma function of -1.
    text = re.sub(r"(?<!_)(?<!_\{)\\gamma(?![a-z]| ?[(_])", r"\\variable{gamma}", text)
    text = _mark_products(normalize_latex(text, _NORMALISATION))
    try:
        is_real = not should_treat_as_complex(text)
        return latex2sympy(text, is_real=is_real, normalization_config=None, conversion_config=_CONVERSION)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # the parser raises plain Exception for bad syntax
        return None
