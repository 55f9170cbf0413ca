import json
import warnings
from html.parser import HTMLParser

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests.support import EOS, MIXED, TOKENIZER, WRONG, Script, make_trainer
from trl_zvp import InputError, MonitoredGRPOTrainer, ZVPTrainer, evaluate_model, token_html, write_report
from trl_zvp.cli import main
from trl_zvp.generation.local import LocalEngine
from trl_zvp.report.evaluations import evaluation_rows
from trl_zvp.report.runs import read_runs

MARKUP = '<script>alert("x")</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def evaluated(model_dir, problem_file, monkeypatch):
    def evaluate(folder, solved, model=model_dir, **options):
        """The first `solved` of the eight problems get right answers."""
        answers = [[*TOKENIZER.encode(f"\\boxed{{{min(row + 1, solved)}}}"), EOS] for row in range(8) for _ in "ab"]
        monkeypatch.setattr(LocalEngine, "__call__", lambda *_: answers)
        evaluate_model(
            model, problem_file, output_dir=folder, num_samples=2, **{"reward_funcs": "math_reward"} | options
        )
        return folder

    return evaluate


@pytest.mark.parametrize("place", ["run/eval-start", "apart"])
def test_the_starting_model_is_the_baseline(tmp_path, evaluated, model_dir, place):
    trainer = make_trainer(tmp_path / "run", None, MonitoredGRPOTrainer, model=model_dir)
    trainer.train()
    trainer.save_model()
    options = {"prompt_template": "raw"}
    evaluated(tmp_path / "run" / "eval", 8, tmp_path / "run", **options)
    row, gain = evaluation_rows(read_runs([tmp_path / "run", evaluated(tmp_path / place, 1, **options)]))[:2]
    assert (row.run.startswith("starting model"), row.verdict) == (True, "baseline")
    assert gain.sentence("it").startswith("run (update 1) scores 100.0% (Acc@2, sums). Against it that is +87.5 points")
    assert (gain.run, gain.difference.mean, gain.verdict) == ("run (update 1)", 7 / 8, "better")


def test_a_page_of_two_runs(tmp_path, evaluated):
    script, runs = Script(), [tmp_path / "<b>zvp $x_$", tmp_path / "grpo"]
    for group in script.groups.values():
        for response in group:
            response.tokens = [*TOKENIZER.encode(MARKUP), EOS]
    for trainer in make_trainer(runs[0], script), make_trainer(runs[1], script, MonitoredGRPOTrainer):
        trainer.train()
        trainer.save_model()
    evaluated(runs[0] / "eval", 3, runs[0])
    apart = evaluated(tmp_path / "apart", 2, runs[1])
    assert main(["report", *map(str, [*runs, apart]), "--output_dir", str(tmp_path / "report")]) == 0

    page = Page((tmp_path / "report" / "report.html").read_text())
    assert all(text in page.text for text in (MARKUP, "<b>zvp $x_$", "+12.5", "within noise"))
    assert "script" not in dict(page.tags)
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [source[:22] for source in sources] == ["data:image/png;base64,"] * 3
    assert len(list((tmp_path / "report").glob("*.png"))) == 3


def test_verdicts(tmp_path, evaluated):
    folders = [evaluated(tmp_path / str(solved), solved) for solved in (1, 2, 8)]
    rows = evaluation_rows(read_runs([*folders, evaluated(tmp_path / "hot", 8, temperature=2.0)]))[:4]
    assert [row.verdict for row in rows] == ["baseline", "within noise", "better", "not comparable: other temperature"]
    assert [row.difference and row.difference.mean for row in rows] == [None, 1 / 8, 7 / 8, None]


def test_tokens_are_coloured_by_sign_and_size():
    sample = {"kind": "mixed", "tokens": ["a", "\n", "<b>"], "entropy": [1, 1, 1], "advantages": [0.2, 0.0, -0.1]}
    page = Page(token_html(sample))
    colours = [attributes["style"].partition("rgba")[2] for tag, attributes in page.tags if tag == "span"]
    assert colours == ["(30, 120, 220, 0.65)", "(235, 110, 20, 0.00)", "(235, 110, 20, 0.33)"]
    assert "a\n<b>" in page.text


def test_a_crashed_stock_grpo_run(tmp_path):
    make_trainer(tmp_path, Script(), GRPOTrainer, GRPOConfig, save_strategy="steps", save_steps=1, max_steps=2).train()
    (tmp_path / "checkpoint-2" / "trainer_state.json").write_text("{")
    assert "Learning, by update" in write_report(tmp_path, tmp_path / "report").read_text()


def test_folders_that_cant_be_reported(tmp_path, evaluated):
    with pytest.raises(InputError, match=r"no readable trainer_state\.json"):
        write_report([tmp_path], tmp_path / "report")
    (tmp_path / "results.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        write_report([tmp_path], tmp_path / "report")


def test_only_its_own_files_are_replaced(tmp_path, evaluated):
    run, folder = evaluated(tmp_path / "run", 1), tmp_path / "report"
    write_report(run, folder)
    (folder / "rewards.png").write_text("of an earlier report")
    assert [path.name for path in write_report(run, folder).parent.iterdir()] == ["report.html"]
    (folder / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"already holds report\.html"):
        write_report(run, folder)


def page_of(tmp_path, *runs):
    return Page(write_report(runs, tmp_path / "report").read_text())


def test_scores_of_earlier_weights_are_marked(tmp_path, evaluated):
    for steps in (1, 2):
        trainer = make_trainer(tmp_path / "run", max_steps=steps)
        trainer.train()
        trainer.save_model()
        evaluated(tmp_path / "run" / f"eval{steps}", steps, tmp_path / "run")
    now, before = evaluation_rows(read_runs([tmp_path / "run"]))[:2]
    assert (now.run, now.verdict, now.score.mean) == ("run (update 2)", "", 2 / 8)
    assert (before.run, before.verdict[:11], before.difference) == (
        "run (earlier weights, update 1)",
        "out of date",
        None,
    )


def test_what_a_decision_needs(tmp_path, evaluated):
    script = Script([WRONG] * 4, formats=[MIXED] * 4)
    extra = {
        "reward_funcs": [script.correctness, script.format],
        "eval_dataset": Dataset.from_dict({"prompt": script.prompts}),
    }
    runs = {"基準": (MonitoredGRPOTrainer, 0.1), "_hot": (ZVPTrainer, 1.0)}
    for name, (trainer_class, rate) in runs.items():
        trainer = make_trainer(
            tmp_path / name, script, trainer_class, extra=extra, learning_rate=rate, seed=7, eval_strategy="steps"
        )
        trainer.train()
        trainer.save_model()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        text = page_of(tmp_path, *(tmp_path / name for name in runs)).text
    for said in (
        "more than the method: learning_rate 1.0, not 0.1.",
        "0.0% accuracy",
        "alarm no_reward: 基準 at update 0",
        "[1] 基準",
    ):
        assert said in text
    assert "Each reward" in text and any(prompt in text for prompt in script.prompts) and "trl-zvp eval" not in text
    for name, solved in zip(runs, (8, 1), strict=True):
        evaluated(tmp_path / name / "eval", solved, tmp_path / name)
    assert (
        evaluation_rows(read_runs([tmp_path / name for name in runs]))[1].verdict
        == "worse, but with other learning_rate"
    )


def test_runs_that_differ_only_in_their_seed_are_one_method(tmp_path, evaluated):
    for trainer_class, solved in {ZVPTrainer: (6, 8, 8), MonitoredGRPOTrainer: (1, 2, 3)}.items():
        for seed in range(3):
            run = tmp_path / "runs" / f"{trainer_class.method}{seed}"
            trainer = make_trainer(run, None, trainer_class, seed=seed)
            trainer.train()
            trainer.save_model()
            evaluated(run / "eval", solved[seed], run)
    (tmp_path / "runs" / "notes.txt").touch()
    text = page_of(tmp_path, *sorted((tmp_path / "runs").iterdir(), reverse=True)).text
    # The differences are 5, 6 and 5 eighths, and t is 4.303 for two degrees of freedom.
    assert "zvp is better than grpo: +66.7 (+40.8 to +92.5) points over 3 seeds." in text
    assert "more than the method" not in text and "within noise" not in text
