"""The benchmarks' code at a tiny size. Nothing here asserts a speed."""

import sys

import pytest
import torch

from benchmarks import generation, grading, head, loading, measure, precision, step
from benchmarks.workload import Work
from tests.support import TINY
from trl_zvp import math_reward

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    for module in (loading, measure):
        monkeypatch.setattr(module, "in_fresh_process", lambda function, *arguments: function(*arguments))


def table(capsys):
    rows = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert len({len(row) for row in rows}) == 1
    return rows[2:]


@on_linux
@pytest.mark.parametrize("device", DEVICES)
def test_step(capsys, device):
    step.compare(
        Work(device, 2, TINY | {"num_hidden_layers": 1}, prompts=1), repeats=1, rival={"per_device_train_batch_size": 4}
    )
    rows = table(capsys)
    assert [row[:2] for row in rows] == [["LoRA", "update"], ["LoRA", "step"], ["all", "update"], ["all", "step"]]
    assert all(float(row[4].split()[0]) > 0 for row in rows)


def test_the_workload_has_uneven_lengths():
    lengths = sorted(Work("cpu", 50).lengths(1))
    assert (len(lengths), lengths[15] + lengths[16], lengths[-1]) == (32, 100, 200)


@on_linux
@pytest.mark.parametrize("device", DEVICES)
def test_generation(capsys, device):
    work = Work(device, 2, TINY, sampled=True, prompts=1)
    generation.compare(work, ["GRPOTrainer", "merged adapter"])
    assert [int(row[3]) for row in table(capsys)] == [sum(work.lengths(1))] * 2


@on_linux
@pytest.mark.parametrize("device", DEVICES)
def test_head(capsys, device):
    head.compare(head.Size(device, torch.bfloat16, 128, 1024, 8))
    rows = table(capsys)
    assert [row[1] for row in rows] == 2 * list(head.RIVALS)
    assert all(float(row[2]) > 0 for row in rows if device == "cpu" or row[1] == "trl")


def test_precision(capsys):
    torch.manual_seed(0)
    precision.compare(torch.randn(50, 16), torch.randn(200, 16), 0.7)
    bf16, fp16 = (float(line.split(" | ")[2]) for line in capsys.readouterr().out.splitlines())
    assert 0 < fp16 < bf16 < 0.1


@on_linux
def test_loading(capsys, monkeypatch):
    monkeypatch.setattr(loading, "reset_peak", lambda _: 0.0)  # so few rows may take no new memory
    loading.compare(10)
    assert [row[0] for row in table(capsys)] == ["jsonl", "csv", "parquet"]


def test_near_misses():
    assert dict(grading.near_misses("7")).items() >= {"off by one": "8", "sign": "-7"}.items()
    assert dict(grading.near_misses("\\left( 1, 2 \\right)")) == {"swapped pair": "(2, 1)"}


def test_public_gold_answers_are_right_when_echoed(public_data):
    """And in other forms, and no other problem's answer is. Most echoes alone would never reach the comparator."""
    echoes = [case for name in grading.FILES for case in grading.echoes(public_data / f"{name}.jsonl")]
    assert len(echoes) > 3000
    assert grading.scores(math_reward, echoes).count(1.0) >= 0.995 * len(echoes)

    golds = [gold for gold, _ in echoes]
    restyled, fractions = grading.rewritten(golds).values()
    wrong = [case for case in grading.neighbours(golds)[::10] if grading.comparisons([case])]
    for cases, score in ((restyled[::3], 1.0), (fractions[::10], 1.0), (wrong, 0.0)):
        assert grading.comparisons(cases) >= 0.995 * len(cases) > 50
        assert grading.scores(math_reward, cases).count(score) >= 0.995 * len(cases)
