"""Take units and other labels off an answer, and tell when two answers' labels contradict each other."""

import re
from collections import Counter
from itertools import chain
from typing import NamedTuple

from trl_zvp.grading.latex import AND, DEGREE, FONT, HAN, NUMBER, OR, rewriter, without_fonts


def _table(rows: str) -> dict[str, str]:
    """Each spelling in a row, to the row's first."""
    return {spelling: row.split()[0] for row in re.split(r"[;\n]", rows) for spelling in row.split()}


_UNITS = _table("""
    m meter metre 米; g gram gramme 克; s sec second 秒 秒钟; L l liter litre 升; min minute 分钟; h hr hour 小时
    day 天; week wk 周; month; year yr 年; decade; century centuries; in inch inches 英寸; ft foot feet 英尺; yd yard
    mi mile 英里; lb pound £ 磅; oz ounce; ton tonne t 吨; gal gallon; qt quart; pt pint; cup; tsp teaspoon
    tbsp tablespoon; acre; ha hectare 公顷; dollar usd USD $ 美元; cent ¢ penny pennies; euro eur EUR €; rupee Rs ₹
    yuan yen ¥ 元; dime; nickel; deg degree 度; rad radian 弧度; C celsius centigrade 摄氏度; F fahrenheit; K kelvin
    N newton; J joule; W watt; V volt; A amp ampere; Pa pascal; Hz hertz; eV electronvolt; mol mole; cal calorie
    ohm Ω; atm; B byte; bit; erg; km 千米 公里; cm 厘米; dm 分米; mm 毫米; kg 千克 公斤; mL 毫升
""")
_PREFIXES = _table("k kilo; c centi; d deci; m milli; μ u micro; n nano; M mega; G giga; T tera")
_PREFIXED = {"m", "g", "s", "L", "N", "J", "W", "V", "A", "Pa", "Hz", "eV", "mol", "cal", "ohm", "B"}
_UNITS = {
    prefix + spelling: short + unit
    for prefix, short in _PREFIXES.items()
    for spelling, unit in _UNITS.items()
    if unit in _PREFIXED and (len(prefix) > 1 or spelling in (unit, "l", "Ω"))
} | _UNITS
_UP = (
    "increase increased increasing rise rises more higher greater larger gain profit growth above over surplus "
    "upward longer taller older heavier faster markup 增加 上升 提高 增长 盈利"
)
_DOWN = (
    "decrease decreased decreasing fall drop less fewer lower smaller loss reduction below under deficit "
    "downward shorter younger lighter slower discount decline 减少 下降 降低 亏损"
)
# Each table is one question, to which two answers must not give different replies.
_QUALITIES = {
    "change": _table("up " + _UP) | _table("down " + _DOWN),
    "way": _table("""
        north northward 北; south southward 南; east eastward 东; west westward 西; northeast; northwest; southeast
        southwest; left leftward 左; right rightward 右; forward ahead; backward behind; inward; outward; upstream
        downstream; clockwise cw 顺时针; counterclockwise anticlockwise ccw 逆时针
    """),
    "time": _table("am; pm; bc bce; ad ce; early earlier before ago; late later after"),
}
_POWERS = {"square": 2, "sq": 2, "平方": 2, "cubic": 3, "cu": 3, "立方": 3}
_HAN_WORDS = [word for word in chain(_UNITS, _POWERS, *_QUALITIES.values()) if re.match(HAN, word)]
_TOKEN = re.compile(rf"{'|'.join(sorted(_HAN_WORDS, key=len, reverse=True))}|[A-Za-zμΩ]+|[$£€¥₹¢/每]|-?\d")

_POWER = r"(?:\s*\^\s*(?:-?\d|\{\s*-?\d\s*\}))?"
_ABBREVIATION = (
    r"km/h|m/s|[cdkmn]m|[km]g|m[lL]|ft|in|yd|mi|lbs?|oz|hrs?|min|sec|mph|kph|sq|cu|deg"
    r"|rad|eV|[kMG]?Hz|[ap]\.m|[AP]M|BC|AD"
)
_NOT_A_UNIT = r"(?!(?:a?(?:rc)?(?:sin|cos|tan|cot|csc)h?|sqrt|log|exp|abc|xyz|bcd)\b)"
_WORD = rf"{_NOT_A_UNIT}[A-Za-z]{{3,}}\b"
_AS_TEXT = rf"(?:\\mu ?)?{FONT}\{{[^{{}}\d]*(?:\^\{{?-?\d\}}?)?\s*\}}{_POWER}"
_SHORT = rf"(?:(?:{_ABBREVIATION})\b\.?{_POWER}|{HAN}++{_POWER}|[¢Ω])"
_END = r"\s*(?=[,;]|$)"
# A unit is set as text, or is a word or a known abbreviation. A single letter is a variable, unless it is in brackets.
_SUFFIXES = [
    re.compile(pattern + _END)
    for pattern in [
        rf"(?<=[\d}}%])\s*[(\[]\s*(?:(?:{_AS_TEXT}|{_SHORT}|{_WORD}|of\b|\b\w-)[\s/-]*)++[)\]]",
        rf"(?<=\d) \([mgshLNJWV]{_POWER}\)",
        rf"(?<=[\w)}}%])(?:\s*(?:/|\\cdot)?\s*{_AS_TEXT})++",
        rf"(?:(?<=[\d}}%])|(?<=\\pi)|(?<=\\circ))(?:\s*{_SHORT}|\s+(?:to the |per )?{_WORD}"
        rf"|/(?<=\D/)(?:{_WORD}|{_SHORT}|[hs]\b))++",
    ]
]
_LETTER_UNIT = re.compile(rf"(?<=[\d}}])\s*[mgshLNJWVK]{_POWER}{_END}")
_MEASURE = rf"({NUMBER}) ?([^\W\d]++)\.?"
_COMPOUND = re.compile(rf"{_MEASURE}(?:(?:,{AND})? ?{_MEASURE})+")
_DEGREES = re.compile(rf"{DEGREE}(?:\s*[CF]\b)?")
_CURRENCY = re.compile("[$£€¥₹]")
# Words that change the value or take it back, so that they must not be dropped as a unit.
MEANINGFUL = re.compile(
    r"(?i)\b(?:(?:hundred|thousand|[mb]illion|trillion|dozen)(?:th)?s?|mi?ll?n|mil|half|negative|factorial|not|maybe|wrong|pi|than"
    r"|at (?:least|most))\b|^\W*(?:text\W*)?(?:squared|cubed)"
    r"|[万亿不或]|以[上下]|至[少多]|[百千](?![米克瓦])|分之|多(?![边面项])"
)
_DOMAINS = _table("R real reals; Z integer integers; N natural naturals; Q rational rationals; C complex")
_FOR_ALL = re.compile(
    r"(?<=\S)[ ,;]*\(?(?:for (?:all|any|every|each)|\\forall) ?(?:positive )?"
    r"(?P<word>real|integer|natural|rational|complex)?"
    r"s?(?: numbers?| values of)? ?(?:[a-z](?:, ?[a-z])*)? ?(?:(?:\\in|in) ?"
    r"(?:\\mathbb ?)?\{?(?P<set>[RZNQC])\}?(?:\^\{?[+*]\}?)?)? ?\)?"
    rf"(?=,[{AND}{OR}]|$)"
)
_CHANGE = "|".join(word for word in _QUALITIES["change"] if word not in ("above", "below", "over", "under"))
_label_last = rewriter(
    [(rf"(?i)^(?:{FONT}\{{ ?)?(?:an? )?((?:{_CHANGE})s?)(?: of| by)?(?: ?\}}| ) ?([$£€]?\d[^,]*)$", r"\2 \\text{\1}")]
)


class Label(NamedTuple):
    """What one part of an answer says besides its value."""

    value: str
    facts: dict[str, object]


def split_units(text: str, letters: bool = False) -> tuple[str, list[Label]]:
    """The text without its labels, and the labels. With `letters`, the `m` of `5 m` is a unit too."""
    if compound := _as_compound(text):
        return compound
    labels = []
    if re.search("for |forall", text) and (scope := _FOR_ALL.search(plain := without_fonts(text))):
        text = _FOR_ALL.sub("", plain)
        if domain := scope["set"] or scope["word"]:
            labels.append(Label("", {"domain": _DOMAINS[domain]}))
    # Thousands separators and decimal commas don't end a part.
    parts = re.split(r"(,(?!\d{3}(?!\d))|;)", _label_last(text))
    for index in range(0, len(parts), 2):
        part, said = parts[index], ""
        for suffix in [*_SUFFIXES, _LETTER_UNIT] if letters else _SUFFIXES:
            if (found := suffix.search(part)) and not MEANINGFUL.search(found[0]):
                part, said = part[: found.start()] + part[found.end() :], f"{found[0]} {said}"
                if "=" in part:  # so that `3 km = 4 km` is seen to be false
                    part = re.sub(rf"(?<=[\d}}]) ?{re.escape(found[0].strip())}(?= ?[-+=])", "", part)
        said = " ".join([*_CURRENCY.findall(part), *_DEGREES.findall(part)[:1], said])
        parts[index] = _DEGREES.sub("", _CURRENCY.sub("", part))
        if said and (facts := _facts(said)):
            labels.append(Label(re.sub(rf"[\s{AND}{OR}]", "", parts[index]), facts))
    return "".join(parts).strip(), labels


def contradict(ours: list[Label], theirs: list[Label]) -> bool:
    """Whether the same value has another unit or direction. A label that one side leaves out contradicts nothing."""
    for labels, others in ((ours, theirs), (theirs, ours)):
        for value, facts in labels:
            rivals = [other for other in others if other.value == value] or others
            if rivals and all(any(r.facts.get(key, fact) != fact for key, fact in facts.items()) for r in rivals):
                return True
    return False


def _as_compound(text: str) -> tuple[str, list[Label]] | None:
    """`3 hours 20 minutes` as an ordered pair. math-verify would multiply the numbers."""
    if not re.search(r"[^\W\d]{2}[^\d]{0,4}\d", text) or not _COMPOUND.fullmatch(plain := without_fonts(text)):
        return None
    numbers, names = zip(*re.findall(_MEASURE, plain), strict=True)
    units = [_facts(name).get("unit") for name in names]
    if not all(units) or all(len(name) == 1 for name in names):
        return None
    return f"({', '.join(numbers)})", [Label("", {"unit": units})]


_spell_label = rewriter(
    [
        (DEGREE, " deg "),
        (r"\\mu ?(?:\\[a-z]+ ?\{ ?)?", "μ"),
        (r"\\[a-z]+", " "),
        (r"(?i)\b([a-z])\.([a-z])\b", r"\1\2"),
        (r"(?i)\b(counter|anti|north|south)[- ](?=clock|east|west)", r"\1"),
        (r"\bmph\b", "mi/h"),
        (r"\bkm?ph\b", "km/h"),
        (r"\bcc\b", "cm^3"),
        (r"\bsquared\b", "^2"),
        (r"\bcubed\b", "^3"),
        (r"\b(?:per|an?|each)\b(?= \w)|每", "/"),
        (r"\bin\b(?= (?!/)[a-z])", ""),  # "in total" is no inch
    ]
)


def _facts(label: str) -> dict[str, object]:
    facts: dict[str, object] = {}
    powers: Counter[str] = Counter()
    last, sign, power = "", 1, 1
    for token in _TOKEN.findall(_spell_label(label)):
        spellings = [token, token.lower(), token.lower().removesuffix("s")] if len(token) > 1 else [token]
        if token == "/":
            sign = -1
        elif token[-1].isdigit():
            powers[last] *= int(token)
        elif token.lower() in _POWERS:
            power = _POWERS[token.lower()]
        elif qualities := {key: table[s] for key, table in _QUALITIES.items() for s in spellings if s in table}:
            facts |= qualities
        elif token in ("N", "S", "E", "W") and last == "deg":
            facts["way"] = {"N": "north", "S": "south", "E": "east", "W": "west"}[token]
        elif last := next((_UNITS[s] for s in spellings if s in _UNITS), "unit" if "unit" in spellings else ""):
            powers[last], power = sign * power, 1
    if scale := [name for name in ("C", "F", "K") if name in powers and (name == "K" or len(powers) <= 2)]:
        facts["scale"] = scale  # "20 degrees" agrees with either
        powers["deg"] = 1
    above = {unit: n for unit, n in powers.items() if n > 0 and unit not in scale}
    if len(above) > 1:
        above.pop("unit", None)
    below = {unit: n for unit, n in powers.items() if n < 0}
    # "$5" agrees with "5 dollars per hour", and "5 square units" with any area.
    known = {"unit": set(above) - {"unit"}, "power": sorted(above.values()), "per": below}
    return facts | {key: fact for key, fact in known.items() if fact}
