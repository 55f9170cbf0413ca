"""What was written against an earlier release, or stored with it, still works. `make.py` names the releases."""

import hmac
import inspect
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from trl import GRPOConfig
from trl.trainer import grpo_trainer

import trl_zvp
from tests.hub_server import TOKEN
from tests.released import make
from tests.released.make import COMPARISONS, EVALUATIONS, MADE_IN, RUNS, weights_file
from trl_zvp.cli import main
from trl_zvp.store.record import changed

HERE = Path(__file__).parent
RELEASED = {release: json.loads((HERE / release / "interface.json").read_text()) for release in RUNS}
# Defaults that were wrong. CHANGELOG.md says why.
CORRECTED = {"zvp_reward_threshold", "zvp_entropy_peak", "zvp_collapse_guard", "keep_base_model"}
# No release's docs show these.
UNDOCUMENTED = {"arithmetic_problems", "NoVerdictError", "GroupKind", "classify_groups", "ComposedTrainer"}
_NOT_REPEATED = ("format_version", "seconds", "deadline", "held_out")
OWN_REWARDS = {"zvp": ["even_start"], "lora": ["even_start"], "script": ["odd_start"]}


def pairs(table):
    return [(release, name) for release, names in table.items() for name in names]


def read(path):
    return json.loads(Path(path).read_text())


def samples(folder):
    return [json.loads(line) for line in Path(folder, "samples.jsonl").read_text().splitlines()]


@pytest.fixture
def release():
    """For the tests of what v1 couldn't store. The others give their own."""
    return "v2"


@pytest.fixture
def moved(release, tmp_path, monkeypatch):
    """Works in an exact copy of the release's files, on a machine that has the key with which they were signed."""
    folder = shutil.copytree(HERE / release, tmp_path / release)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "hf_home"))
    if Path("signing_key").exists():
        (tmp_path / "hf_home" / "trl-zvp").mkdir(parents=True)
        shutil.move("signing_key", tmp_path / "hf_home" / "trl-zvp")
    yield folder
    for name in ("rewards", "sums_script"):
        sys.modules.pop(name, None)


@pytest.fixture
def stored(release, moved):
    """The same, as the release would have written the files in this folder: its paths, and signatures over them."""
    for path in moved.rglob("*.json"):
        if MADE_IN in (text := path.read_text()):
            path.write_text(text.replace(MADE_IN, moved.as_posix()))
    for name, part in (("_task.json", "task"), ("training_setup.json", "local")):
        for path in moved.rglob(name):
            if part in (record := read(path)):
                key, signed = (HERE / release / "signing_key").read_bytes(), json.dumps(record[part], sort_keys=True)
                path.write_text(
                    json.dumps(record | {"signature": hmac.new(key, signed.encode(), "sha256").hexdigest()})
                )
    return moved


def assert_takes_the_same_calls(released, function):
    """With all arguments, by position where that was allowed and by name, and with only those that were needed."""
    signature, before = inspect.signature(function), [p for p in released if not p[1].startswith("VAR_")]
    by_position = [name for name, kind, _ in before if kind == "POSITIONAL_OR_KEYWORD"]
    assert list(signature.bind_partial(*by_position).arguments) == by_position
    signature.bind(**{name: None for name, _, _ in before})
    signature.bind(**{name: None for name, _, default in before if default == "_empty"})


@pytest.mark.parametrize("release", RUNS)
def test_the_documented_names_take_the_same_calls(release):
    for name, released in RELEASED[release]["names"].items():
        if name not in UNDOCUMENTED:
            value = getattr(trl_zvp, name)
            if "parameters" in released:
                assert_takes_the_same_calls(released["parameters"], value)


def test_the_documented_paths_still_import():
    now = {path: make.documented(path) for path in make.DOCUMENTED}
    released = RELEASED["v3"]["paths"]["trl_zvp.method.responses.Responses"]
    assert set(released["fields"]) <= set(now["trl_zvp.Responses"]["fields"])


@pytest.mark.parametrize("release", RUNS)
def test_flags_and_config_keys(release):
    now = make.interface()
    for name, options in RELEASED[release]["flags"].items():
        assert set(options) <= set(now["flags"][name])
    for config, keys in RELEASED[release]["keys"].items():
        assert keys.keys() <= now["keys"][config].keys()
        assert {key for key in keys if keys[key] != now["keys"][config][key]} <= CORRECTED


@pytest.fixture
def rows_by_length(monkeypatch):
    """The releases ran on a TRL that sorts a batch's rows by length, and dropout's masks follow their order."""
    shuffle = grpo_trainer.shuffle_sequence_dict

    def shuffle_and_sort(batch):
        batch = shuffle(batch)
        order = batch["completion_mask"].sum(dim=1).argsort(stable=True)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "randperm", lambda _: order)
            return shuffle(batch)

    if not hasattr(grpo_trainer, "permute_sequence_dict"):
        monkeypatch.setattr(grpo_trainer, "shuffle_sequence_dict", shuffle_and_sort)


@pytest.mark.parametrize(("release", "run"), pairs(RUNS))
def test_a_run_resumes_to_the_weights_of_that_release(stored, rows_by_length, release, run):
    expected, at_first = load_file(f"{run}_after_4.safetensors"), load_file(weights_file(run))
    assert max((expected[name] - at_first[name]).abs().max() for name in expected) > 1e-3
    logged = read(f"{run}/checkpoint-2/trainer_state.json")["log_history"]
    make.train(release, run, 4)
    # The last checkpoint is that of the fourth update, also where the saved model is an earlier and better one.
    reached = load_file(weights_file(f"{run}/checkpoint-4" if run == "keep_best" else run))
    if run == "bf16":  # processors round otherwise. The weights must stay in bf16, and move as they did
        assert {weight.dtype for weight in reached.values()} == {torch.bfloat16}
        moves = [torch.cat([(end[n].float() - at_first[n]).flatten() for n in expected]) for end in (reached, expected)]
        assert torch.cosine_similarity(*moves, dim=0) > 0.9
    else:
        torch.testing.assert_close(reached, expected, rtol=0, atol=1e-4)
    # A run that started again would reach the same weights, but would log other times.
    assert read(f"{run}/checkpoint-4/trainer_state.json")["log_history"][: len(logged)] == logged
    before, now = read(f"{run}_after_4.json"), read(f"{run}/checkpoint-4/rollout_state.json")
    assert all(now[name] == value for name, value in before.items() if name not in _NOT_REPEATED)


@pytest.mark.parametrize(("release", "run"), [("v2", "lora"), ("v2", "own_task"), ("v3", "zvp"), ("v3", "keep_best")])
def test_a_finished_run_is_recognised_and_left_alone(stored, release, run):
    before = {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}
    make.train(release, run, 2)
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(("release", "run"), [("v2", "own_task"), ("v3", "zvp")])
def test_a_run_notices_that_its_reward_file_has_changed(stored, capsys, release, run):
    Path("rewards.py").write_text(make.REWARDS.replace("% 2", "% 3"))
    assert main(make.command(run, 4, release)) == 2
    assert "the reward code has changed" in capsys.readouterr().err


@pytest.mark.parametrize("release", RUNS)
def test_the_pickled_arguments(stored):
    args = torch.load("zvp/training_args.bin", weights_only=False)
    assert (
        isinstance(args, trl_zvp.ZVPConfig) and isinstance(args, trl_zvp.GRESOConfig) and isinstance(args, GRPOConfig)
    )
    assert (args.zvp_alpha, args.max_steps, args.to_dict()["greso_p_easy"]) == (0.1, 2, 0.5)


@pytest.mark.parametrize("run", OWN_REWARDS)
def test_a_run_is_evaluated_with_its_own_prompt_and_reward(stored, run):
    assert make.evaluate(run, "--benchmarks", "held_out.csv", "--output_dir", "scores") == 0
    settings = read("scores/results.json")["settings"]
    assert (settings["rewards"], settings["prompt_template"]) == (OWN_REWARDS[run], "Q: {problem} A:")
    assert [list(sample["rewards"]) for sample in samples("scores")] == [OWN_REWARDS[run]] * 8


@pytest.mark.parametrize("model", ["own_task", "own_task/checkpoint-2", "compare_recipe/zvp-seed0"])
def test_a_run_brings_its_whole_task_to_another_working_directory(stored, tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    assert make.evaluate(str(stored / model), "--output_dir", "scores") == 0
    results = read("scores/results.json")
    assert list(results["benchmarks"]) == ["held_out"]
    assert results["settings"]["prompt_template"][0] == {"role": "system", "content": make.SYSTEM_PROMPT}
    assert len(samples("scores")) == 8
    for sample in samples("scores"):
        assert list(sample["rewards"]) == ["is_short", "has_parity"]
        assert sample["correct"] == (sample["rewards"]["has_parity"] == 1)


def test_the_signature_of_that_release_is_trusted_only_with_its_key(moved, capsys):
    assert make.evaluate("own_task", "--benchmarks", "held_out.csv", "--output_dir", "scores") == 0
    assert read("scores/results.json")["settings"]["rewards"] == ["is_short", "has_parity"]
    Path(constants.HF_HOME, "trl-zvp", "signing_key").write_bytes(b"the key of another machine")
    assert make.evaluate("own_task", "--benchmarks", "held_out.csv", "--output_dir", "elsewhere") == 2
    assert "--reward_funcs" in capsys.readouterr().err


@pytest.mark.parametrize(("release", "run"), pairs(EVALUATIONS))
def test_an_evaluation_is_taken_up_and_not_repeated(stored, release, run):
    # Sampling again could give the same text, but not this mark.
    marked = [sample | {"completion": f"stored {sample['completion']}"} for sample in samples(f"{run}/eval")]
    Path(run, "eval", "samples.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in marked))
    before = read(f"{run}/eval/results.json")
    Path(run, "eval", "results.json").unlink()
    assert make.evaluate(run, *EVALUATIONS[release][run]) == 0
    assert samples(f"{run}/eval") == marked
    now = read(f"{run}/eval/results.json")
    assert (now["benchmarks"], now["mean"]) == (before["benchmarks"], before["mean"])


@pytest.mark.parametrize(("release", "run"), pairs(EVALUATIONS))
def test_an_evaluation_that_was_cut_short_resumes(stored, release, run):
    path, before = Path(run, "eval", "samples.jsonl"), samples(f"{run}/eval")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:5]) + lines[5][:20])  # two whole problems, and a third that ends within a line
    Path(run, "eval", "results.json").unlink()
    assert make.evaluate(run, *EVALUATIONS[release][run]) == 0
    now = samples(f"{run}/eval")
    assert now[:4] == before[:4]
    for old, new in zip(before, now, strict=True):
        assert old.keys() <= new.keys() and old.get("rewards", {}).keys() <= new.get("rewards", {}).keys()
        assert all(old[key] == new[key] for key in ("benchmark", "problem_id", "sample", "solution"))
    accuracy = sum(sample["correct"] for sample in now) / len(now)
    assert read(f"{run}/eval/results.json")["mean"]["acc@2"] == pytest.approx(accuracy)


@pytest.mark.parametrize(("release", "name"), pairs(COMPARISONS))
def test_a_comparison_takes_another_seed_and_keeps_its_scores(stored, started, name):
    before = read(f"{name}/comparison.json")
    runs = {path: path.read_bytes() for path in Path(name).glob("*-seed0/*")}
    make.compare(name, seeds=2)
    now = read(f"{name}/comparison.json")
    assert [folder for folder, _ in started if "-seed" in folder] == ["grpo-seed1", "zvp-seed1"]
    assert all(path.read_bytes() == content for path, content in runs.items())
    assert all(now[key] == before[key] for key in ("metric", "start", "baseline", "budget"))
    for label, method in before["methods"].items():
        scores = now["methods"][label]["scores"]
        assert list(scores) == ["0", "1"] and scores["0"] == method["scores"]["0"]
    assert now["methods"]["zvp"]["difference"]["seeds"] == 2


@pytest.mark.parametrize("release", ["v3"])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_tuning_keeps_its_trials_and_its_winner(stored, started, is_finished):
    before, weights = read("tuning/tuning.json"), weights_file("tuning/best").read_bytes()
    if not is_finished:  # as if it had been killed while it scored its long run
        Path("tuning/best/_score.json").unlink()
        Path("tuning/tuning.json").write_text(json.dumps({k: before[k] for k in before.keys() - {"summary", "gain"}}))
    assert make.tune() == 0
    now = read("tuning/tuning.json")
    assert all(now[key] == before[key] for key in ("winner", "settings", "trials")) and now["summary"]
    assert not is_finished or weights_file("tuning/best").read_bytes() == weights
    assert "zvp" in Path("tuning/report.html").read_text()


@pytest.mark.parametrize(("release", "name"), pairs(COMPARISONS))
def test_a_comparison_is_reported(stored, name):
    page = trl_zvp.write_report([name]).read_text()
    assert "zvp against grpo: " in page and "grpo-seed0" in page and "zvp-seed0" in page


@pytest.mark.parametrize("release", RUNS)
def test_the_runs_are_reported(stored, release):
    page = trl_zvp.write_report(list(RUNS[release])).read_text()
    for run, flags in RUNS[release].items():
        assert f"<td>{run}</td>\n<td>{flags['method'] if flags else 'zvp'}</td>" in page
    assert "Acc@2" in page and "advantages from" in page


@pytest.mark.parametrize("release", ["v2", "v3"])
def test_an_adapter_is_exported_with_its_task(stored):
    assert main(["export", "lora", "--output_dir", "merged"]) == 0
    ids, base = torch.arange(3, 20)[None], AutoModelForCausalLM.from_pretrained("model")
    plain = base(ids).logits
    expected = PeftModel.from_pretrained(base, "lora")(ids).logits
    assert (expected - plain).abs().max() > 1e-2
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(ids).logits, expected, rtol=0, atol=1e-4)
    assert make.evaluate("merged", "--benchmarks", "held_out.csv") == 0
    assert read("merged/eval/results.json")["settings"]["rewards"] == OWN_REWARDS["lora"]


@pytest.mark.parametrize(("release", "run"), [*pairs(EVALUATIONS), ("v2", "lora"), ("v3", "lora")])
def test_a_run_is_pushed_with_its_scores(stored, hub, release, run):
    trl_zvp.push_run(run, "user/model", token=TOKEN)
    files = hub.repos["user/model"]
    assert files[weights_file(run).name] == weights_file(run).read_bytes()
    assert "_task.json" not in files
    if run in EVALUATIONS[release]:
        scores = ModelCard(files["README.md"].decode()).data.eval_results
        assert {score.metric_type for score in scores if score.metric_type.endswith("@2")} == {"acc@2", "pass@2"}


def test_the_default_revision_is_the_same_in_every_trl():
    assert changed({"model_revision": "main"}, {"model_revision": None}) == []
    assert changed({"model_revision": None}, {"model_revision": "main"}) == []
    assert changed({"model_revision": None}, {"model_revision": "early"}) == ["model_revision"]
