"""Publishing, through the real Hub client and the stand-in server."""

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.errors import HfHubHTTPError
from markdown_it import MarkdownIt
from peft import LoraConfig

from tests.hub_server import TOKEN
from tests.support import Script, flags, make_trainer, prompts_dataset
from trl_zvp import GRESOTrainer, InputError, evaluate_model
from trl_zvp.cli import main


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


def test_pushing_while_training_writes_no_token(tmp_path, hub, model_dir, problem_file):
    changes = {"push_to_hub": True, "hub_token": TOKEN, "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    assert main(["train", *flags(tmp_path / "model", model_dir, problem_file, **changes)]) == 0
    assert {"model.safetensors", "training_args.bin"} <= hub.repos["user/model"].keys()
    assert "zvp_alpha" in card_of(hub).text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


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
    trainer = make_trainer(tmp_path / "model")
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
