"""`make gpu-report`, on a CPU. `make gpu-report DEVICE=cpu` rehearses it in whole."""

import configparser
import json
import time

import psutil
import pytest
from packaging.requirements import Requirement

from benchmarks import gpu_report, workload
from benchmarks.gpu_report import Outcome
from tests.support import ROOT

PYTEST_OUTPUT = """
tests/a.py::test_one[cuda-a b] PASSED [ 25%]
tests/a.py::test_two FAILED [ 50%]
tests/a.py::test_three SKIPPED (no cutedsl) [ 75%]
tests/a.py::test_four
"""


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_the_report_goes_on_past_failures(tmp_path, monkeypatch):
    def run(arguments, seconds):
        if arguments == gpu_report.TESTS:
            return Outcome(PYTEST_OUTPUT, "it was stopped after 9 s")
        if arguments[-1] == "ZVPTrainer":
            return Outcome("", "torch.OutOfMemoryError: a | b")
        return Outcome(f"noise\nRESULT {json.dumps(gpu_report.measure(arguments[-1], 'cpu'))}\nnoise", None)

    monkeypatch.setattr(gpu_report, "run", run)
    monkeypatch.setattr(workload, "GROUP", 2)
    assert not gpu_report.report("cpu", tmp_path / "report.md")
    page = (tmp_path / "report.md").read_text()
    stock, failed, wide = (line[2:-2].split(" | ") for line in page.splitlines() if "Trainer" in line[:14])
    assert "A rehearsal on a CPU, with torch" in page
    assert (stock[4], stock[7], wide[7]) == ("1.00", "trl, padded", "liger, packed")
    assert failed[7] == "failed: torch.OutOfMemoryError: a / b"
    assert page.endswith(
        "1 failed, 1 passed, 1 skipped. It failed: it was stopped after 9 s.\n- `tests/a.py::test_two`\n"
    )


def test_a_part_that_fails_gives_its_error():
    assert gpu_report.run(["-c", "raise KeyError('x')"], 60).failure == "KeyError: 'x'"
    assert gpu_report.run(["-c", "import os; os._exit(9)"], 60).failure == "it ended with status 9"


def test_a_part_that_hangs_is_ended_with_its_children():
    code = "import subprocess; child = subprocess.Popen(['sleep', '60']); print(child.pid); child.wait()"
    output, failure = gpu_report.run(["-S", "-c", code], 1)
    assert failure == "it was stopped after 1 s"
    time.sleep(0.2)
    assert not psutil.pid_exists(int(output)) or psutil.Process(int(output)).status() == psutil.STATUS_ZOMBIE


def test_the_wheels_meet_the_packages_requirements():
    text, setup = (ROOT / "benchmarks" / "gpu-wheels.txt").read_text(), configparser.ConfigParser()
    pins = dict(line.split("==") for line in text.splitlines() if not line.startswith("#"))
    in_the_image = " ".join(line for line in text.lower().splitlines() if line.startswith("#"))
    setup.read(ROOT / "setup.cfg")
    for needed in map(Requirement, setup["options"]["install_requires"].strip().splitlines()):
        if needed.name in pins:
            assert pins[needed.name] in needed.specifier
        else:
            assert needed.name.lower() in in_the_image
