"""From LoRA and QLoRA to a plain model."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.evaluation.test_evaluate import samples
from tests.hub_server import TOKEN
from tests.support import TOKENIZER, flags, tiny_model
from trl_zvp import InputError, evaluate_model, export_model, push_run
from trl_zvp.cli import main
from trl_zvp.store.loading import keep_4_bit_layout


@pytest.mark.parametrize("kind", ["lora", "tied head", "qlora"])
def test_train_evaluate_export_and_push(tmp_path, problem_file, hub, kind):
    tiny_model(hidden_size=64, intermediate_size=64, head_dim=32, tie_word_embeddings=True).save_pretrained(
        tmp_path / "base"
    )
    TOKENIZER.save_pretrained(tmp_path / "base")
    changes = {
        "use_peft": True,
        "lora_target_modules": "all-linear",
        "learning_rate": 1.0,
        "load_in_4bit": kind == "qlora",
    }
    changes |= {"lora_modules_to_save": "lm_head"} if kind == "tied head" else {}
    assert main(["train", *flags(tmp_path / "run", tmp_path / "base", problem_file, **changes)]) == 0
    assert main(["export", str(tmp_path / "run"), "--output_dir", str(tmp_path / "merged")]) == 0

    four_bits = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    base, ids = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "base", **four_bits if kind == "qlora" else {}),
        torch.tensor([[5, 6, 7]]),
    )
    keep_4_bit_layout(base)
    untrained = base(ids).logits
    expected = PeftModel.from_pretrained(base, tmp_path / "run")(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    assert (merged - expected).norm() < 0.01 * (untrained - expected).norm()
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())

    results = [
        evaluate_model(tmp_path / name, problem_file, num_samples=1, temperature=0, max_completion_length=3)
        for name in ("run", "merged")
    ]
    assert [bool(each["settings"]["quantization"]) for each in results] == [kind == "qlora", False]
    assert samples(tmp_path / "run" / "eval") == samples(tmp_path / "merged" / "eval")
    push_run(tmp_path / "merged", "user/model", token=TOKEN)
    assert {"model.safetensors", "config.json", "tokenizer.json", "training_setup.json"} <= hub.repos[
        "user/model"
    ].keys()
    with pytest.raises(InputError, match="already holds"):
        export_model(tmp_path / "run", tmp_path / "merged")
    with pytest.raises(InputError, match="is a full model"):
        export_model(tmp_path / "merged", tmp_path / "again")


def test_any_model_is_evaluated_in_4_bits_on_request(tmp_path, model_dir, problem_file):
    for name, flag in (("full", "false"), ("small", "true")):
        options = ["--benchmarks", problem_file, "--max_completion_length", "4", "--output_dir", str(tmp_path / name)]
        assert main(["eval", "--model_name_or_path", model_dir, "--load_in_4bit", flag, *options]) == 0
    assert samples(tmp_path / "full") != samples(tmp_path / "small")
