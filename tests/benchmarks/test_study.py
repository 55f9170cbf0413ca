"""The study's code at a tiny size, and the page against the committed results."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from benchmarks.study import comparisons, maze, rules
from benchmarks.study.comparisons import Study, best_rate, searched
from benchmarks.study.page import fill, write_page
from benchmarks.study.plan import CANDIDATES, CURES, FROZEN, METHODS, REGIMES, Plan
from tests.support import ROOT
from trl_zvp.store.files import read_json

COMMITTED = ROOT / "benchmarks" / "study" / "results"


def test_a_tiny_study_runs_and_resumes(tmp_path, model_dir, monkeypatch, started):
    two = {name: METHODS[name] for name in ("grpo", "zvp-fill")}
    for name, value in {"METHODS": two | {"zvp": METHODS["zvp"]}, "CANDIDATES": {}, "CURES": {"grpo": {}}}.items():
        monkeypatch.setattr(comparisons, name, value)
    monkeypatch.setattr(maze, "MAX_MOVES", 3)
    monkeypatch.setattr("trl_zvp.commands.compare.schedule.write_report", lambda *_: None)
    sizes = {"updates": 8, "train_problems": 32, "scored_problems": 4, "seeds": 1, "main_seeds": 1, "sums_updates": 1}
    study = Study(Plan({"hard": 4}, sums_model=model_dir, sums_seeds=(10,), **sizes), tmp_path / "runs", tmp_path, 1)
    shutil.copytree(COMMITTED / "hard" / "search", tmp_path / "hard" / "search")
    study.start("hard")
    study.rollouts("hard")
    study.sums()
    assert read_json(tmp_path / "hard" / "start.json")["all_wrong"] == 1
    methods = read_json(tmp_path / "hard" / "rollouts" / "comparison.json")["methods"]
    assert [(m["cost"]["rollouts"], m["cost"]["updates"]) for m in methods.values()] == [(256, 8)] * 3
    curve = read_json(tmp_path / "hard" / "rollouts" / "curves.json")["zvp"]["0"]
    assert (curve[0]["rollouts"], curve[-1]["rollouts"]) == (0, 256)
    assert list(read_json(tmp_path / "sums" / "endings.json")["zvp"]) == ["10"]
    started.clear()
    study.sums()
    assert {folder for folder, _ in started} == {"start"}


def test_the_search_goes_on_until_the_best_rate_is_inside(tmp_path, monkeypatch):
    def compare(build, methods, *_, **__):
        peak = {name: 8e-4 if name.startswith("ds") else 1e-4 for name in methods}
        return {"methods": {n: {"scores": {"100": -abs(s["learning_rate"] - peak[n])}} for n, s in methods.items()}}

    monkeypatch.setattr(comparisons, "compare", compare)
    Study(Plan(), tmp_path, tmp_path, 1).search("hard")
    search = read_json(tmp_path / "hard" / "search" / "comparison.json")
    assert list(searched(search, "ds")) == [1e-4, 2e-4, 4e-4, 8e-4, 16e-4] and best_rate(search, "ds") == 8e-4
    assert list(searched(search, "zvp")) == [5e-5, 1e-4, 2e-4, 4e-4] and best_rate(search, "zvp") == 1e-4


def test_splits_are_disjoint_whichever_way_a_pair_is_walked():
    splits = [set(map(frozenset, maze.prompts(split))) for split in maze.SPLITS]
    assert len(set().union(*splits)) == sum(map(len, splits))


def test_the_grader_and_the_forks():
    prompt = next(prompt for prompt in maze.prompts("test") if len(maze.demonstrations(prompt)) > 1)
    first, second, *_ = maze.demonstrations(prompt)
    wrong = ["", first[:-1], first[1:], first[0] + prompt[1] + first, first + first[-2:], "?" + first]
    assert maze.route_correct([prompt] * 8, [first, second, *wrong]) == [1, 1, 0, 0, 0, 0, 0, 0]
    forks = maze.forks(prompt, first)
    assert len(forks) == len(first) and not all(forks)
    assert forks[next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (rules.maxrl_zvp, [[3, 3], [-0.1, 0], [0.1, 0.1]]),
        (rules.right_only, [4, 0, 1]),
        (rules.fork_credit, [[0.75, 2.25], [-0.1, 0], [0.1, 0.1]]),
        (rules.confident_ties, [1.5, -0.3 / 2**0.5, 0.3 / 2**0.5]),
    ],
)
def test_the_candidates_on_a_mixed_an_all_wrong_and_an_all_right_group(rule, expected):
    groups = torch.tensor([[1.0, 0, 0, 0], [0] * 4, [1] * 4])
    batch = SimpleNamespace(rewards=groups[:, 0], group_rewards=groups, signs=torch.tensor([0, -1, 1]))
    batch.grpo, batch.mask = torch.tensor([1.5, 0, 0]), torch.ones(3, 2)
    batch.entropy = torch.tensor([[1.0, 3], [1, 2], [1, 1]])
    torch.testing.assert_close(rule(batch).float(), torch.tensor(expected).float(), atol=1e-4, rtol=0)


def test_the_committed_results_follow_the_protocol():
    gains = dict.fromkeys(CANDIDATES, 0.0)
    for regime in REGIMES:
        search = read_json(COMMITTED / regime / "search" / "comparison.json")
        for name in METHODS | CANDIDATES:
            assert min(searched(search, name)) < best_rate(search, name) < max(searched(search, name))
        gains = {name: gain + max(searched(search, name).values()) for name, gain in gains.items()}
        for budget in ("rollouts", "seconds"):
            methods = read_json(COMMITTED / regime / budget / "comparison.json")["methods"]
            seeds = dict.fromkeys(METHODS, 5) | dict.fromkeys(["grpo", "zvp", FROZEN], 10)
            assert {name: len(method["scores"]) for name, method in methods.items()} == seeds
    assert max(gains, key=gains.get) == FROZEN
    methods = read_json(COMMITTED / "sums" / "comparison.json")["methods"]
    assert {name: len(m["scores"]) for name, m in methods.items()} == dict.fromkeys(CURES, 16) | {"zvp": 5}


def test_the_page_follows_from_the_committed_results(tmp_path):
    page = (ROOT / "docs" / "study.md").read_text()
    assert page.count("<!-- table: ") == 5 and fill(page, COMMITTED) == page
    shutil.copy(ROOT / "docs" / "study.md", tmp_path)
    write_page(COMMITTED, tmp_path)
    assert (tmp_path / "images" / "study.png").read_bytes().startswith(b"\x89PNG")
