"""Workers, as real processes."""

import builtins
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import make_trainer
from tests.vllm_stand_in import vllm_stand_in
from trl_zvp import InputError, math_reward
from trl_zvp.commands.pool import Failure, Pool, retire_worker, share_gpus
from trl_zvp.user_code import import_function
from trl_zvp.workers import Worker, WorkerDied


def test_a_worker_serves_several_calls_and_is_replaced_when_it_dies():
    worker = Worker({"OWN": "1"})
    first = worker.run(os.getpid)
    assert worker.run(lambda: (os.getpid(), os.environ["OWN"])) == (first, "1") and first != os.getpid()
    with pytest.raises(WorkerDied, match="status -9"):
        worker.run(partial(os.kill, first, signal.SIGKILL))
    second = worker.run(os.getpid)
    worker.submit(partial(time.sleep, 600))
    worker.close()
    assert second != first and not psutil.pid_exists(second)


def test_a_users_file_with_the_name_of_a_standard_module_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("argparse.py").write_text("raise SystemExit(3)")
    worker = Worker({})
    assert worker.run(os.getcwd) == os.getcwd()
    worker.close()


def test_a_busy_worker_and_its_own_worker_end_with_a_killed_script(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time\nfrom trl_zvp.workers import Worker\nprint('began', flush=True)\n"
        "def work():\n    inner = Worker({})\n    print(os.getpid(), inner.run(os.getpid), flush=True)\n"
        "    time.sleep(600)\nWorker({}).run(work)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **pipes) as script:
        assert script.stdout.readline() == "began\n"
        assert len(script.stdout.readline().split()) == 2
        script.kill()
        assert script.communicate(timeout=60)[0] == ""  # the pipe ends once no process holds it


def test_a_job_finds_nothing_of_the_last_but_the_libraries(tmp_path, monkeypatch, started):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "0")
    Path("counts.py").write_text("calls = []\ndef count():\n    calls.append(1)\n    return len(calls)\n")

    def job():
        found = os.getpid(), import_function("counts.py:count", "reward")(), os.getenv("RANK"), os.getenv("MASTER_PORT")
        os.environ.update(RANK="1", MASTER_PORT="29500")
        print("graded", math_reward([r"\boxed{2/4}"], ["0.5"]))
        return found

    first, second = dict(Pool([None]).run({tmp_path / "a": job, tmp_path / "b": job})).values()
    assert first == second and first[1:] == (1, None, "0") and first[0] != os.getpid()
    assert Path("a/log.txt").read_text() == Path("b/log.txt").read_text() == "graded [1.0]\n"


def test_a_worker_stays_only_if_every_model_is_freed(tmp_path, monkeypatch, started, warm_worker, model_dir):
    def train():
        with vllm_stand_in():
            trainer = make_trainer(tmp_path, model=model_dir, use_vllm=True)
            trainer.train()
            trainer.close()

    pool, closed = Pool([None]), []
    pool.run_one(os.getpid, tmp_path)
    monkeypatch.setattr(warm_worker, "close", lambda: closed.append(True))
    assert pool.run_one(train, tmp_path) is None and not closed
    pool.run_one(lambda: setattr(builtins, "kept", torch.nn.Linear(1, 1)), tmp_path)
    assert closed


def test_failures_and_two_gpus(tmp_path, monkeypatch, started):
    def fail(error):
        raise error(f"https://me:hunter2@host/ on {os.environ['CUDA_VISIBLE_DEVICES']}")

    def retire():
        retire_worker()
        return os.getpid()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with monkeypatch.context() as two_gpus:
        two_gpus.setattr(torch.cuda, "device_count", lambda: 2)
        assert share_gpus(3) == ["3", "5", "3"]
        pool = Pool(share_gpus(None))
    jobs = {"a": partial(fail, KeyError), "b": retire, "c": partial(fail, InputError)}
    outcomes = {folder.name: outcome for folder, outcome in pool.run({tmp_path / name: jobs[name] for name in jobs})}
    assert started[:2] == [("a", "3"), ("b", "5")] and not psutil.pid_exists(outcomes["b"])
    assert outcomes["a"] == Failure("KeyError: 'https://***@host/ on 3'") and outcomes["c"].is_bad_input
    log = (tmp_path / "a" / "log.txt").read_text()
    assert "in fail" in log and "hunter2" not in log
