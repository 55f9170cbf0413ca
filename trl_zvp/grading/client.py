"""Keeps one grading worker for this process, and replaces it when it dies.

math-verify's timeout needs signals, and so the main thread. `multiprocessing` would run an unguarded script again.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

TIMEOUT_SECONDS = 3.0
_PACKAGE_PARENT = str(Path(__file__).parents[2])
# SymPy iterates over sets, so a fixed hash seed keeps verdicts the same in every process.
_WORKER_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class GradingClient:
    """Safe to use from any thread, and after a fork."""

    _worker: subprocess.Popen[str] | None

    def __init__(self) -> None:
        self._forget()
        atexit.register(self.close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def compare(self, gold: str, parts: list[str]) -> bool | None:
        """Whether the answer is the gold one, or `None` if it ran out of time or memory, or killed the worker."""
        with self._lock:
            try:
                if self._worker is None or self._worker.poll() is not None:
                    self._start()
                reply = self._exchange(json.dumps([gold, parts, TIMEOUT_SECONDS]) + "\n")
            except BaseException:
                self.close()  # after Ctrl-C, the pending reply would be taken for the next one
                raise
            verdict = json.loads(reply or "null")
            if verdict is None:
                self.close()
            return verdict

    def close(self) -> None:
        """End the worker. The next comparison starts another."""
        worker, self._worker = self._worker, None
        if worker is not None:
            with contextlib.suppress(OSError), worker:
                worker.kill()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._worker = None

    def _start(self) -> None:
        self.close()
        # The parent's import path finds this package however it was installed. -P keeps the user's files off it.
        path = os.pathsep.join(entry for entry in [*sys.path[1:], _PACKAGE_PARENT] if entry)
        self._worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "trl_zvp.grading.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **_WORKER_ENVIRONMENT, "PYTHONPATH": path},
        )
        if not self._exchange(""):
            raise RuntimeError("The grading worker failed to start. Its error is above.")

    def _exchange(self, request: str) -> str:
        """The worker's next line, or "" if it has died."""
        assert self._worker and self._worker.stdin and self._worker.stdout
        try:
            self._worker.stdin.write(request)
            self._worker.stdin.flush()
        except OSError:
            return ""
        return self._worker.stdout.readline()
