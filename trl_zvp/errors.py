"""The package's exceptions and warning, and the checks on settings that raise them."""

import math
import warnings
from collections.abc import Collection
from numbers import Integral, Real


class InputError(ValueError):
    """A setting or file that the user can mend. The command line prints it without a traceback."""


class SamplingLimitError(RuntimeError):
    """Dynamic sampling ran out of rounds before it had a batch of mixed groups."""


class NoVerdictError(RuntimeError):
    """Runs failed, and too few are left to compare or to choose from."""


class CheckError(RuntimeError):
    """`trl-zvp check` found that a recipe doesn't fit, fails, or has a wrong gradient."""


class ZVPWarning(UserWarning):
    """A setting or a sign in training that deserves a look."""


def warn(message: str) -> None:
    warnings.warn(message, ZVPWarning, stacklevel=2)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in list(choices):
        raise InputError(f"{name}={value!r} is not valid. Choose from: {', '.join(map(repr, choices))}.")


def require_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    """Raise unless `value` is a finite number in `[low, high]`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and low <= number <= high):
        limits = [f" {sign} {limit:g}" for sign, limit in ((">=", low), ("<=", high)) if math.isfinite(limit)]
        raise InputError(f"{name}={value!r} is not valid. It must be a finite number{' and'.join(limits)}.")


def require_count(name: str, value: object, low: int = 1) -> None:
    """Raise unless `value` is a whole number of at least `low`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise InputError(f"{name}={value!r} is not valid. It must be a whole number >= {low}.")
