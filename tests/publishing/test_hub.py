"""Publishing, through the real Hub client and the stand-in server."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.errors import HfHubHTTPError
from markdown_it import MarkdownIt
from peft import LoraConfig

from tests.hub_server import TOKEN, card_errors
from tests.support import Script, even_first_token, flags, make_trainer, prompts_dataset, tiny_model
from trl_zvp import GRESOTrainer, InputError, evaluate_model, export_model, push_run
from trl_zvp.cli import main
from trl_zvp.publishing.hub import next_for_model


def card_of(hub, repo="user/model"):
    return ModelCard(hub.repos[repo]["README.md"].decode())


def scores(card):
    return {(result.dataset_name, result.metric_type): result.metric_value for result in card.data.eval_results or []}


@pytest.mark.parametrize("adapter", [False, True])
def test_the_card_and_the_weights_arrive(tmp_path, hub, adapter):
    script, extra = Script(), {"peft_config": LoraConfig(target_modules=["q_proj"])} if adapter else {}
    trainer = make_trainer(tmp_path / "model", script, extra=extra, zvp_alpha=0.25, zvp_entropy_peak="running")
    trainer.train()
    trainer.evaluate(trainer.train_dataset)
    trainer.push_to_hub(token=TOKEN)

    name = "adapter_model.safetensors" if adapter else "model.safetensors"
    assert hub.repos["user/model"][name] == (tmp_path / "model" / name).read_bytes()
    assert not [path for path in hub.repos["user/model"] if path.startswith("_")]
    card = card_of(hub)
    for text in (
        "RL-ZVP",
        "2509.21880",
        "@article{le2025",
        "| `zvp_alpha` | 0.25 |",
        "| `zvp_entropy_peak` | running |",
    ):
        assert text in card.text
    assert "rl-zvp" in card.data.tags
    assert scores(card)["evaluation set", "acc@4"] == 6 / 16


def test_a_baselines_card_names_its_own_method(tmp_path, hub):
    make_trainer(tmp_path / "model", Script(), GRESOTrainer).push_to_hub(token=TOKEN)
    assert "2506.02177" in card_of(hub).text
    assert "RL-ZVP" not in card_of(hub).text


def test_no_secret_is_written_printed_or_uploaded(tmp_path, hub, model_dir, problem_file, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("judges.py").write_text("def judge(api_key):\n    return lambda prompts, **_: [1.0] * len(prompts)\n")
    changes = {"push_to_hub": True, "hub_token": TOKEN, "save_strategy": "steps", "save_steps": 1, "use_peft": True}
    changes |= {"vllm_server_base_url": "http://me:MADEUP@localhost", "model_init_kwargs": '{"token": "MADEUP"}'}
    changes |= {"reward_funcs": "judges.py:judge(api_key='MADEUP')", "hub_strategy": "checkpoint"}
    assert main(["train", *flags("model", model_dir, problem_file, **changes)]) == 0
    assert {"adapter_model.safetensors", "training_args.bin"} <= hub.repos["user/model"].keys()
    export_model("model", "merged")
    with pytest.raises(InputError, match="--reward_funcs"):
        evaluate_model("merged", problem_file)
    evaluate_model("merged", problem_file, reward_funcs=changes["reward_funcs"], max_completion_length=1)
    with pytest.raises(InputError, match="by name"):
        evaluate_model("merged", problem_file, reward_funcs="judges.py:judge('MADEUP')")
    changes["reward_funcs"] = "judges.py:judge(api_key='MADEUP2')"
    assert main(["train", *flags("model", model_dir, problem_file, max_steps=2, **changes)]) == 0

    written = {str(path): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    written |= hub.repos["user/model"] | {"the output": "".join(capsys.readouterr()).encode()}
    assert [name for name, content in written.items() if b"MADEUP" in content or TOKEN.encode() in content] == []


def test_a_push_replaces_the_whole_model_and_outlasts_a_busy_server(tmp_path, hub, model_dir, monkeypatch):
    make_trainer(tmp_path / "run", model=model_dir, extra={"peft_config": LoraConfig()}).save_model()
    hub.repos["user/model"] = {"notes.txt": b"", "last-checkpoint/adapter_config.json": b""}
    push_run(tmp_path / "run", "user/model", token=TOKEN)
    monkeypatch.setattr("trl_zvp.publishing.hub._PAUSES", (0, 0))
    hub.outages = 2
    push_run(export_model(tmp_path / "run", tmp_path / "merged"), "user/model", token=TOKEN)
    left = [name for name in hub.repos["user/model"] if re.search("adapter|notes|safetensors", name)]
    assert (left, hub.outages) == (["notes.txt", "last-checkpoint/adapter_config.json", "model.safetensors"], 0)

    config = tmp_path / "run" / "adapter_config.json"
    config.write_text(config.read_text().replace(model_dir, "user/model"))
    (tmp_path / "run" / "training_setup.json").unlink()
    with pytest.raises(InputError, match="this adapter's base model"):
        push_run(tmp_path / "run", "user/model", token=TOKEN)


def test_a_readme_of_the_users_own_is_the_card(tmp_path, hub):
    (tmp_path / "README.md").write_text("Mine.")
    changes = {"push_to_hub": True, "hub_token": TOKEN, "hub_model_id": "user/model", "save_strategy": "steps"}
    (trainer := make_trainer(tmp_path, **changes)).train()
    trainer.save_model()
    assert (card_of(hub).text.strip(), (tmp_path / "README.md").read_text()) == ("Mine.", "Mine.")


def test_a_missing_token_fails_before_the_model_loads(tmp_path, hub):
    with pytest.raises(InputError, match="hf auth login"):
        make_trainer(tmp_path, model="no such model", push_to_hub=True)


@pytest.mark.parametrize("refused", ["/create", "/commit/"])
def test_a_failed_upload_loses_nothing(tmp_path, hub, monkeypatch, refused):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    trainer = make_trainer(tmp_path, Script())
    trainer.train()
    hub.refused = refused
    with pytest.raises(HfHubHTTPError, match="quota"):
        trainer.push_to_hub()
    hub.refused = None
    assert main(["push", str(tmp_path), "--hub_model_id", "user/model"]) == 0
    assert "model.safetensors" in hub.repos["user/model"]
    assert "zvp_alpha" in card_of(hub).text


def test_only_results_of_these_weights_are_published(tmp_path, hub, problem_file):
    trainer = make_trainer(tmp_path / "model", extra={"reward_funcs": even_first_token})
    trainer.save_model()
    results = evaluate_model(tmp_path / "model", problem_file, num_samples=2, max_completion_length=2)
    trainer.push_to_hub(token=TOKEN)
    assert scores(card_of(hub)) == {("sums", m): results["benchmarks"]["sums"][m] for m in ("acc@2", "pass@2")}
    trainer.train()
    trainer.push_to_hub(token=TOKEN)
    assert scores(card_of(hub)) == {}


def test_names_in_the_card_stay_text(tmp_path, hub):
    name = "a|b <script>x</script> [c](d) *e*"
    trainer = make_trainer(tmp_path / "model", extra={"eval_dataset": {name: prompts_dataset(4)}})
    trainer.evaluate()
    trainer.push_to_hub(token=TOKEN)
    html = MarkdownIt().enable("table").render(card_of(hub).text)
    assert "<td>a|b &lt;script&gt;x&lt;/script&gt; [c](d) *e*</td>" in html


def test_a_private_push_to_a_public_repository_uploads_nothing(tmp_path, hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.repos["user/model"] = {}
    trainer = make_trainer(tmp_path / "model")
    with pytest.raises(InputError, match="is public"):
        trainer.push_to_hub(private=True)
    with pytest.raises(InputError, match="is public"):
        make_trainer(tmp_path / "model", push_to_hub=True, hub_private_repo=True)
    assert main(["push", str(tmp_path / "model"), "--hub_model_id", "user/model", "--private"]) == 2
    assert hub.repos == {"user/model": {}}
    assert main(["push", str(tmp_path / "model"), "--hub_model_id", "user/other", "--private"]) == 0
    assert (hub.private, "model.safetensors" in hub.repos["user/other"]) == ({"user/other"}, True)


@pytest.mark.parametrize("way", ["push", "every_save", "checkpoint"])
def test_only_the_models_own_files_go_up_and_no_local_path(
    tmp_path, hub, monkeypatch, capsys, model_dir, problem_file, way
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    run, problems = tmp_path / "*a* <b>", shutil.copy(problem_file, tmp_path / "задачи 1.csv")
    run.mkdir()
    (run / "notes.txt").write_text("private")
    changes = {"use_peft": True, "log_completions": True, "save_strategy": "steps", "hub_model_id": "user/model"}
    changes |= {} if way == "push" else {"push_to_hub": True, "hub_strategy": way}
    assert main(["train", *flags(run, model_dir, problem_file, **changes)]) == 0
    evaluate_model(run, problems, num_samples=2, max_completion_length=2)
    capsys.readouterr()
    assert main(["push", str(run), "--hub_model_id", "user/dry", "--dry_run"]) == 0
    listed = re.findall(r"^  (\S+) \(", capsys.readouterr().out, re.MULTILINE)
    assert main(["push", str(run), "--hub_model_id", "user/model"]) == 0

    files = hub.repos.pop("user/model")
    assert hub.repos == {}
    assert set(listed) == {name for name in files if name != "training_args.bin" and "last-checkpoint/" not in name}
    assert sorted(listed) == [
        *("README.md", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"),
        *("tokenizer.json", "tokenizer_config.json", "training_setup.json"),
    ]
    assert ("last-checkpoint/optimizer.pt" in files) == (way == "checkpoint")
    assert [name for name, content in files.items() if tmp_path.parent.name.encode() in content] == []
    card = ModelCard(files["README.md"].decode())
    assert 'name = "user/model"' in card.text and "None" not in card.text
    assert ("задачи 1", "acc@2") in scores(card)


def test_the_heading_takes_a_folders_name_as_text(tmp_path):
    make_trainer(tmp_path / "*a* <b> [c](d)").save_model()
    html = MarkdownIt().render(ModelCard.load(tmp_path / "*a* <b> [c](d)" / "README.md").text)
    assert "<h1>Model Card for *a* &lt;b&gt; [c](d)</h1>" in html


def test_a_card_that_peft_wrote_loses_its_local_base_model(tmp_path, hub, model_dir):
    make_trainer(
        tmp_path, model=model_dir, extra={"peft_config": LoraConfig(target_modules=["q_proj"])}
    ).model.save_pretrained(tmp_path / "apart")
    assert card_errors((tmp_path / "apart" / "README.md").read_text())
    push_run(tmp_path / "apart", "user/model", token=TOKEN)
    assert model_dir not in hub.repos["user/model"]["README.md"].decode()


def test_scores_leave_the_card_with_their_weights(tmp_path, hub):
    trainer = make_trainer(tmp_path)
    trainer.evaluate(prompts_dataset())
    trainer.save_model()
    push_run(tmp_path, "user/model", token=TOKEN)
    assert scores(card_of(hub))
    tiny_model(initializer_range=0.1).save_pretrained(tmp_path)
    push_run(tmp_path, "user/model", token=TOKEN)
    assert scores(card_of(hub)) == {} and "acc@4" not in card_of(hub).text


def test_each_command_names_one_that_works(tmp_path, hub, model_dir, problem_file, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    command = ["train", *flags("my run", model_dir, problem_file, use_peft=True)]
    assert main(command) == 0 and main([*command, "--push_to_hub", "--hub_model_id", "user/adapter"]) == 0
    assert "adapter_model.safetensors" in hub.repos["user/adapter"]  # a finished run is still pushed

    following = next(line for line in capsys.readouterr().err.splitlines() if "trl-zvp export" in line[:20])
    for _ in ("export", "push"):
        assert main(shlex.split(following.replace("USER/NAME", "user/model"))[2:]) == 0
        following = capsys.readouterr().err.splitlines()[-1]
    assert following == "Next: vllm serve user/model" and "model.safetensors" in hub.repos["user/model"]
    assert next_for_model(Path("my run")).endswith("--output_dir 'my run/merged-2'")
    Path("my run/merged").rename("my run/merged-2")
    assert next_for_model(Path("my run")).endswith("--output_dir 'my run/merged'")
