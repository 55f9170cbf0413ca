"""Rewrite the ways in which people and models write an answer into LaTeX that math-verify reads as meant."""

import re
import unicodedata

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
        "\N{LESS-THAN OR EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
        "\N{INFINITY}": r"\infty ",
        "\N{UNION}": r"\cup ",
        "\N{GREEK SMALL LETTER PI}": r"\pi ",
        "\N{DEGREE SIGN}": r"^\circ ",
        "\N{EURO SIGN}": "",
        "\N{POUND SIGN}": "",
        "\N{YEN SIGN}": "",
        "\N{INDIAN RUPEE SIGN}": "",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
    }
)
_SUPERSCRIPTS = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_FONT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|emph|underline)\s*"
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),  # LaTeX's thousands separators
        (r"(?<!\\)\\[()\[\]]|\\?\$|`|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\(?:display|text)style|\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+", " "),
        (r"(?<=[\d)a-z])\*\*(?=[\d(])", "^"),
        (r"\*\*+|^[\s*_]+|(?<!\^)[\s*_]*\.?[\s*_]*$", ""),  # Markdown's emphasis, and the sentence's full stop
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\([lg])eqslant", r"\\\1eq"),
        (rf"(?i)^(?:{_FONT}\{{)\s*(?:final )?answer\s*:?\s*\}}\s*[:=]?|^(?:final )?answer\s*:|^\\approx|^=", ""),
        ("\u221a\\s*(\\d+|[a-z]|\\([^()]*\\))", r"\\sqrt{\1}"),
        (rf"{_FONT}\{{\s*(and|or)\s*\}}", r" \1 "),
        (r",?\s+(?:and|or)\s+", ", "),
        (rf"{_FONT}\{{([-+\d\s.,/%\\]*|[ei])\}}", r"\1"),  # numbers and constants set as text
        (r"(?<=\d)\.(?![\d.])", ""),
        (r"(?<![\d.])\.(?=\d)", "0."),
        (rf"(?<![\w.])({_NUMBER})[eE]\+?(-?\d+)(?![\d.])", r"(\1\\times 10^{\2})"),
        (r"(?:\{\s*\})?\^\s*(?:\\circ|\{\s*\\circ\s*\})(?:\s*[CF]\b)?|\\degree", ""),
        (rf"\s*(?:{_FONT}\{{\s*percent\s*\}}|percent\b|(?<!\\)%)", r"\\%"),
        (r"^(-?\d+) +(\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    ]
]
_WRAPPED = re.compile(rf"{_FONT}\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}")
_POWER = r"(?:\s*\^\s*(?:-?\d|\{\s*-?\d\s*\}))?"
# A unit is set as text, or is a word or a known abbreviation. A single letter is a variable.
_TEXT_UNIT = re.compile(
    rf"(?<=[\w)}}%])(?:\s*(?:/|\\cdot)?\s*{_FONT}\{{[^{{}}\d]*(?:\^\{{?-?\d\}}?)?\s*\}}{_POWER})+\s*(?=,|$)"
)
_ABBREVIATION = r"[cdkm]m|[km]g|m[lL]|ft|in|yd|mi|lbs?|oz|hrs?|min|sec|mph|kph|sq|cu|km/h|m/s|deg|rad|eV|Hz"
_NOT_A_UNIT = r"(?!(?:a?(?:rc)?(?:sin|cos|tan|cot|csc)h?|sqrt|log|exp|abc|xyz|bcd)\b)"
_WORD_UNIT = re.compile(
    rf"(?<=[\d}}])(?:\s*(?:{_ABBREVIATION})\b\.?{_POWER}|\s+{_NOT_A_UNIT}[A-Za-z]{{3,}}\b)+\s*(?=,|$)"
)
# Words that change the value or take it back, so that they must not be dropped as a unit.
_MEANINGFUL = re.compile(
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|factorial|not|maybe|wrong|pi)\b"
)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?(?:\\%)?")
_WORDS = re.compile(r"[^\W\d_]+(?:[-' ]+[^\W\d_]+)*")
_STATEMENT = re.compile(
    r"(?:[A-Za-z]+ )+(?:is|are|was|were|be|equals|has|have|had|needs|costs|makes|earns|gets|total of) (\S+)"
)


def normalise(answer: str) -> str:
    """Strip delimiters, emphasis, currency signs and units, and spell numbers in one way."""
    text = _SUPERSCRIPTS.sub(lambda m: f"^{{{unicodedata.normalize('NFKC', m[0])}}}", answer)
    text = _VULGAR_FRACTION.sub(lambda m: f" {m[0]}", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text).strip()
    if whole := _WRAPPED.fullmatch(text):
        return normalise(whole[1])
    for unit in (_TEXT_UNIT, _WORD_UNIT):
        text = unit.sub(lambda m: m[0] if _MEANINGFUL.search(m[0]) else "", text)
    if choice := re.fullmatch(r"\(?([A-J])\)", text):
        return choice[1]
    return text.strip()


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
    return statement[1] if statement and not _MEANINGFUL.search(text) else text


def is_prose(text: str) -> bool:
    """Whether it is a passage, such as a worked solution without a box, and no final answer."""
    return len(re.findall(r"(?<![\\\w])[A-Za-z]{2,}\b", _WRAPPED.sub("", text))) >= 8


def spelling(text: str) -> str:
    """The normalised text without what can't change its value."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
