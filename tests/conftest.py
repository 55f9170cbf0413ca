import gc
import os
import tempfile
from pathlib import Path

from tests.hub_server import StandInHub

# The Hub client reads these as it is imported. No test reaches the real Hub, or sees the developer's token.
_HUB, _HOME = StandInHub(), tempfile.TemporaryDirectory()
os.environ.update(HF_ENDPOINT=_HUB.url, HF_HOME=_HOME.name, HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", NO_PROXY="127.0.0.1")
for _name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
    os.environ.pop(_name, None)

import pytest
import torch

from tests.support import TOKENIZER, tiny_model
from tests.worker import Jobs
from trl_zvp.commands import pool


def pytest_collection_finish():
    gc.freeze()  # each call of `train` collects garbage, and would walk all of the libraries' objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("TRL_ZVP_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; set TRL_ZVP_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-model")
    tiny_model().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def hub():
    _HUB.reset()
    return _HUB


@pytest.fixture
def problem_file(tmp_path):
    path = tmp_path / "sums.csv"
    path.write_text("problem,answer\n" + "".join(f"What is {a}+1?,{a + 1}\n" for a in range(8)))
    return str(path)


@pytest.fixture(scope="session")
def warm_worker():
    """A process takes seconds to import the libraries, so the tests share one."""
    (worker,) = pool.Pool([None]).workers
    yield worker
    worker.close()


@pytest.fixture
def started(monkeypatch, warm_worker):
    """`compare`, `tune` and `check` take the warm worker as their first, and leave it running. Gives their `Jobs`."""
    jobs, start, submit = Jobs(), pool.Pool.__init__, pool._submit

    def start_warm(self, *args):
        start(self, *args)
        warm_worker.environment = self.workers[0].environment
        self.workers[0] = warm_worker

    def note_and_submit(worker, job, folder):
        jobs.append((folder.name, worker.environment.get("CUDA_VISIBLE_DEVICES")))
        return submit(worker, jobs.patched(job), folder)

    monkeypatch.setattr(pool.Pool, "__init__", start_warm)
    monkeypatch.setattr(pool.Pool, "close", lambda self: [worker.close() for worker in self.workers[1:]])
    monkeypatch.setattr(pool, "_submit", note_and_submit)
    return jobs
