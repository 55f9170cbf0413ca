"""The notebooks, run in a real kernel with a tiny model in place of their settings."""

import json
import re

import nbformat
import pytest
from huggingface_hub import ModelCard
from nbclient import NotebookClient

from tests.hub_server import TOKEN
from tests.support import ROOT


def run(name, folder, more_code="", **settings):
    """What each cell shows at the end, and how often a picture was drawn again."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    assert "%pip install" in notebook.cells[1].source
    defaults = notebook.cells[2]
    assert all(f"{setting} = " in defaults.source for setting in settings)
    defaults.source += "".join(f"\n{setting} = {value!r}" for setting, value in settings.items()) + more_code
    redrawn = []

    class Client(NotebookClient):
        def process_message(self, msg, *rest):
            if msg["msg_type"] == "update_display_data" and "image/png" in msg["content"]["data"]:
                redrawn.append(msg)
            return super().process_message(msg, *rest)

    Client(notebook, timeout=300, resources={"metadata": {"path": str(folder)}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])], len(redrawn)


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


@pytest.fixture
def tiny(model_dir, problem_file):
    batches = {"GROUP": 2, "PROMPTS": 1, "UPDATES_A_BATCH": 2, "MAX_COMPLETION_LENGTH": 4}
    return {"MODEL": model_dir, "DATA": {"source": problem_file}} | batches


def test_swap_train_push(tmp_path, tiny, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    outputs, redrawn = run(
        "1_swap_train_push", tmp_path, **tiny, STEPS=2, PROBE_PROBLEMS=2, HELD_OUT=2, HUB_MODEL_ID="me/tiny"
    )
    assert any("all-wrong groups" in output.get("text", "") for output in outputs)
    assert len(shown(outputs, "image/png")) == 1 and redrawn
    assert "adapter_model.safetensors" in hub.repos["me/tiny"]
    card = ModelCard(hub.repos["me/tiny"]["README.md"].decode())
    assert "rl-zvp" in card.data.tags and "| acc@2 | 0.0% | 0.0% | 2 samples a problem" in card.text
    assert any("It has not been shown to beat the starting model" in output.get("text", "") for output in outputs)


def test_another_task_takes_an_edit_of_one_cell(tmp_path, tiny):
    (tmp_path / "people.jsonl").write_text("".join(f'{{"prompt": "As JSON: {n}", "age": {n}}}\n' for n in range(8)))
    reward = "\ndef is_even(age, **_):\n    return [float(n % 2 == 0) for n in age]\nREWARDS = [is_even]"
    changes = {"DATA": {"source": "people.jsonl"}, "STEPS": 1, "PROBE_PROBLEMS": 8, "HELD_OUT": 2}
    changes["SFT_COLUMN"] = "age"
    outputs, _ = run("1_swap_train_push", tmp_path, reward, **tiny | changes)
    assert any(re.search(r"right responses +(33.3|50.0|66.7)%", output.get("text", "")) for output in outputs)
    assert any("Supervised stage: 16 updates on 6 worked" in output.get("text", "") for output in outputs)
    record = json.loads((tmp_path / "runs" / "swap" / "_run.json").read_text())
    assert re.fullmatch(r"u:As JSON: \d\na:", record["samples"][0]["prompt"])


def test_grpo_against_zvp(tmp_path, tiny):
    outputs, _ = run("2_grpo_against_zvp", tmp_path, **tiny, ROLLOUTS=4, HELD_OUT=2, SEEDS=1)
    assert "one seed gives no verdict" in shown(outputs, "text/html")[-1]
    for method in ("grpo", "zvp"):
        logs = json.loads((tmp_path / "runs" / "compare" / f"{method}-seed0" / "trainer_state.json").read_text())[
            "log_history"
        ]
        assert (logs[-1]["rollouts"], logs[0]["grad_norm"] > 0) == (4, method == "zvp")


def test_shaping_on_tokens(tmp_path, model_dir):
    outputs, _ = run("3_shaping_on_tokens", tmp_path, MODEL=model_dir, MAX_COMPLETION_LENGTH=6)
    right, wrong, running = (page for page in shown(outputs, "text/html") if "advantages from" in page)
    assert "advantage +0." in right and "advantage -0." not in right
    assert "advantage -0." in wrong and running != wrong
    assert len(shown(outputs, "image/png")) == 1
