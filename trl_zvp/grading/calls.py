"""Call a user's reward function so that each of its faults names it."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sized
from contextlib import contextmanager
from typing import Any

from trl_zvp.errors import InputError

_NOTE = "This error arose in the reward function "
_FROM_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "environments")


def require_columns(function: Callable[..., object], name: str, columns: Collection[str]) -> None:
    """Raise if `function` needs an argument that neither TRL nor the data gives."""
    parameters = inspect.signature(function).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if missing := [column for column in needed if column not in (*_FROM_TRL, *columns)]:
        hint = " load_problems makes it from your answers." if missing[0] == "solution" else ""
        raise InputError(
            f"The reward function {name} needs a column {missing[0]!r}, and the data has "
            f"{[column for column in columns if column not in _FROM_TRL]}.{hint}"
        )


def arose_in_reward(error: BaseException) -> bool:
    """Whether the traceback shows the user's own code, and so is worth printing."""
    return not isinstance(error, InputError) and any(_NOTE in note for note in getattr(error, "__notes__", ()))


def checked(function: Callable[..., Any], name: str, is_async: bool) -> Callable[..., object]:
    """`function`, with its arguments and its result checked."""

    def call(completions: Sized, **others: object) -> list[object]:
        with _named_in_errors(function, name, others):
            return _numbers(name, len(completions), function(completions=completions, **others))

    async def call_async(completions: Sized, **others: object) -> list[object]:
        with _named_in_errors(function, name, others):
            return _numbers(name, len(completions), await function(completions=completions, **others))

    return call_async if is_async else call


@contextmanager
def _named_in_errors(function: Callable[..., object], name: str, columns: Collection[str]) -> Iterator[None]:
    require_columns(function, name, columns)
    try:
        yield
    except Exception as error:
        error.add_note(f"{_NOTE}{name}.")
        raise


def _plain(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _numbers(name: str, count: int, returned: object) -> list[object]:
    result = _plain(returned)
    is_sequence = hasattr(result, "__iter__") and not isinstance(result, str | dict)
    rows = map(_plain, result if is_sequence else [result])
    values = [row[0] if isinstance(row, list) and len(row) == 1 else row for row in rows]  # from the shape (B, 1)
    given = (value for value in values if value is not None)
    odd = [value for value in given if isinstance(value, str) or not hasattr(value, "__float__")]
    if odd or not is_sequence or len(values) != count:
        found = f"{(odd or values)[0]!r:.60}" if odd or not is_sequence else f"{len(values)} values"
        raise InputError(
            f"The reward function {name} returned {found}. It must return a list with a number or None for each of "
            f"the {count} completions."
        )
    return values
