"""An edit of a reward is noticed wherever it lies, and the reward's own running is not taken for one."""

import pytest

from trl_zvp.code_digests import logic_digest
from trl_zvp.user_code import import_function

CELLS = {
    "comprehension": "def f(xs): return [x * EDIT for x in xs]",
    "default": "def f(xs, k=EDIT): return k",
    "keyword default": "def f(xs, *, k=[EDIT]): return k",
    "helper": "def g(): return EDIT\ndef f(xs): return g()",
    "global": "LIMIT = EDIT\ndef f(xs): return [x < LIMIT for x in xs]",
    "table": "POINTS = {'a': EDIT}\ndef f(xs): return POINTS['a']",
    "pattern": "import re\nP = re.compile('aEDIT')\ndef f(xs): return P.match(xs)",
    "closure": "def make(k): return lambda xs: k\nf = make(EDIT)",
    "partial": "import functools\nf = functools.partial(lambda xs, k: k, k=EDIT)",
    "tuple": "def f(xs): return xs in (0, EDIT)",
    "attribute": "class J:\n def __init__(s, k): s.k = k\n def __call__(s, xs): return s.k\nf = J(EDIT)",
    "method": "class J:\n def g(s): return EDIT\n def f(s, xs): return s.g()\nf = J().f",
    "decorated": "import functools\n@functools.cache\ndef g(): return EDIT\ndef f(xs): return g()",
    "environment": "class f:\n def reset(s): ...\n def get_reward(s): return EDIT",
}
STATEFUL = [
    "calls = 0\ndef f(xs):\n global calls\n calls += 1",
    "seen = []\ndef f(xs): seen.append(xs)",
    "cache = {}\ndef f(xs): cache[xs] = 1",
    "class J:\n def __init__(s): s.calls = 0\n def __call__(s, xs): s.calls += 1\nf = J()",
]


def in_a_notebook(cell):
    exec(compile(cell, "<cell>", "exec"), names := {"__name__": "__main__"})
    return names["f"]


@pytest.mark.parametrize("place", CELLS)
def test_an_edit_in_a_notebook(place):
    one, same, two = (logic_digest(in_a_notebook(CELLS[place].replace("EDIT", x))) for x in ("1", "1", "2"))
    assert one == same != two
    assert one == logic_digest(in_a_notebook("# a note\nSTEPS = 5\n" + CELLS[place].replace("EDIT", "1")))


@pytest.mark.parametrize("cell", STATEFUL)
def test_state_is_no_edit(cell):
    before = logic_digest(function := in_a_notebook(cell))
    function(1)
    assert logic_digest(function) == before


def test_a_file_its_sibling_and_the_clock(tmp_path):
    def digest(limit, note=""):
        (tmp_path / "the_limits.py").write_text(f"LIMIT = {limit}\n")
        source = f"import time\nfrom the_limits import LIMIT\nNOW = time.time()\ndef f(xs): return NOW, LIMIT  # {note}"
        (tmp_path / "timed.py").write_text(source)
        return logic_digest(import_function(f"{tmp_path}/timed.py:f", "reward"))

    assert digest(1) == digest(1, "run again") != digest(2)
