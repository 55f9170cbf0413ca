"""Recognise a user's function again, or notice that it was edited."""

import ast
import dis
import functools
import hashlib
import inspect
import numbers
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

_INSTALLED = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})
_MUTATIONS = {"append", "extend", "add", "update", "setdefault", "pop", "clear"}


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_library(function: Any) -> bool:
    return str(function.__module__).partition(".")[0] in ("trl", "trl_zvp", "torch")


def _file_text(path: str) -> str:
    """Without comments and layout."""
    return ast.unparse(ast.parse(Path(path).read_bytes()))


def code_digest(function: Any) -> str:
    """Of the function's own file or bytecode, but not of a release of ours or TRL's. Every release has stored this."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "reset", function) if inspect.isclass(function) else function  # an environment
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code = getattr(function, "__code__", None)
    if code is None or _is_library(function):
        return "built in"
    if function.__module__ != "__main__" and os.path.isfile(code.co_filename):
        return _hashed(_file_text(code.co_filename))
    # A script or a notebook's cell, whose other lines are settings that may change.
    return _hashed(str([code.co_code, code.co_names, [c for c in code.co_consts if isinstance(c, str | int | float)]]))


def logic_digest(function: Any) -> str:
    """Also of all that the function reaches: defaults, closures, constants, attributes, and helpers in any file."""
    return _hashed("\n".join(_parts(function, set())))


def _codes(code: CodeType) -> list[CodeType]:
    """With those of its comprehensions, lambdas and inner functions."""
    return [code, *(inner for const in code.co_consts if isinstance(const, CodeType) for inner in _codes(const))]


def _parts(value: Any, seen: set[int]) -> Iterator[str]:
    if value is None or isinstance(value, str | bytes | numbers.Number | re.Pattern):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted("".join(_parts(item, seen)) for item in value)
    elif isinstance(value, tuple | list | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _parts(item, seen)
    elif id(value) not in seen:
        seen.add(id(value))
        yield from _parts(_reached_from(value), seen)


def _reached_from(value: Any) -> Any:
    """What decides how `value` behaves. What its own code changes, such as a count of calls, doesn't."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.ismodule(value):
        path = getattr(value, "__file__", None) or ""
        return _file_text(path) if path.endswith(".py") and os.path.isfile(path) and _is_users(path) else None
    if hasattr(value, "__wrapped__") and not inspect.isfunction(value):
        return value.__wrapped__
    if inspect.isfunction(value):
        return _reached_from_function(value)
    kind = value if inspect.isclass(value) else type(value)
    members = {name: item for base in reversed(kind.__mro__) for name, item in vars(base).items()}
    methods = {n: f for n, f in members.items() if inspect.isfunction(f) and _is_users(f.__code__.co_filename)}
    if not methods:  # of a library, such as a client or a model
        return None
    stored = _stored([code for name, f in methods.items() if "init__" not in name for code in _codes(f.__code__)])
    attributes = members | ({} if value is kind else getattr(value, "__dict__", {}))
    return methods, {
        name: item for name, item in attributes.items() if name[:2] != "__" and _is_fixed(name, item, stored)
    }


def _reached_from_function(function: Any) -> Any:
    codes = _codes(function.__code__)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    named = {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
    own: Any = None
    if _is_users(path := function.__code__.co_filename) and not _is_library(function):
        used = {n: function.__globals__[n] for code in codes for n in code.co_names if n in function.__globals__}
        own = [(c.co_code, c.co_names, [x for x in c.co_consts if not isinstance(x, CodeType)]) for c in codes]
        if function.__module__ != "__main__" and os.path.isfile(path):
            # Its text holds a file's constants. Their values may come from the clock or the environment.
            used = {n: x for n, x in used.items() if inspect.isroutine(x) or inspect.isclass(x) or inspect.ismodule(x)}
            own = _with_siblings(Path(path))
        named, own = named | used, (own, function.__defaults__, function.__kwdefaults__)
    stored = _stored(codes)
    return own, {name: item for name, item in named.items() if _is_fixed(name, item, stored)}


def _with_siblings(file: Path) -> list[str]:
    """The text of a file, and of those beside it that it imports."""
    nodes = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.alias | ast.ImportFrom)]
    names = {str(node.name if isinstance(node, ast.alias) else node.module).rpartition(".")[2] for node in nodes}
    return [
        _file_text(str(path)) for path in [file, *(file.with_name(f"{n}.py") for n in sorted(names))] if path.is_file()
    ]


def _is_users(path: str) -> bool:
    return not re.search(r"(site|dist)-packages|^<frozen|[\\/]trl_zvp[\\/]", path) and not path.startswith(_INSTALLED)


def _stored(codes: list[CodeType]) -> set[str]:
    """The names that this code assigns, and "[]" if it may change a list, dictionary or set."""
    steps = [step for code in codes for step in dis.get_instructions(code)]
    mutates = any(
        step.opname == "STORE_SUBSCR" or (isinstance(step.argval, str) and step.argval in _MUTATIONS) for step in steps
    )
    names = {step.argval for step in steps if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")}
    return names | ({"[]"} if mutates else set())


def _is_fixed(name: str, value: Any, stored: set[str]) -> bool:
    return name not in stored and not ("[]" in stored and isinstance(value, list | dict | set))
