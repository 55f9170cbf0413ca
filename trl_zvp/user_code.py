"""Import a user's function from a path that they gave, and find the path of one."""

import ast
import inspect
import os
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib import invalidate_caches
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from trl_zvp.errors import InputError
from trl_zvp.redaction import is_secret, without_secrets

_SOURCES: dict[str, bytes] = {}  # of the files that were imported, by module


def _import_file(file: Path) -> ModuleType:
    """The module that `import` would give, so that it is picklable and finds its siblings. An edit runs it again."""
    source, root, name = file.read_bytes(), file.parent, file.stem
    if Path(getattr(sys.modules["__main__"], "__file__", "")).resolve() == file:
        return sys.modules["__main__"]
    while (root / "__init__.py").is_file():
        root, name = root.parent, f"{root.name}.{name}"
    sys.path += {str(root)} - set(sys.path)
    invalidate_caches()
    found = None
    with suppress(ImportError, ValueError):
        found = find_spec(name)
    if not (found and found.origin and Path(found.origin).resolve() == file):  # another module has that name
        name = f"{file.stem.replace('.', '_')}_{zlib.crc32(bytes(file)):08x}"
    if name not in sys.modules or _SOURCES.setdefault(name, source) != source:
        module = sys.modules[name] = module_from_spec(spec_from_file_location(name, file))  # type: ignore[arg-type]
        _SOURCES[name] = b""  # so that one which fails runs again
        exec(compile(source, file, "exec"), vars(module))  # Python's cached bytecode can miss a quick edit
        _SOURCES[name] = source
    return sys.modules[name]


def _call(factory: Callable[..., object], arguments: str) -> Any:
    call: Any = ast.parse(f"f{arguments}", mode="eval").body
    for name in list(inspect.signature(factory).parameters)[: len(call.args)] if call.args else ():
        if is_secret(name):  # only by its name can it be kept out of what is stored
            raise InputError(f"Give {name} to {getattr(factory, '__name__', 'the factory')} by name, as {name}=...")
    return factory(*map(ast.literal_eval, call.args), **{k.arg: ast.literal_eval(k.value) for k in call.keywords})


def import_function(path: str, role: str) -> Callable[..., Any]:
    """The function at `package.module.name`, `package.module:name` or `file.py:name`. A bare name is one of ours.

    With `(name=value, ...)` after it, the path names a factory, which is called with those literal values.
    """
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # a console script, unlike `python -m`, doesn't look here
    target, arguments = re.fullmatch(r"(.*?\w)(\(.*\))?|.*", path, re.DOTALL).groups("")  # type: ignore[union-attr]
    file, _, name = target.rpartition(":")
    try:
        if file.endswith(".py"):
            function = getattr(_import_file(Path(file).resolve()), name)
        else:
            function = resolve_name(f"trl_zvp:{target}" if target.isidentifier() else target)
        if arguments:
            function = _call(function, arguments)
    except InputError:
        raise
    except (ImportError, AttributeError, KeyError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"Can't import the {role} {without_secrets(path)!r} ({type(error).__name__}: {error}). Write "
            "module.function or file.py:function, or for a factory module.function(name=value)."
        ) from error
    if not callable(function):
        raise InputError(f"The {role} {without_secrets(path)!r} is a {type(function).__name__}, not a function.")
    return function


def import_path(function: object) -> str | None:
    """Where another process finds `function`. `None` for a closure, or one in the running script."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module is None or module.__name__ == "__main__":
        return None
    place = module.__name__ if module.__package__ else getattr(module, "__file__", None)
    name = getattr(function, "__name__", "")
    return f"{place}:{name}" if place and getattr(module, name, None) is function else None
