"""What the report says of one run, from folders that are written by hand."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.report.test_page import MARKUP, Page
from trl_zvp.cli import main
from trl_zvp.report import page, progress
from trl_zvp.report.plots import figures
from trl_zvp.report.runs import Run
from trl_zvp.store.files import HELD_OUT
from trl_zvp.store.sampling import Sampling


def stage(name, scores):
    responses = [f"{name} {row} {MARKUP}" for row in range(len(scores))]
    return {"accuracy": scores, "reward": scores, "problems": [0, 1, 2, 3, 0, None], "responses": responses}


STAGES = {
    "start": stage("start", [0, 0.5, 0.25, 0.25, 0, 0]),
    "sft": stage("sft", [0.5, 0.5, 0.5, 0.5, 0.5, 1]),
    "final": stage("final", [1, 0.25, 0.75, 0.25, 1, 1]),
}
PROBLEMS = {
    "prompts": [f"Ticket {row}" for row in range(6)],
    "solutions": None,
    "sampling": asdict(Sampling()),
    "stages": STAGES,
}


def test_the_page_opens_with_the_gain_and_shows_the_stages(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "draw", lambda *_: None)
    HELD_OUT.write(Path("run"), PROBLEMS)
    Path("run/trainer_state.json").write_text(json.dumps({"log_history": [{"step": 1, "reward": 0.5}]}))
    Path("run/model.safetensors").touch()
    assert main(["report", "run"]) == 0
    assert capsys.readouterr().out.endswith("Next: trl-zvp tune --config RECIPE.yaml --hours 1\n")
    shown = Page(Path("report/report.html").read_text())
    text = " ".join(shown.text.rpartition("trl-zvp report")[2].split())
    assert text.startswith("Held-out accuracy went from 25.0% at the start to 56.2%")
    assert "after the supervised stage50.0%+25.0" in text and "after RL56.2%+6.2" in text
    assert f"final 0 {MARKUP}" in text and "script" not in dict(shown.tags) and "baseline" not in text


def test_the_largest_changes_leave_out_repeats_and_what_was_trained_on():
    changes = progress.largest_changes(Run("run", Path("run"), problems=PROBLEMS))
    assert {title: [(c.prompt, c.scores) for c in found] for title, found in changes.items()} == {
        "Improved most": [("Ticket 0", (0, 1)), ("Ticket 2", (0.25, 0.75))],
        "Got worse most": [("Ticket 1", (0.5, 0.25))],
    }


def test_a_run_of_an_earlier_release_has_its_scores_in_its_logs():
    logs = [{"step": 0, "eval_accuracy": 0.125}, {"step": 4, "reward": 0.3}, {"step": 4, "eval_accuracy": 0.5}]
    expected = "Held-out accuracy went from 12.5% at the start to 50.0% after update 4."
    assert progress.result(Run("run", Path("run"), logs)) == expected


def trained(correct, form, rollouts=8):
    logs = [
        {"step": step, "rollouts": rollouts * step, "reward": right + bonus, "accuracy": right}
        | {"rewards/correct/mean": right}
        | ({"rewards/form/mean": bonus} if any(form) else {})
        for step, (right, bonus) in enumerate(zip(correct, form, strict=True), 1)
    ]
    return Run("run", Path("run"), logs)


FLAT, RISING = [0.2, 0.3, 0.2, 0.2, 0.3, 0.2], [0, 0.1, 0.4, 0.6, 0.9, 1]


@pytest.mark.parametrize(
    ("correct", "form", "is_flagged"),
    [(FLAT, RISING, True), (RISING, RISING, False), (FLAT, FLAT, False), (RISING, [0] * 6, False)],
)
def test_a_reward_that_rose_without_correctness_is_flagged(correct, form, is_flagged):
    assert bool(progress.reward_without_correctness(trained(correct, form))) == is_flagged


def test_no_plot_repeats_another():
    def titles(*runs):
        return {name: [panel.title for panel in panels] for name, panels in figures(list(runs), None).items()}

    assert titles(trained(RISING, [0] * 6))["by_step"] == ["Training accuracy"]
    both = titles(trained(FLAT, RISING), trained(FLAT, RISING, rollouts=16))
    assert (both["by_rollout"], both["rewards"], "by_step" in both) == (
        ["Reward", "Training accuracy"],
        ["form"],
        False,
    )
