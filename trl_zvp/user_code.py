"""Import a user's function from a path that they gave."""

import os
import runpy
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from trl_zvp.errors import InputError


def import_function(path: str, role: str) -> Callable[..., Any]:
    """The function at `package.module.name`, `package.module:name` or `file.py:name`. A bare name is one of ours."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # a console script, unlike `python -m`, doesn't look here
    file, _, name = path.rpartition(":")
    try:
        function = (
            runpy.run_path(file)[name]
            if file.endswith(".py")
            else resolve_name(f"trl_zvp:{path}" if path.isidentifier() else path)
        )
    except (ImportError, AttributeError, KeyError, OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"Can't import the {role} {path!r} ({type(error).__name__}: {error}). Write module.function or "
            "file.py:function."
        ) from error
    if not callable(function):
        raise InputError(f"The {role} {path!r} is a {type(function).__name__}, not a function.")
    return function
