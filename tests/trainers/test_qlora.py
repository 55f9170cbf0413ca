"""QLoRA takes the step of LoRA on the same weights written out in full."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import Script, make_trainer, tiny_model


@pytest.mark.parametrize("backend", ["auto", "trl"])
def test_the_gradient_passes_through_4_bit_layers_after_an_evaluation(tmp_path, monkeypatch, backend):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # where it would repack the weights
    tiny_model(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path / "base")

    def step(quantised):
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=four_bits)
        base = base if quantised else base.dequantize(torch.float32)
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
        trainer = make_trainer(tmp_path / str(quantised), Script(), model=model, entropy_backend=backend)
        trainer.evaluate(trainer.train_dataset)
        trainer.train()
        return torch.cat([p.detach().float().flatten() for name, p in model.named_parameters() if "lora_B" in name])

    actual, expected = step(True), step(False)
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "master_weights"), [("qlora", True), ("qlora", False), ("qdora", False), ("lora in bf16", False)]
)
def test_an_adapter_in_half_precision_resumes_to_the_weights_of_an_unbroken_run(tmp_path, kind, master_weights):
    tiny_model(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path / "base")
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    changes = {"bf16": True, "max_steps": 2, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}

    def run(checkpoint):
        base = AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", dtype="bfloat16", **options if "q" in kind else {}
        )
        torch.manual_seed(0)
        adapter = LoraConfig(target_modules=["v_proj"], use_dora=kind == "qdora")
        model = get_peft_model(base, adapter, autocast_adapter_dtype="q" in kind)
        make_trainer(tmp_path / "run", Script(), model=model, master_weights=master_weights, **changes).train(
            checkpoint
        )
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    unbroken = run(None)
    assert any(weight.dtype == torch.bfloat16 for weight in unbroken.values()) != master_weights
    torch.testing.assert_close(run(str(tmp_path / "run" / "checkpoint-1")), unbroken, rtol=0, atol=0)
