"""Recognise a user's function again, or notice that it was edited.

The digest is made of source text and plain values, so it is the same under every version of Python.
"""

import argparse
import ast
import functools
import hashlib
import inspect
import linecache
import numbers
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace

from trl_zvp.redaction import is_secret, without_secrets

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARIES = ("trl_zvp", "trl", "transformers", "peft", "torch", "datasets", "accelerate", "vllm")
_MUTATORS = re.compile("append|extend|insert|add|update|setdefault|pop|popitem|remove|discard|clear")


def source_digest(function: object) -> str | None:
    """Of the source of a function, class or callable object, and of the code and values of the user's that it reaches.

    What that code changes itself, such as a count of calls, is left out. A plain function of ours or TRL's has none.
    """
    reach = _Reach()
    reach.visit("", function)
    values = [(name, text) for name, text in reach.values if name not in reach.changed]
    if not reach.sources and not values:
        return None
    return hashlib.sha256(repr([sorted(reach.sources), values]).encode()).hexdigest()[:16]


class _Reach:
    """Collects the source and the values that an object depends on, each value under the name that leads to it."""

    def __init__(self) -> None:
        self.sources: set[str] = set()
        self.values: list[tuple[str, str]] = []
        self.changed: set[str] = set()
        self._seen: dict[int, object] = {}
        self._files: set[Path] = set()

    def visit(self, name: str, value: object) -> None:
        if is_secret(name):  # a new key is no edit
            return
        if value is None or isinstance(value, str | bytes | numbers.Number | Enum | Path):
            self.values.append((name, without_secrets(repr(value))))
        elif isinstance(value, re.Pattern):
            self.visit(name, (value.pattern, value.flags))
        elif isinstance(value, set | frozenset):
            self.visit(name, sorted(value, key=repr))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._visit_parts(name, value)

    def _visit_parts(self, name: str, value: object) -> None:
        if isinstance(value, dict):
            self.visit(name, [pair for pair in value.items() if not is_secret(pair[0])])
        elif isinstance(value, list | tuple):
            self.values.append((name, f"{len(value)} items"))
            for item in value:
                self.visit(name, item)
        elif isinstance(value, functools.partial):
            self.visit(name, (value.func, value.args, value.keywords))
        elif inspect.ismethod(value):
            self.visit(name, (value.__func__, value.__self__))
        elif isinstance(value, property):
            self.visit(name, value.fget)
        elif isinstance(value, FunctionType):
            self._visit_function(name, value)
        elif inspect.ismodule(value):
            self._visit_file(getattr(value, "__file__", None) or "")
        elif hasattr(type(value), "tobytes"):  # an array
            self.visit(name, value.tobytes())  # type: ignore[attr-defined]
        elif isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            self.visit(name, value.__wrapped__)
        else:
            self._visit_object(value, is_given=not name)

    def _visit_object(self, value: object, is_given: bool) -> None:
        """A library's object, such as a client or a model, is passed over, unless it is the reward itself."""
        kinds = list(filter(_is_users_class, (value if isinstance(value, type) else type(value)).__mro__))
        for owner in [*kinds, value] if kinds or (is_given and not hasattr(value, "forward")) else ():
            for name, item in sorted(getattr(owner, "__dict__", {}).items()):
                if not name.startswith("__") or isinstance(item, FunctionType):
                    self.visit(name, item)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        code = function.__code__
        if code.co_filename == "<string>" and code.co_name.startswith("__"):  # a dataclass generated it
            return
        is_a_librarys = str(function.__module__).partition(".")[0] in _LIBRARIES
        if not _is_installed(code.co_filename):
            self._visit_source(function)
        elif not name and not is_a_librarys:  # the reward itself, which the user has installed
            self._read(Path(code.co_filename))
        elif name and not hasattr(function, "__wrapped__"):  # a library's helper, and no decorator or factory
            return
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is still empty
                self.visit(variable, cell.cell_contents)

    def _visit_source(self, function: FunctionType) -> None:
        codes, tree = list(_codes(function.__code__)), _function_tree(function)
        names = {name for code in codes for name in code.co_names}
        used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        if function.__module__ != "__main__" and os.path.isfile(codes[0].co_filename):
            self._visit_file(codes[0].co_filename)
            # The file's text holds its constants. Their values may come from the clock or the environment.
            used = {name: item for name, item in used.items() if not isinstance(item, str | float | int | Path | None)}
        else:  # a script or a notebook, whose other lines are settings that may change
            self.sources.add(repr(_outline(tree) if tree else _bytecode(codes)))
        if function.__name__ not in ("__init__", "__post_init__"):
            self.changed |= _changed_names(tree)
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        for name, value in sorted((used | defaults).items()):
            if isinstance(value, SimpleNamespace | argparse.Namespace):
                value = {key: item for key, item in vars(value).items() if key in names}
            self.visit(name, value)

    def _visit_file(self, path: str) -> None:
        """A file of the user's, and all others that it imports."""
        if not path.endswith(".py") or not os.path.isfile(path):
            return
        file = Path(path).resolve()
        if file in self._files or _is_installed(str(file)):
            return
        self._files.add(file)
        for imported in _imported_files(self._read(file), file):
            self._visit_file(imported)

    def _read(self, file: Path) -> list[ast.Import | ast.ImportFrom]:
        """Returns the file's imports."""
        try:
            outline, imports = _parsed(file.read_bytes())
        except (OSError, SyntaxError):  # it is being edited
            outline, imports = _parsed(b"")
        self.sources.add(outline)
        return imports


@functools.lru_cache(maxsize=256)
def _parsed(source: bytes) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    """Its outline and its imports, also those inside a function that hasn't run yet."""
    tree = ast.parse(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return repr(_outline(tree)), imports


def _is_installed(path: str) -> bool:
    if path.startswith(_STANDARD_LIBRARY) or re.search(r"(site|dist)-packages|^<frozen", path):
        return True
    return os.path.isfile(path) and any(map(_holds_a_library, Path(path).absolute().parents))


@functools.cache
def _holds_a_library(folder: Path) -> bool:
    """A clone of one that we build on, or the target of `pip install --target`."""
    if folder.name in _LIBRARIES and getattr(find_spec(folder.name), "origin", None) == str(folder / "__init__.py"):
        return True
    return str(folder) in sys.path and any(folder.glob("*.dist-info"))


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and not _is_installed(file))


def _codes(code: CodeType) -> Iterator[CodeType]:
    """With those of its comprehensions, lambdas and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _function_tree(function: FunctionType) -> ast.AST | None:
    """`None` where Python has kept no source, as for `exec`."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        found = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef):
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
                if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                    found.append(node)
        return ast.Module(found, []) if found else None  # type: ignore[arg-type]
    return None


def _bytecode(codes: list[CodeType]) -> list[object]:
    return [[c.co_code, c.co_names, [x for x in c.co_consts if not isinstance(x, CodeType)]] for c in codes]


def _outline(node: object) -> object:
    """A syntax tree without what differs between versions of Python: their empty fields and empty texts."""
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    return type(node).__name__, [(name, _outline(item)) for name, item in fields.items() if item not in (None, [])]


def _changed_names(tree: ast.AST | None) -> set[str]:
    """The variables and attributes that this code assigns, or whose content it changes."""
    names: set[str] = set()
    for node in ast.walk(tree) if tree else ():
        target: ast.AST | None = None
        if isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.Attribute) and _MUTATORS.fullmatch(node.attr):
            target = node.value
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute):
            names.add(target.attr)
        elif isinstance(target, ast.Name):
            names.add(target.id)
    return names


def _imported_files(imports: list[ast.Import | ast.ImportFrom], file: Path) -> Iterator[str]:
    """Where each import may lie."""
    places = [root for root in map(os.path.abspath, sys.path) if not _is_installed(os.path.join(root, ""))]
    for node in imports:
        level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for root in [str(file.parents[level - 1])] if level else [str(file.parent), *places]:
            for module in [package, *(f"{package}.{alias.name}" for alias in node.names)]:
                if module or level:
                    place = os.path.join(root, *filter(None, module.split(".")))
                    yield from (f"{place}.py", os.path.join(place, "__init__.py"))
