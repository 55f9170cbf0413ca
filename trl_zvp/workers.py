"""Run functions in a child process. Trials, `check` and grading all do so through `Worker`.

Unlike `multiprocessing`, loky neither forks a process that holds a GPU nor runs an unguarded script again.
"""

import multiprocessing
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future
from multiprocessing.util import Finalize
from typing import TypeVar

import psutil
from loky import ProcessPoolExecutor

T = TypeVar("T")


class WorkerDied(RuntimeError):
    """The process ended during a call."""


class Worker:
    """One child process, which serves call after call and ends with its parent.

    It starts with the first call, and again after it has died or was closed. `environment` is added to the parent's.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self._executor: ProcessPoolExecutor | None = None
        self._is_busy = False

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Start the call. Take its outcome with `result` before the next one."""
        if self._executor is not None and not _is_alive(self._pid):  # this call is not to blame
            self.close()
        executor = self._executor or self._start()
        self._is_busy = True
        return executor.submit(call)

    def result(self, future: Future[T]) -> T:
        """Wait for the call, and return or raise what it did."""
        try:
            future.exception()
        except BaseException:  # after Ctrl-C the next call must not wait for this one
            self.close()
            raise
        self._is_busy = False
        try:
            return future.result()
        except BrokenExecutor as error:
            self.close()
            status = re.search(r"\((-?\d+)\)}", str(error))
            raise WorkerDied(f"its process ended with status {status[1] if status else 'unknown'}") from error

    def run(self, call: Callable[[], T]) -> T:
        return self.result(self.submit(call))

    def close(self) -> None:
        """A busy process is killed with its children. An idle one exits, so that its libraries can flush their logs."""
        executor, self._executor = self._executor, None
        if executor is not None:
            self._at_exit.cancel()
            executor.shutdown(kill_workers=self._is_busy)
        self._is_busy = False

    def _start(self) -> ProcessPoolExecutor:
        # With a safe path, a user's `random.py` in the working directory can't stop Python from starting.
        environment = self.environment | {"PYTHONSAFEPATH": "1"}
        executor = ProcessPoolExecutor(1, initializer=_prepare_child, initargs=(os.getpid(),), env=environment)
        # A worker of a `multiprocessing.Pool` may have no children, lest they be orphaned. Ours can't be.
        parent = multiprocessing.current_process()
        is_daemon, parent.daemon = parent.daemon, False
        try:
            self._pid: int = executor.submit(os.getpid).result()  # a process that can't start fails here
        finally:
            parent.daemon = is_daemon
        # A child of `multiprocessing` waits for its own children as it exits, before it runs any `atexit` function.
        self._executor, self._at_exit = executor, Finalize(None, self.close, exitpriority=20)
        return executor


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _prepare_child(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    del os.environ["PYTHONSAFEPATH"]

    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
