"""An advantage rule takes `Responses`, and returns a `(B,)` or `(B, T)` tensor. `trl_zvp.choices` names them."""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])


def row_wise(rule: Rule) -> Rule:
    """Promise that a response's advantage doesn't depend on the others in its micro-batch.

    The trainer may then cut the micro-batches as it likes. It also calls the rule once before the forward pass, with
    NaN for every entropy, and skips the responses that get exactly 0 even so.
    """
    vars(rule)["row_wise"] = True
    return rule
