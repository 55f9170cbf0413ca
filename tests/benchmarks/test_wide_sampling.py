from benchmarks import wide_sampling
from benchmarks.study.plan import Sizes


def test_both_widths_get_the_same_rollouts_and_a_second_call_trains_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(wide_sampling, "PROMPTS", 1)
    sizes = Sizes(supervised_steps={"maze": 1}, updates=4, train_problems=4, scored_problems=1)
    monkeypatch.setattr(wide_sampling.SMALL_TASKS["maze"], "MAX_TOKENS", 3)
    wide_sampling.compare(sizes, "maze", range(2), tmp_path)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| maze")]
    assert [row.split(" | ")[1:3] for row in rows] == [["32", "acc@8"], ["32", "pass@8"]]

    monkeypatch.setattr(wide_sampling, "train_and_score", None)
    wide_sampling.compare(sizes, "maze", range(2), tmp_path)
    assert capsys.readouterr().out.splitlines() == rows
