"""Rewrite the ways in which people and models write an answer into LaTeX that math-verify reads as meant."""

import functools
import re
import unicodedata
from typing import NamedTuple

from trl_zvp.grading.latex import AND, BRACED, FONT, OR, rewriter
from trl_zvp.grading.numerals import spell_decimals, spell_numbers
from trl_zvp.grading.units import MEANINGFUL, Label, split_units

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{DIVISION SIGN}": "/",
        "\N{FRACTION SLASH}": "/",
        "\N{PLUS-MINUS SIGN}": r"\pm ",
        "\N{MINUS-OR-PLUS SIGN}": r"\mp ",
        "\N{LESS-THAN OR EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
        "\N{LESS-THAN OR SLANTED EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR SLANTED EQUAL TO}": r"\ge ",
        "\N{NOT EQUAL TO}": r"\ne ",
        "\N{INFINITY}": r"\infty ",
        "\N{UNION}": r"\cup ",
        "\N{ELEMENT OF}": r"\in ",
        "\N{FOR ALL}": r"\forall ",
        "\N{EMPTY SET}": r"\emptyset ",
        "\N{LOGICAL AND}": " and ",
        "\N{LOGICAL OR}": " or ",
        "\N{GREEK SMALL LETTER PI}": r"\pi ",
        "\N{DEGREE SIGN}": r"^\circ ",
        "\N{PRIME}": "'",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
        "\N{IDEOGRAPHIC COMMA}": ", ",
    }
)
_SUPERSCRIPTS = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_COMMANDS = {
    **dict.fromkeys(["dfrac", "tfrac", "cfrac"], r"\frac"),
    **dict.fromkeys(["dbinom", "tbinom"], r"\binom"),
    **dict.fromkeys(["leq", "leqslant", "leqq"], r"\le "),
    **dict.fromkeys(["geq", "geqslant", "geqq"], r"\ge "),
    **dict.fromkeys(["vert", "lvert", "rvert", "mid"], "|"),
    **dict.fromkeys(["land", "wedge"], " and "),
    **dict.fromkeys(["lor", "vee"], " or "),
    **{"lt": "<", "gt": ">", "neq": r"\ne ", "colon": ":", "lbrace": r"\{", "rbrace": r"\}", "middle": ""},
    **{"varnothing": r"\emptyset", "empty": r"\emptyset", "degree": r"^\circ", "euro": "€", "pounds": "£"},
    **{"lg": r"\log_{10}", "tg": r"\tan", "ctg": r"\cot", "arctg": r"\arctan", "cosec": r"\csc", "bmod": r"\mod"},
}
_PHRASES = {
    r"(?:the )?(?:empty|null) set|no (?:real )?solutions?|\\\{ ?\\\}|空集|无解": r"\\emptyset",
    r"all reals?(?: numbers)?|(?-i:\\mathbb ?(?:\{R\}|R))|全体实数": r"(-\\infty, \\infty)",
    "(?:is )?less than|小于": "<",
    "(?:is )?greater than|大于": ">",
    "(?:is )?equal(?: to)?|等于": "=",
}
_ARGUMENT = rf"\s*({BRACED}|\\(?!frac|sqrt)[a-zA-Z]+|[a-zA-Z\d])"
_DECIMAL = r"\d+(?:\.\d*)?|\.\d+"
COMPARISON_SIGN = re.compile(r"[<>=]|\\(?:le|ge|ne)")

_strip_markup = rewriter(
    [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),  # LaTeX's thousands separators
        (r"(?<!\\)(?:\\[()\[\]]|\$)|`|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\(?:display|text)style|\\!", ""),
        (r"\\\$", "$"),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+", " "),
        (r"(?<=[\d)a-z])\*\*(?=[\d(])", "^"),
        (r"\*\*+|^[\s*_]+", ""),  # Markdown's emphasis
        (r"\\([a-zA-Z]+)", lambda m: _COMMANDS.get(m[1], m[0])),
        ("<=", r"\\le "),
        (">=", r"\\ge "),
        ("  +", " "),
    ]
)
_respell = rewriter(
    [
        (r"(?<!\^)[\s*_]*+\.?[\s*_]*+$", ""),  # the sentence's full stop
        (rf"(?i)^(?:{FONT}\{{)\s*(?:final )?answer\s*:?\s*\}}\s*[:=]?|^(?:final )?answer\s*:|^\\approx|^=(?=.)", ""),
        (r"^答案?[:是为]", ""),
        ("\u221a\\s*(\\d+|[a-z]|\\([^()]*\\))", r"\\sqrt{\1}"),
        (r"\\operatorname\{((?:arc)?(?:sin|cos|tan|cot)|sec|csc|ln|log|exp)\}", r"\\\1 "),
        (
            r"\{([^{}]+)\\(over|choose)(?![a-z])([^{}]+)\}",
            lambda m: rf"\{'frac' if m[2] == 'over' else 'binom'}{{{m[1]}}}{{{m[3]}}}",
        ),
        (r"或者?", " or "),
        (r"(?<=[\w{})\] ])(?:并?且|和|与|及)(?=[-\d\\a-zA-Z(\[ }])", " and "),
        (rf"(?i){FONT}\{{[\s,]*(and|or)\s*\}}", r" \1 "),
        (rf"{FONT}\{{([^{{}}]+?) (and|or)\s*\}}", r"\\text{\1} \2 "),
        (r"(?i),?\s++(and|or)\s+", lambda m: f",{AND if m[1].lower() == 'and' else OR} "),
        (rf"{FONT}\{{([-+\d\s.,/%\\<>=]*|[ei])\}}", r"\1"),  # numbers, signs and constants set as text
        (r"(?<=\d)\.(?![\d.])", ""),
        (r"(?<![\d.])\.(?=\d)", "0."),
        (rf"(?<![\w.])({_DECIMAL})[eE]\+?(-?\d+)(?![\d.])", r"(\1\\times 10^{\2})"),
        (r"(?:\{\s*\})?\^\s*(?:\\circ|\{\s*\\circ\s*\})", r"^\\circ"),
        (rf"\s*(?:{FONT}\{{\s*percent\s*\}}|percent\b|(?<!\\)%)", r"\\%"),
        (rf"{FONT}\{{\s*percent\b", r"\\% \\text{"),
        (r"^(-?\d+) +(\d+)/(\d+)\b", r"\1\\frac{\2}{\3}"),
        # math-verify reads \frac123 as 1/23, as it is probably meant.
        (rf"\\frac(?! ?\d\d\d){_ARGUMENT}{_ARGUMENT}", lambda m: r"\frac" + "".join(map(_braced, m.groups()))),
        (r"\\sqrt ?(\\(?!frac|sqrt)[a-zA-Z]+)", r"\\sqrt{\1}"),
        *((f"(?i)^(?:{phrase})$", meaning) for phrase, meaning in _PHRASES.items()),
    ]
)
_WRAPPED = re.compile(rf"{FONT}\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?(?:\\%)?")
_WORDS = re.compile(r"[^\W\d_]+(?:[-' ]+[^\W\d_]+)*")
_STATEMENT = re.compile(
    r"(?:[A-Za-z]+ )+(?:is|are|was|were|be|equals|has|have|had|needs|costs|makes|earns|gets|total of) (\S+)"
)


class Answer(NamedTuple):
    """An answer in one spelling."""

    text: str  # with a comma for each "and" or "or", and no labels
    joined: str  # the same, with the marks of "and" and "or"
    labels: list[Label]
    written: str  # the same, with its labels


@functools.lru_cache(maxsize=4096)
def tidy(answer: str) -> str:
    """Strip delimiters and emphasis, and spell signs and commands in one way."""
    text = _SUPERSCRIPTS.sub(lambda m: f"^{{{unicodedata.normalize('NFKC', m[0])}}}", answer)
    text = _VULGAR_FRACTION.sub(lambda m: f" {m[0]}", text).replace("\N{DOUBLE-STRUCK CAPITAL R}", r"\mathbb{R}")
    text = _strip_markup(unicodedata.normalize("NFKC", text).translate(_SYMBOLS))
    whole = _WRAPPED.fullmatch(text.rstrip(" .*_"))
    return tidy(whole[1]) if whole else text.strip()


@functools.lru_cache(maxsize=4096)
def normalise(answer: str, letters: bool = False) -> Answer:
    """Spell numbers in one way, and take the labels off. With `letters`, the `m` of `5 m` is a unit."""
    written = _respell(spell_decimals(tidy(answer)))
    if whole := _WRAPPED.fullmatch(written):
        return normalise(whole[1], letters)
    joined, labels = split_units(spell_numbers(written), letters)
    return Answer(re.sub(f"[{AND}{OR}]", "", joined), joined, labels, written)


def _braced(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


def readings(text: str) -> list[str]:
    """The normalised text, and `1,234` both as one number and as a list, since only the other answer can tell."""
    if not _GROUPED.fullmatch(text):
        return [text]
    number = re.sub("[, ]", "", text)
    return [number, text.replace(",", ", ")] if "," in text else [number]


def as_words(text: str) -> str | None:
    """The normalised text in lower case if it is only letters, which math-verify would multiply: Amy is not May."""
    return " ".join(text.casefold().split()) if _WORDS.fullmatch(text) else None


def is_set_as_text(answer: str) -> bool:
    """Whether the answer, before `normalise`, marks anything as text."""
    return bool(re.search(r"\\(?:text|mbox)", answer))


def is_product(letters: str) -> bool:
    """Whether a run of letters reads as variables, like `xy`, `a b` or `mgh`, and not as a word."""
    return bool(re.fullmatch(r"[a-z]{1,2}|[a-d]{3,4}|\w(?: \w)+|[^AEIOUaeiou]+", letters))


def stated_value(text: str) -> str:
    """The value that ends a plain statement such as "The sum is 8". Any other text is returned as it is."""
    statement = _STATEMENT.fullmatch(text)
    return statement[1] if statement and not MEANINGFUL.search(text) else text


def is_prose(text: str) -> bool:
    """Whether it is a passage, such as a worked solution without a box, and no final answer."""
    return len(re.findall(r"(?<![\\\w])[A-Za-z]{2,}\b", _WRAPPED.sub("", text))) >= 8


def spelling(text: str) -> str:
    """The normalised text without what can't change its value."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
