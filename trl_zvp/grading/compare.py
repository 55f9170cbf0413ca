"""Decide whether an answer is the gold one, by what kind of answer each is. This can stall: run it in a worker."""

import re
from collections.abc import Callable

import sympy

from trl_zvp.grading.forms import RELATION, as_choice, as_named, expand_equal_names, expand_ratio, expand_signs
from trl_zvp.grading.latex import AND, OR, items
from trl_zvp.grading.notation import (
    Answer,
    as_words,
    is_product,
    is_set_as_text,
    normalise,
    readings,
    spelling,
    stated_value,
)
from trl_zvp.grading.numerals import NUMBER_WORDS, as_time
from trl_zvp.grading.regions import INEQUALITY, as_region, ascending, without_set_builder
from trl_zvp.grading.units import contradict
from trl_zvp.grading.values import same_object, same_value

_BASE = re.compile(r"[\dA-F]+_\{?(\d+)\}?")
_GOES_ON = re.compile(r", ?(?:\\[lc]?dots|\.\.)")
_CASED = re.compile(r"(?i)(?![a-j]+$)[^aeiouy]+")  # variables, and neither a word nor options


def is_equivalent(gold: str, parts: list[str]) -> bool:
    """Whether the parts of an answer, taken together, are the gold answer."""
    as_text = any(map(is_set_as_text, [gold, *parts]))
    if len(parts) == 1:
        return _same(gold, parts[0], as_text)
    if all(_same(gold, part, as_text) for part in parts):  # one answer, written in several ways
        return True
    given = [normalise(part) for part in parts]
    text = ", ".join(readings(part.text)[0] for part in given)
    whole = Answer(text, text, [label for part in given for label in part.labels], text)
    return _same_answer(normalise(gold), whole, as_text)


def _same(gold: str, answer: str, as_text: bool) -> bool:
    wanted, given = normalise(gold), normalise(answer)
    ours, theirs = as_choice(wanted.written), as_choice(given.written)
    if ours and theirs:
        return ours.letter == theirs.letter and (
            not (ours.value and theirs.value) or _same(ours.value, theirs.value, as_text)
        )
    if ours and _same_answer(normalise(ours.value or ours.letter), given, as_text):
        return True
    if theirs and _same_answer(wanted, normalise(theirs.value or theirs.letter), as_text):
        return True
    if _same_answer(wanted, given, as_text):
        return True
    # Beside an answer with a unit, a last letter may be a unit too.
    lettered = normalise(gold, letters=True), normalise(answer, letters=True)
    has_units = all(any("unit" in label.facts for label in side.labels) for side in lettered)
    if not has_units or not (wanted.labels or given.labels) or lettered == (wanted, given):
        return False
    return _same_answer(*lettered, as_text)


def _same_answer(gold: Answer, answer: Answer, as_text: bool) -> bool:
    if not answer.text or contradict(gold.labels, answer.labels):
        return False
    ours, theirs = as_time(gold.written), as_time(answer.written)
    if ours and theirs:
        return ours.agrees(theirs)
    if spelling(gold.joined) == spelling(answer.joined):
        return True
    wanted, given = without_set_builder(gold.joined), without_set_builder(answer.joined)
    if INEQUALITY.search(wanted + given) and (verdict := _unless_sympy_fails(_same_region, wanted, given)) is not None:
        return verdict
    if _joined_otherwise(wanted, given):
        return False
    wanted, given = (re.sub(f"[{AND}{OR}]", "", text) for text in (wanted, given))
    return _same_text(wanted, given, as_text)


def _same_region(gold: str, answer: str) -> bool | None:
    """For answers of which one has an inequality. `None` leaves the verdict to math-verify."""
    if any(len(items(text)) > 1 and not RELATION.search(text) for text in (gold, answer)):
        return False  # math-verify takes the list 1, 3 for the interval between them
    if not ((ours := as_region(gold)) and (theirs := as_region(answer))):
        return None
    if ours.unknown and theirs.unknown and ours.unknown != theirs.unknown:
        return False
    pieces, others = (sympy.Union.make_args(region.numbers) for region in (ours, theirs))
    return len(pieces) == len(others) and all(
        any(piece.is_Interval == other.is_Interval and same_object(piece, other) for other in others)
        for piece in pieces
    )


def _joined_otherwise(gold: str, answer: str) -> bool:
    """Whether one has "and" for the other's "or" between conditions. Between values, both words make a list."""
    ours, theirs = (re.findall(f"[{AND}{OR}]", text) for text in (gold, answer))
    if not ours or not theirs or set(ours) == set(theirs):
        return False
    names = {item.partition("=")[0].strip(f"{AND}{OR} ") for item in items(gold) if "=" in item}
    return bool(INEQUALITY.search(gold)) or len({re.sub(r"_\{?\d\}?", "", name) for name in names}) > 1


def _same_text(gold: str, answer: str, as_text: bool) -> bool:
    if spelling(gold) == spelling(answer):
        return True
    words, others = as_words(gold), as_words(answer)
    is_cased = not as_text and _CASED.fullmatch(gold)
    if words and others and not is_cased and (words == others or as_text or not is_product(gold)):
        return words == others
    if (base := _BASE.fullmatch(gold)) and (other := _BASE.fullmatch(answer)) and base[1] != other[1]:
        return False  # the parser drops a number's base
    if bool(_GOES_ON.search(gold)) != bool(_GOES_ON.search(answer)):
        return False  # and the dots of a list that goes on
    gold, answer = str(NUMBER_WORDS.get(words or "", gold)), str(NUMBER_WORDS.get(others or "", stated_value(answer)))
    if "=" in gold and "=" in answer:
        gold, answer = expand_equal_names(gold), expand_equal_names(answer)
    gold, answer = _without_names(gold, answer)
    gold, answer = (_expanded(text) for text in (gold, answer))
    pairs = [(gold, answer)]
    if gold.endswith(r"\%") != answer.endswith(r"\%"):  # "how many percent?" is answered with and without the sign
        pairs.append((gold.removesuffix(r"\%"), answer.removesuffix(r"\%")))
    return any(_unless_sympy_fails(same_value, g, a) for x, y in pairs for g in readings(x) for a in readings(y))


def _without_names(gold: str, answer: str) -> tuple[str, str]:
    """Drop a name that only one side gives, or that both share. The parser can't read many names."""
    ours, theirs = as_named(gold), as_named(answer)
    if ours and theirs:
        return (ours[1], theirs[1]) if ours[0] == theirs[0] else (gold, answer)
    if ours and not RELATION.search(answer):
        return ours[1], answer
    if theirs and not RELATION.search(gold):
        return gold, theirs[1]
    return gold, answer


def _expanded(text: str) -> str:
    text = expand_ratio(expand_signs(text))
    return ascending(text) if INEQUALITY.search(text) else text


def _unless_sympy_fails(compare: Callable[[str, str], bool | None], gold: str, answer: str) -> bool | None:
    try:
        return compare(gold, answer)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # SymPy can't compare the two
        return None
