"""Import the user's reward functions."""

import os
import runpy
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from trl_zvp.errors import InputError
from trl_zvp.grading.reward import math_reward


def import_reward(path: str) -> Callable[..., Any]:
    """The function at `package.module.name`, `package.module:name` or `file.py:name`; `math_reward` is ours."""
    if path == "math_reward":
        return math_reward
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # a console script, unlike `python -m`, doesn't look here
    file, _, name = path.rpartition(":")
    try:
        function = runpy.run_path(file)[name] if file.endswith(".py") else resolve_name(path)
    except (ImportError, AttributeError, KeyError, OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"Can't import the reward function {path!r} ({type(error).__name__}: {error}). Write module.function, "
            "file.py:function or math_reward."
        ) from error
    if not callable(function):
        raise InputError(f"The reward {path!r} is a {type(function).__name__}, not a function.")
    return function
