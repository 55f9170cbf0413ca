"""Ways to write a number that math-verify misreads: repeating decimals, angles, scale words, ordinals and times."""

import re
from fractions import Fraction
from typing import NamedTuple

from trl_zvp.grading.latex import BRACED, BRACKETED, DEGREE, FONT, HAN, NUMBER, rewriter, without_fonts

_MULTIPLES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_MULTIPLES |= {"billion": 10**9, "bn": 10**9, "trillion": 10**12, "quadrillion": 10**15}
_HAN_MULTIPLES = {"万": 10**4, "百万": 10**6, "千万": 10**7, "亿": 10**8, "万亿": 10**12}
_CARDINALS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty"""
_ORDINALS = "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
NUMBER_WORDS = {word: n for words in (_CARDINALS, _ORDINALS) for n, word in enumerate(words.split())}
_PARTS = {word: n for n, word in enumerate(_ORDINALS.split()) if n > 2}
_PARTS |= {"halve": 2, "sixteenth": 16, "hundredth": 100, "thousandth": 10**3, "millionth": 10**6, "billionth": 10**9}
_SCALES = {word + plural: rf"\times {n}" for word, n in _MULTIPLES.items() for plural in ("", "s")}
_SCALES |= {word + plural: rf"\div {n}" for word, n in _PARTS.items() for plural in ("", "s")}
_SCALES |= {word: rf"\times {n}" for word, n in _HAN_MULTIPLES.items()}
# "3 fifth graders" is a count, so a part in the singular has to end the answer.
_SCALE = "|".join(
    [
        rf"(?:{'|'.join(_MULTIPLES)})s?\b",
        rf"(?:{'|'.join(_PARTS)})(?:s\b|(?=[\s}})]*$))",
        *sorted(_HAN_MULTIPLES, key=len, reverse=True),
    ]
)
_TRIGONOMETRY = r"\\(?:sin|cos|tan|cot|sec|csc)(?![a-z])\s*(?:\^\s*(?:\d|\{\d\}))?\s*"
_DOTS = r"\s*(?:\.\.\.|\\[lc]?dots)"


def _fraction(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match[1] or "0", match[2], re.sub(r"\D", "", match[3])
    tail = Fraction(int(period), 10 ** len(period) - 1)
    return _fraction((int(whole + fixed) + tail) / 10 ** len(fixed))


def _sexagesimal(match: re.Match[str]) -> str:
    value = sum((Fraction(part or 0) / 60**place for place, part in enumerate(match.groups())), Fraction())
    return _fraction(value) + r"^\circ"


def _in_radians(match: re.Match[str]) -> str:
    angle = re.sub(rf"({NUMBER}|\\frac{BRACED}{BRACED}|\\?[a-zA-Z]+)\s*{DEGREE}", r"\\frac{\1\\pi}{180}", match[2])
    return match[0] if angle == match[2] else f"{match[1]}({angle})"


def _scaled(match: re.Match[str]) -> str:
    factors = " ".join(_SCALES[word.lower()] for word in re.findall(f"(?i){_SCALE}", match["words"]))
    return f" {factors} {match['font'] or ''}"


# These come before the sentence's full stop is dropped, which would take a point or one of three dots.
spell_decimals = rewriter(
    [
        (r"(?<!\d)(\d*)\.(\d*) ?\\(?:overline|bar) ?(\{ ?\d+ ?\}|\d)", _repeating),
        (r"(?<!\d)(\d*)\.(\d*) ?(\\dot ?(?:\{\d+\}|\d)(?:\d* ?\\dot ?(?:\{\d\}|\d))*)", _repeating),
        (r"(?<!\d)(\d*)\.(\d*?)((?:\d[\u0304\u0305])+|\d\u0307(?:\d*\u0307)*)", _repeating),
        (r"(?<!\d)(0|\d+(?=\.\())\.(\d*)\((\d+)\)", _repeating),  # 2.5(4) is a product
        (rf"(?<!\d)(\d*)\.(\d{{0,9}}?)(\d)\3{{2,}}{_DOTS}", _repeating),
        (rf"(?<!\d)(\d*)\.(\d{{0,9}}?)(\d{{2,9}}?)\3+{_DOTS}", _repeating),
        (rf"(?<!\d)(\d*)\.(\d*?)(\d{{1,20}}) ?(?:{FONT}\{{)? ?\(?(?:repeating|recurring)\)?\}}?", _repeating),
    ]
)
spell_numbers = rewriter(
    [
        (r"(?<=\d) ?\^ ?(?:\\prime|\{(?:\\prime ?)+\})", lambda m: "'" * m[0].count("prime")),
        (
            rf"(?<![\d.])(\d+) ?{DEGREE} ?(?:({NUMBER}) ?'(?!')|(?=\d+ ?(?:''|\")))(?: ?({NUMBER}) ?(?:''|\"))?",
            _sexagesimal,
        ),
        (
            rf"({_TRIGONOMETRY})({BRACKETED}|{BRACED}|(?:{NUMBER}|\\frac{BRACED}{BRACED}|\\?[a-zA-Z]+) ?{DEGREE})",
            _in_radians,
        ),
        (rf"(?<=\d)(?:\^\{{(?:{FONT}\{{ ?)?|\^? ?{FONT}\{{ ?-?)(?:st|nd|rd|th)\b", r"\g<0>" + "\0"),
        (r"\^\{(?:\\[a-z]+ ?\{ ?\w\w\0 ?\}|\w\w\0)\}|\^? ?\\[a-z]+ ?\{ ?-?\w\w\0 ?\}", ""),
        (r"\0|(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)-?th)\b", ""),
        (rf"^第(?=\d)|^{FONT}\{{第\}}(?=\d)", ""),
        (rf"(?i)(?<=[\d}}]) ?\( ?((?:(?:{_SCALE}) ?)[a-z ]*|(?:{_SCALE}){HAN}*)\)", r" \1"),
        (rf"(?i)(?<=[\d}}]) ?(?P<font>{FONT}\{{)? ?(?P<words>(?:(?:{_SCALE}) ?)+)", _scaled),
        (rf"(?<=\d) ?{FONT}\{{ ?k ?\}}$", r"\\times 1000"),
        (rf"(?<=\d){FONT}\{{M\}}$", r"\\times 1000000"),  # with a space it may be molar
        (rf"{FONT}\{{ ?\}}", ""),
        (r"^(-?\d{1,3}(?:,\d{3})+)(?=[\d.]* \\(?:times|div))", lambda m: m[1].replace(",", "")),
    ]
)

_HALVES = {"am": "am", "in the morning": "am", "上午": "am", "早上": "am", "凌晨": "am", "midnight": "am"}
_HALVES |= dict.fromkeys(["pm", "in the afternoon", "in the evening", "noon", "下午", "晚上"], "pm")
_HALF = "|".join(_HALVES)
_TIME = re.compile(
    rf"(?P<before>{_HALF})? ?(?P<hour>[01]?\d|2[0-4])(?: ?: ?(?P<minute>[0-5]\d)(?: ?: ?(?P<second>[0-5]\d))?)?"
    rf" ?(?P<word>o'? ?clock)? ?\(?(?P<after>{_HALF})?\)?"
)


class Time(NamedTuple):
    """A time of day as it is written."""

    hour: int
    seconds: int  # past the hour
    half: str | None  # "am" or "pm"

    def agrees(self, other: "Time") -> bool:
        """Whether it is the same time. One that doesn't say which half of the day may be in either."""
        if self.seconds != other.seconds:
            return False
        if self.hour == other.hour and None in (self.half, other.half):
            return True
        return self._of_24() == other._of_24()

    def _of_24(self) -> int:
        return self.hour % 12 + 12 * (self.half == "pm") if self.half else self.hour % 24


def as_time(text: str) -> Time | None:
    """The time of day, where the text reads as one. math-verify would divide the hour by the minutes."""
    if not re.search(r"(?i):|[ap]\.? ?m|clock|noon|night|morning|evening|[午上晨]", text):
        return None
    plain = re.sub(r"([ap])\.? ?m\b\.?", r"\1m", without_fonts(text.replace("{:}", ":")).lower())
    plain = re.sub(r"^(\d\d?)\.(?=\d\d ?[ap]m)", r"\1:", re.sub("^(?=noon|midnight)", "12 ", plain))
    time = _TIME.fullmatch(plain)
    if not time or plain.isdigit():
        return None
    seconds = 60 * int(time["minute"] or 0) + int(time["second"] or 0)
    return Time(int(time["hour"]), seconds, _HALVES.get(time["before"] or time["after"]))
