"""The study's code at a tiny size, and the page against the committed results."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import ttest_ind, ttest_rel

from benchmarks.study import candidates, comparisons, maze, spelling, verdict
from benchmarks.study.comparisons import Study, best_rate
from benchmarks.study.page import fill, write_page
from benchmarks.study.plan import CANDIDATES, CURES, FROZEN, LONG, METHODS, SMALL_TASKS, TASKS, TUNED_RATES, Sizes
from tests.support import MIXED, RIGHT, ROOT, WRONG, Script, make_trainer
from trl_zvp.choices import CHOICES
from trl_zvp.store.files import read_json
from trl_zvp.store.record import trainer_record

COMMITTED = ROOT / "benchmarks" / "study" / "results"


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setitem(CHOICES, "prompt_selection", dict(CHOICES["prompt_selection"]))


def test_a_tiny_study_runs_and_resumes(tmp_path, model_dir, monkeypatch, started):
    monkeypatch.setattr(comparisons, "METHODS", {"grpo": {}, "zvp": METHODS["zvp"]})
    monkeypatch.setattr(comparisons, "CURES", {"grpo": {}})
    started.patch(lambda in_worker: in_worker.setattr("benchmarks.study.maze.MAX_TOKENS", 3))
    monkeypatch.setattr("trl_zvp.commands.compare.schedule.write_report", lambda *_: None)
    sizes = {"updates": 8, "train_problems": 32, "scored_problems": 4, "seeds": (200,), "side_seeds": 1}
    sizes |= {
        "sums_updates": 4,
        "sums_problems": 2,
        "collapse_updates": 1,
        "collapse_seeds": (10,),
        "later_seeds": (300,),
    }
    study = Study(Sizes({"maze": 4}, model=model_dir, **sizes), tmp_path / "runs", tmp_path, 1)
    for task, updates in (("maze", [0, 8]), ("sums", [1, 2, 3, 4])):
        study.test(task)
        curve = read_json(tmp_path / "test" / f"{task}.json")["methods"]["grpo"]["runs"]["200"]["curve"]
        assert [point["updates"] for point in curve] == updates and curve[-1]["seconds"] > curve[0]["seconds"]
    assert trainer_record(tmp_path / "runs/test/maze/zvp-seed200").settings["zvp_entropy_peak"] == "response"
    study.rates("maze")
    assert list(read_json(tmp_path / "rates" / "maze.json")) == ["6.5e-05", "0.00026"]
    shutil.copytree(COMMITTED / "search", tmp_path / "search")
    comparisons.METHODS[FROZEN] = METHODS[FROZEN]
    study.best("maze")
    assert list(read_json(tmp_path / "best" / "maze.json")["methods"][FROZEN]["runs"]) == ["300"]
    del comparisons.METHODS[FROZEN]
    study.collapse()
    assert list(read_json(tmp_path / "collapse" / "endings.json")["zvp"]) == ["10"]
    started.clear()
    study.test("maze")
    assert {folder for folder, _ in started} == {"start"}


def test_the_search_goes_on_until_the_best_rate_is_inside(tmp_path, monkeypatch):
    def scores(run):
        label, rate = run.name.split(" at ")
        return {"acc@8": -1e3 * abs(float(rate) - (8e-4 if label == "halfway" else 1e-4)), "pass@8": 0}

    for name, value in {"compare": lambda *_, **__: {}, "_scores": scores, "folder_name": lambda x, _: x}.items():
        monkeypatch.setattr(comparisons, name, value)
    (tmp_path / "starts" / "maze").mkdir(parents=True)
    Study(Sizes(), tmp_path, tmp_path, 1).search("maze")
    search = read_json(tmp_path / "search" / "maze.json")
    assert sorted(map(float, search["halfway"])) == [2e-4, 4e-4, 8e-4, 16e-4]
    assert sorted(map(float, search["grpo"])) == [5e-5, 1e-4, 2e-4, 4e-4]
    assert (best_rate(search["halfway"]), best_rate(search["grpo"])) == ("0.0008", "0.0001")


def test_the_mazes_splits_are_disjoint_whichever_way_a_pair_is_walked():
    splits = [set(map(frozenset, maze.prompts(split))) for split in maze.SPLITS]
    assert len(set().union(*splits)) == sum(map(len, splits))


def test_the_graders():
    prompt = next(prompt for prompt in maze.prompts("test") if len(maze.demonstrations(prompt)) > 1)
    first, second, *_ = maze.demonstrations(prompt)
    wrong = ["", first[:-1], first[1:], first[0] + prompt[1] + first, first + first[-2:], "?" + first]
    assert maze.correct([prompt] * 8, [first, second, *wrong]) == [1, 1, 0, 0, 0, 0, 0, 0]
    assert spelling.correct(["sun="] * 5, ["nus", "nu", "nuss", "sun", ""]) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (candidates.halfway, [3.5, 0, 0.5]),
        (candidates.shaped, [[4, 4], [0, -0.1], [1.1, 1.1]]),
    ],
)
def test_the_rules_on_a_mixed_an_all_wrong_and_an_all_right_group(rule, expected):
    groups = torch.tensor([[1.0, 0, 0, 0], [0] * 4, [1] * 4])
    batch = SimpleNamespace(rewards=groups[:, 0], group_rewards=groups, signs=torch.tensor([0, -1, 1]))
    batch.mask, batch.entropy = torch.ones(3, 2), torch.tensor([[1.0, 3], [2, 1], [1, 1]])
    torch.testing.assert_close(rule(batch).float(), torch.tensor(expected).float(), atol=1e-4, rtol=0)


def test_replay_and_rest(tmp_path):
    candidates.register()
    script = Script([RIGHT, [0, 1, 0, 0], WRONG, MIXED])
    trainer = make_trainer(tmp_path, script, candidates.CandidateTrainer, prompt_selection="replay-rest", max_steps=2)
    trainer.train()
    assert script.generated == [0, 1, 2, 3, 1, 2, 3, 0]
    stored = script.groups[script.prompts[1]][1]
    stored.correctness = 0
    trainer.model.train()
    rollouts = trainer.roll_out(trainer.responses_to([{"prompt": prompt} for prompt in script.prompts[1:3]]))
    assert rollouts.right.tolist() == [[0, 0, 0, 1], WRONG] and rollouts.episodes[0][3].token_ids == stored.tokens


def made_up(gains, passes=0.0):
    def runs(accuracies, pass_rate):
        return {"runs": {seed: {"acc@8": value, "pass@8": pass_rate} for seed, value in enumerate(accuracies)}}

    return {"methods": {"grpo": runs([0.0] * len(gains), 0.0), "own": runs(gains, passes)}}


def test_the_interval_is_students_for_one_task_and_welchs_for_more():
    a, b = [0.03, 0.05, 0.02, 0.04], [0.01, -0.02, 0.06]
    assert verdict.mean_gain([made_up(a)], "own")[1:] == pytest.approx(ttest_rel(a, [0] * 4).confidence_interval())
    of_the_sum = ttest_ind(a, [-x for x in b], equal_var=False).confidence_interval()
    assert verdict.mean_gain([made_up(a), made_up(b)], "own")[1:] == pytest.approx([x / 2 for x in of_the_sum])


@pytest.mark.parametrize(
    ("changes", "ships"),
    [
        ({}, True),
        ({"sums": made_up([-0.004, -0.006])}, False),
        ({"sums": made_up([-0.3, 0.4])}, False),
        ({LONG: made_up([-0.02, -0.01])}, False),
        ({LONG: made_up([0.03, 0.04], passes=-0.03)}, False),
    ],
)
def test_each_part_of_the_bar_can_fail(changes, ships):
    assert verdict.ships(dict.fromkeys([*TASKS, LONG], made_up([0.03, 0.031])) | changes, "own") is ships


@pytest.mark.parametrize(("scores", "seconds"), [([0, 0.1, 0.5], 15), ([0, 0.1, 0.2], None), ([0.4, 0, 0], 0)])
def test_the_time_is_where_a_curve_first_reaches_grpos_end(scores, seconds):
    def method(scores):
        return {"runs": {0: {"curve": [{"seconds": 10 * i, "acc@8": score} for i, score in enumerate(scores)]}}}

    test = {"methods": {"grpo": method([0, 0.4, 0.3]), "own": method(scores)}}
    assert verdict.seconds_to_reach(test, "own") == pytest.approx(seconds)


def test_the_committed_results_follow_the_protocol():
    for task in SMALL_TASKS:
        search = read_json(COMMITTED / "search" / f"{task}.json")
        assert list(search) == ["grpo", *CANDIDATES] and len(CANDIDATES) <= 8
        assert all(min(map(float, t)) < float(best_rate(t)) < max(map(float, t)) for t in search.values())
    assert verdict.frozen(COMMITTED) == FROZEN
    for (task, test), count in zip(verdict.read_tests(COMMITTED).items(), (10, 10, 10, 5), strict=True):
        seeds = [str(seed) for seed in Sizes().seeds[:count]]
        assert {name: list(own["runs"]) for name, own in test["methods"].items()} == dict.fromkeys(METHODS, seeds), task
        assert {own["tuned"]["learning_rate"] for own in test["methods"].values()} == {TUNED_RATES[task]}
    methods = read_json(COMMITTED / "collapse" / "comparison.json")["methods"]
    assert {name: len(m["scores"]) for name, m in methods.items()} == dict.fromkeys(CURES, 16) | {"zvp": 5}


def test_the_page_follows_from_the_committed_results(tmp_path):
    page = (ROOT / "docs" / "study.md").read_text()
    assert page.count("<!-- table: ") == 6 and fill(page, COMMITTED) == page
    shutil.copy(ROOT / "docs" / "study.md", tmp_path)
    write_page(COMMITTED, tmp_path)
    assert (tmp_path / "images" / "study.png").read_bytes().startswith(b"\x89PNG")
