"""Some checkpoints load under two classes, whose weights have other names. An adapter must not get lost there."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.heads.families import GEMMA_4, PACKED, PADDED, VISION, with_vision
from tests.publishing.test_card import quick_start
from tests.publishing.test_round_trip import in_a_folder_of_its_own, log_probs, scored, trained  # noqa: F401
from tests.support import TOKENIZER
from trl_zvp import InputError, export_model

_EYES = {name: VISION[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
CHECKPOINTS = {
    "qwen3.5": PACKED["qwen3.5 with vision"],
    "gemma 4": lambda: with_vision("gemma4", GEMMA_4, _EYES | {"num_hidden_layers": 1, "position_embedding_size": 16}),
    "gpt-oss": PADDED["gpt-oss"][0],
}


def train(family, loader):
    """Gives the log-probabilities before and after. Without a `loader`, TRL takes the class that the config names."""
    (base := CHECKPOINTS[family]()).save_pretrained("base")
    TOKENIZER.save_pretrained("base")
    model = getattr(transformers, loader).from_pretrained("base") if loader else "base"
    experts = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"] if family == "gpt-oss" else None
    adapter = LoraConfig(target_modules=r"(?!.*(vision|visual)).*\.(q_proj|up_proj)", target_parameters=experts)
    return log_probs(base), log_probs(trained("run", model, adapter, max_steps=1, max_completion_length=3).model)


@pytest.mark.parametrize(
    ("family", "loader"),
    [
        ("qwen3.5", None),
        ("qwen3.5", "AutoModelForCausalLM"),
        ("gemma 4", None),
        ("gemma 4", "AutoModelForCausalLM"),
        ("gpt-oss", None),
    ],
)
def test_eval_export_and_the_cards_give_the_trained_model(scored, family, loader):  # noqa: F811
    start, expected = train(family, loader)
    export_model("run", "merged")
    ways = [scored("run"), scored("merged"), log_probs(AutoModelForCausalLM.from_pretrained("merged"))]
    ways += [log_probs(quick_start(folder)[0]["model"]) for folder in ("run", "merged")]
    assert (expected - start).norm() > 1
    assert max((way - expected).norm() for way in ways) < 1e-2
    assert not Path("run/base").exists()


def test_an_adapter_without_a_record_finds_its_class_and_one_with_unused_weights_is_refused(scored):  # noqa: F811
    _, expected = train("qwen3.5", "AutoModelForCausalLM")
    setup = json.loads(Path("run/training_setup.json").read_text())
    Path("run/training_setup.json").write_text(json.dumps(setup | {"architecture": None, "fingerprint": None}))
    torch.testing.assert_close(scored("run"), expected, atol=1e-3, rtol=0)

    weights = load_file("run/adapter_model.safetensors")
    unused = {"base_model.model.model.layers.9.mlp.up_proj.lora_B.weight": torch.ones(2, 2)}
    save_file(weights | unused, "run/adapter_model.safetensors")
    for load in (scored, lambda run: export_model(run, "merged")):
        with pytest.raises(InputError, match=r"doesn't fit the base model.*layers\.9"):
            load("run")
    assert not Path("merged").exists()


def test_a_text_model_that_was_changed_in_memory_is_kept(scored):  # noqa: F811
    CHECKPOINTS["qwen3.5"]().save_pretrained("base")
    model = AutoModelForCausalLM.from_pretrained("base")
    model.model.layers[0].mlp.up_proj.weight.data *= 1.5
    trainer = trained("run", model, LoraConfig(target_modules=["up_proj"]), max_steps=1, max_completion_length=3)
    torch.testing.assert_close(scored("run"), log_probs(trainer.model), atol=1e-3, rtol=0)
