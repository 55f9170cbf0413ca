"""What the grading process does. It doesn't load torch."""

import faulthandler
import functools
import logging
import os
import sys
from collections.abc import Callable

MEMORY_CAP_BYTES = 2 << 30


def compare_within(seconds: float, gold: str, parts: list[str]) -> bool | None:
    """`None` where the answer is too much to grade. After `seconds`, the process ends."""
    is_equivalent = _load_grader()
    with open(os.devnull, "w") as nowhere:
        # Ends the process even inside one huge multiplication, where no Python code runs, and with no parent left.
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        try:
            return is_equivalent(gold, parts)
        except Exception:
            return None
        finally:
            faulthandler.cancel_dump_traceback_later()


@functools.cache
def _load_grader() -> Callable[[str, list[str]], bool]:
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        cap = MEMORY_CAP_BYTES if hard == resource.RLIM_INFINITY else min(hard, MEMORY_CAP_BYTES)
        resource.setrlimit(resource.RLIMIT_AS, (cap, hard))
    logging.disable()
    from trl_zvp.grading.compare import is_equivalent

    is_equivalent(r"\frac{1}{2}", ["0.5"])  # the parser's first use is slow, and shouldn't count against an answer
    return is_equivalent
