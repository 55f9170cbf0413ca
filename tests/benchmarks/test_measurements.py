"""The benchmarks' code at a tiny size. Nothing here asserts a speed."""

import sys

import pytest
import torch

from benchmarks import grading, head, loading, step
from tests.support import TINY
from trl_zvp import math_reward

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    for module in (head, loading, step):
        monkeypatch.setattr(module, "in_fresh_process", lambda function, *arguments: function(*arguments))


def table(capsys):
    rows = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert len({len(row) for row in rows}) == 1
    return rows[2:]


@on_linux
@pytest.mark.parametrize("device", DEVICES)
def test_step(capsys, device):
    step.compare(step.Work(device, 16, TINY, steps=1), repeats=1)
    rows = table(capsys)
    assert [row[0] for row in rows] == ["GRPO", "ZVP", "ZVP / GRPO"]
    for _, _, whole, *parts, _ in rows[:2]:
        assert sum(map(float, parts)) == pytest.approx(float(whole), abs=0.02)


@on_linux
@pytest.mark.parametrize("device", DEVICES)
def test_head(capsys, device):
    head.compare(head.Size(device, torch.bfloat16, 128, 8, vocabulary=1024))
    rows = table(capsys)
    assert [row[1] for row in rows] == 2 * list(head.HEADS)
    assert all(float(row[2]) > 0 for row in rows if device == "cpu" or row[1] != "Liger")


@on_linux
def test_loading(capsys, monkeypatch):
    monkeypatch.setattr(loading, "reset_peak", lambda _: 0.0)  # so few rows may take no new memory
    loading.compare(10)
    assert [row[0] for row in table(capsys)] == ["jsonl", "csv", "parquet"]


def test_near_misses():
    assert dict(grading.near_misses("7")).items() >= {"off by one": "8", "sign": "-7"}.items()
    assert dict(grading.near_misses("\\left( 1, 2 \\right)")) == {"swapped pair": "(2, 1)"}


def test_public_gold_answers_are_right_when_echoed(public_data):
    cases = [case for name in grading.FILES for case in grading.echoes(public_data / f"{name}.jsonl")]
    assert len(cases) > 3000
    assert grading.scores(math_reward, cases).count(1.0) >= 0.995 * len(cases)
