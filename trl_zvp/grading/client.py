"""Compare answers in a child process, so that one which stalls SymPy can be given up.

math-verify's own timeout needs signals, and so the main thread.
"""

import functools
import os
import threading

from trl_zvp.grading.worker import compare_within
from trl_zvp.workers import Worker, WorkerDied

TIMEOUT_SECONDS = 3.0
# SymPy iterates over sets, so a fixed hash seed keeps verdicts the same in every process.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class GradingClient:
    """Safe to use from any thread, and after a fork."""

    def __init__(self) -> None:
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def compare(self, gold: str, parts: list[str]) -> bool | None:
        """Whether the answer is the gold one, or `None` if it ran out of time or memory, or killed the worker."""
        with self._lock:
            try:
                verdict = self._worker.run(functools.partial(compare_within, TIMEOUT_SECONDS, gold, parts))
            except WorkerDied:
                return None
            if verdict is None:
                self.close()
            return verdict

    def close(self) -> None:
        """End the worker. The next comparison starts another."""
        self._worker.close()

    def _forget(self) -> None:
        self._lock, self._worker = threading.Lock(), Worker(_ENVIRONMENT)
