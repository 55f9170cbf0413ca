"""Patterns for pieces of LaTeX, and tables of rewrites."""

import re
from collections.abc import Callable, Iterable

Replacement = str | Callable[[re.Match[str]], str]

FONT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|emph|underline)\s*"
NUMBER = r"\d+(?:\.\d+)?"
DEGREE = r"\^\\circ"  # as `notation.tidy` spells it
HAN = r"[\u4e00-\u9fff]"
# "and" and "or" are a comma with a mark, so that they end a part of the answer as any comma does.
AND, OR = "\N{LOGICAL AND}", "\N{LOGICAL OR}"


def _nested(opening: str, closing: str, depth: int = 8) -> str:
    plain = f"[^{opening}{closing}]++"
    inner = f"{plain}|{_nested(opening, closing, depth - 1)}" if depth else plain
    return rf"\{opening}(?:{inner})*+\{closing}"


BRACED, BRACKETED = _nested("{", "}"), _nested("(", ")")


def rewriter(table: Iterable[tuple[str, Replacement]]) -> Callable[[str], str]:
    """A function that applies each pattern and its replacement in turn."""
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in table]

    def rewrite(text: str) -> str:
        for pattern, replacement in compiled:
            if pattern.search(text):  # far quicker than a `sub` that finds nothing
                text = pattern.sub(replacement, text).strip()
        return text

    return rewrite


def without_fonts(text: str) -> str:
    """The text with each `\\text{...}` or the like replaced by what it holds."""
    return " ".join(re.sub(rf"{FONT}({BRACED})", lambda m: f" {m[1][1:-1]} ", text).split())


def items(text: str) -> list[str]:
    """The text cut at the commas that no bracket encloses."""
    cuts, depth = [-1], 0
    for mark in re.finditer(r"[(\[{}\]),]", text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if mark[0] == "," and depth == 0:
            cuts.append(mark.start())
    return [text[start + 1 : end].strip() for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]
