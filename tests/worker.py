"""See the jobs that a command gives to its worker processes, and change what those processes do."""

from functools import partial

import pytest


class Jobs(list):
    """The name of each job's folder, and its GPU."""

    _patches = ()

    def patch(self, function):
        """The worker calls `function(monkeypatch)` before each later job, and undoes that after it."""
        self._patches = (*self._patches, function)

    def patched(self, job):
        return partial(_run_patched, self._patches, job)


def _run_patched(patches, job):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for function in patches:
            function(monkeypatch)
        return job()
