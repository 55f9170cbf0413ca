"""An edit of a reward is noticed wherever it lies, and the reward's own running is not taken for one."""

import itertools
import linecache

import pytest

from trl_zvp import math_reward
from trl_zvp.source_digest import source_digest
from trl_zvp.user_code import import_function

CELLS = {
    "comprehension": "def f(xs): return [x * EDIT for x in xs]",
    "default": "def f(xs, k=EDIT): return k",
    "keyword default": "K = EDIT\ndef f(xs, *, k=[K]): return k",
    "helper": "def g(): return EDIT\ndef f(xs): return g()",
    "global": "LIMIT = EDIT\ndef f(xs): return [x < LIMIT for x in xs]",
    "table": "POINTS = {'a': EDIT}\ndef f(xs): return POINTS['a']",
    "table beside a list that grows": "POINTS = [EDIT]\ndef f(xs):\n out = []\n out.append(POINTS[0])\n return out",
    "set": "GOOD = {'a', 'bEDIT'}\ndef f(xs): return xs in GOOD",
    "array": "import numpy\nW = numpy.array([EDIT])\ndef f(xs): return W",
    "pattern": "import re\nP = re.compile('a' * 300 + 'EDIT')\ndef f(xs): return P.match(xs)",
    "flags": "import argparse\nargs = argparse.Namespace(k=EDIT)\ndef f(xs): return args.k",
    "closure": "def make(k): return lambda xs: k\nf = make(EDIT)",
    "partial": "import functools\nf = functools.partial(lambda xs, k: k, k=EDIT)",
    "attribute": "class J:\n def __init__(s, k): s.k = k\n def __call__(s, xs): return s.k\nf = J(EDIT)",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C:\n k: int\nc = C(EDIT)\ndef f(xs): return c.k",
    "method": "class J:\n def g(s): return EDIT\n def f(s, xs): return s.g()\nf = J().f",
    "static method": "class J:\n @staticmethod\n def g(): return EDIT\n def f(s, xs): return s.g()\nf = J().f",
    "property": "class J:\n @property\n def g(s): return EDIT\n def f(s, xs): return s.g\nf = J().f",
    "decorated": "import functools\n@functools.cache\ndef g(): return EDIT\ndef f(xs): return g()",
    "environment": "class f:\n def reset(s): ...\n def get_reward(s): return EDIT",
    "a library's factory": "from trl.rewards import get_soft_overlong_punishment as g\nf = g(10, EDIT)",
}
STATEFUL = [
    "calls = 0\ndef f(xs):\n global calls\n calls += 1",
    "seen = []\ndef f(xs): seen.append(xs)",
    "cache = {}\ndef f(xs): cache[xs] = 1",
    "class J:\n def __init__(s): s.calls = 0\n def __call__(s, xs): s.calls += 1\nf = J()",
]
_NUMBERS = itertools.count()


def in_a_notebook(cell, keeps_source=True):
    file = f"<cell {next(_NUMBERS)}>"
    if keeps_source:
        linecache.cache[file] = len(cell), None, cell.splitlines(keepends=True), file
    exec(compile(cell, file, "exec"), names := {"__name__": "__main__"})
    return names["f"]


@pytest.mark.parametrize("keeps_source", [True, False])
@pytest.mark.parametrize("place", CELLS)
def test_an_edit_in_a_notebook(place, keeps_source):
    cells = [CELLS[place].replace("EDIT", "1"), CELLS[place].replace("EDIT", "2")]
    one, two, same = (source_digest(in_a_notebook(x, keeps_source)) for x in [*cells, f"# a\nSTEPS = 5\n{cells[0]}"])
    assert one == same != two


@pytest.mark.parametrize("cell", STATEFUL)
def test_state_is_no_edit(cell):
    before = source_digest(function := in_a_notebook(cell))
    function(1)
    assert source_digest(function) == before


def test_a_new_key_is_no_edit_and_our_own_code_has_no_digest():
    cell = "def make(api_key): return lambda xs: api_key\nf = make('KEY')"
    assert source_digest(in_a_notebook(cell)) == source_digest(in_a_notebook(cell.replace("KEY", "other")))
    assert source_digest(math_reward) is None


def test_a_file_all_that_it_imports_and_the_table_that_it_loads(tmp_path):
    def digest(limit=1, table="a", note=""):
        (tmp_path / "far").mkdir(exist_ok=True)
        (tmp_path / "far" / "limits.py").write_text(f"LIMIT = {limit}\n")
        (tmp_path / "near.py").write_text("def g():\n    from far.limits import LIMIT\n")
        (tmp_path / "table.txt").write_text(table)
        source = f"import time\nNOW, TABLE = time.time(), open('{tmp_path}/table.txt').readlines()\n"
        source += f"def f(xs):\n    import near\n    return NOW, TABLE  # {note} {table}"
        (tmp_path / "timed.py").write_text(source)
        return source_digest(import_function(f"{tmp_path}/timed.py:f", "reward"))

    assert digest() == digest(note="run again")
    assert len({digest(), digest(limit=2), digest(table="b")}) == 3


def test_a_library_outside_site_packages_is_read_only_for_a_reward_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "target" / "big-1.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "target")
    (tmp_path / "uses_big.py").write_text("def f(xs):\n    import big\n")
    digests, own = set(), set()
    for version in (1, 2):
        (tmp_path / "target" / "big.py").write_text(f"def g(xs):\n    return {version}\n")
        digests.add(source_digest(import_function(f"{tmp_path}/uses_big.py:f", "reward")))
        own.add(source_digest(import_function(f"{tmp_path}/target/big.py:g", "reward")))
    assert (len(digests), len(own)) == (1, 2) and None not in digests


def test_every_python_gives_the_same_digest():
    cell = "K = 2\ndef f(xs, *, w=0.5):\n    return [f'{x!r:>{K}} {w:.1f}' for x in xs if not x or x[0] in {'a', 'b'}]"
    assert source_digest(in_a_notebook(cell)) == "91b23098794ebe11"
