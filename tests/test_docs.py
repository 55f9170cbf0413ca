"""The manual's examples are whole, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)


def parts(page):
    """Prose and code in turn."""
    return re.split(r"(?m)^ *```", page.read_text(encoding="utf-8"))


def test_each_example_is_closed_and_is_python(page):
    assert len(parts(page)) % 2 == 1
    for code in parts(page)[1::2]:
        if code.startswith("python"):
            assert ast.parse(code.removeprefix("python")).body


def test_each_link_has_its_target(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", "".join(parts(page)[::2])):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", "".join(parts(target)[::2]))
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
