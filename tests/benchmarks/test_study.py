"""The study's code at a tiny size, and the page against the committed results."""

import itertools
import shutil

import pytest

from benchmarks.study import runs, sums, tables
from benchmarks.study.findings import Results, verdict
from benchmarks.study.page import fill, write_page
from benchmarks.study.plan import MAIN, METHODS, REGIMES, Plan
from benchmarks.study.schedule import best_learning_rate, run_study
from tests.support import ROOT

COMMITTED = ROOT / "benchmarks" / "study"


def test_a_tiny_study_runs_resumes_and_writes_its_page(tmp_path, model_dir, monkeypatch):
    plan = Plan(
        seeds=(0,),
        search_seeds=(100,),
        learning_rates=(1e-4,),
        hard_accuracy=0,
        easy_all_right=0,
        steps=1,
        prompts=1,
        train_problems=8,
        scored_problems=4,
        max_sampling_rounds=2,
        collapse_model=model_dir,
        collapse_seeds=(0,),
        collapse_steps=1,
    )
    run_study(plan, tmp_path, tmp_path / "models", ["sums", "collapse"], workers=1)
    results = {(row["regime"], row["method"]): row for row in tables.read(tmp_path, "results")}
    assert len(results) == len(METHODS) + len(MAIN) and len(tables.read(tmp_path, "collapse")) == 7
    assert (results["hard", "zvp"]["rollouts"], results["hard", "zvp"]["steps"]) == ("8", "1")
    assert results["hard", "ds-g"]["status"] == "sampling limit"  # a failed run stays in

    path = tmp_path / "results.csv"
    whole = path.read_text()
    path.write_text("".join(whole.splitlines(keepends=True)[:-1]))
    monkeypatch.setattr(runs, "search", None)
    run_study(plan, tmp_path, tmp_path / "models", ["sums"], workers=1)
    assert path.read_text() == whole

    shutil.copy(ROOT / "docs" / "study.md", tmp_path)
    write_page(tmp_path, tmp_path)
    assert "| `zvp` | 1e-4 | 8 | 1 |" in (tmp_path / "study.md").read_text()
    assert len(list(tmp_path.glob("images/*.png"))) == 3


def test_splits_are_disjoint_and_solutions_are_partial_sums():
    splits = [{row["prompt"] for row in itertools.islice(sums.problems(split), 3000)} for split in sums.SPLITS]
    assert len(set().union(*splits)) == sum(map(len, splits))
    row = next(sums.problems("test"))
    digits = [int(digit) for digit in row["prompt"][:-1].split("+")]
    assert [int(total) for total in row["solution"].split(",")] == [sum(digits[: i + 1]) for i in range(7)]


def test_differences_are_paired_by_seed():
    scores = {"grpo": {0: 0.1, 1: 0.5, 2: 0.9}, "zvp": {2: 0.93, 1: 0.52, 0: 0.11}}
    rows = [{"regime": "hard", "method": m, "seed": s, "acc@8": v} for m in scores for s, v in scores[m].items()]
    difference = Results(rows).difference("hard", "zvp")
    half = 4.3027 * 0.01 / 3**0.5
    assert difference == pytest.approx((0.02, 0.02 - half, 0.02 + half), abs=1e-5)
    assert verdict(difference) == "within noise"
    assert verdict(Results(rows).difference("hard", "grpo")) == "identical"


def test_the_committed_results_follow_the_protocol():
    results = Results.read(COMMITTED)
    for regime, methods in zip(REGIMES, (METHODS, MAIN), strict=True):
        for method in methods:
            rate = best_learning_rate(COMMITTED, regime, method)
            assert results.by_seed(regime, method, "learning_rate") == {str(seed): rate for seed in Plan.seeds}
    assert len(tables.read(COMMITTED, "collapse")) == 7 * len(Plan.collapse_seeds)


def test_the_page_follows_from_the_committed_results():
    page = (ROOT / "docs" / "study.md").read_text()
    assert page.count("<!-- table: ") == 6
    assert fill(page, COMMITTED) == page
