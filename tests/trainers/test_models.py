"""On each family, "auto" gives the gradient of TRL's head, and "liger" gives it too or says why it can't."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, LlavaConfig
from trl import GRPOConfig, GRPOTrainer

from tests.support import MIXED, TINY, Script, make_trainer, relative_error, tiny_model, weight_change
from trl_zvp import InputError

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
IMAGE_TOKEN = 2


def vision_language_model():
    torch.manual_seed(0)
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = LlavaConfig(
        vision_config=vision, text_config={"model_type": "llama", **TINY}, image_token_index=IMAGE_TOKEN
    )
    return AutoModelForImageTextToText.from_config(config)


def lora(**options):
    return {"extra": {"peft_config": LoraConfig(init_lora_weights=False, **options)}}


# name: the model, the trainer's settings, and why Liger can't be used
MODELS = {
    "qwen3, tied": (lambda: tiny_model(tie_word_embeddings=True), {}, None),
    "llama, tied": (lambda: tiny_model("llama", tie_word_embeddings=True), {}, None),
    "llama, untied": (lambda: tiny_model("llama", tie_word_embeddings=False), {}, None),
    "gemma without a cap": (lambda: tiny_model("gemma2", final_logit_softcapping=None), {}, None),
    "gemma with a soft cap": (lambda: tiny_model("gemma2", final_logit_softcapping=2.0), {}, "soft cap"),
    "scaled logits": (lambda: tiny_model("granite", logits_scaling=4.0), {}, "scales its logits"),
    "head with a bias": (lambda: tiny_model("phi"), {}, "bias"),
    "experts": (lambda: tiny_model("qwen3_moe", **EXPERTS), {"router_aux_loss_coef": 0.0}, None),
    "experts, balanced": (lambda: tiny_model("qwen3_moe", **EXPERTS), {"router_aux_loss_coef": 0.1}, "auxiliary loss"),
    "vision and language": (vision_language_model, {}, None),
    "fp32 head": (tiny_model, {"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32"),
}


@pytest.mark.parametrize("name", MODELS)
def test_family(tmp_path, name):
    build, changes, obstacle = MODELS[name]

    def trainer(backend):
        return make_trainer(tmp_path, Script(), model=build(), entropy_backend=backend, **changes)

    auto = trainer("auto")
    assert auto.entropy_backend == ("trl" if obstacle else "liger")
    assert relative_error(weight_change(auto), weight_change(trainer("trl"))) < 1e-4
    if obstacle:
        with pytest.raises(InputError, match=obstacle):
            trainer("liger")


def test_images_reach_the_backbone(tmp_path):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, 90, (2, 10), generator=generator).index_fill(1, torch.arange(4), IMAGE_TOKEN)
    pixels = torch.randn(2, 3, 8, 8, generator=generator)

    def gradient(backend):
        trainer = make_trainer(tmp_path, Script(), model=vision_language_model(), entropy_backend=backend)
        log_probs, entropy, _ = trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, torch.ones_like(ids), 4, compute_entropy=True, pixel_values=pixels, num_images=[1, 1]
        )
        (log_probs * entropy.detach()).sum().backward()
        return trainer.model.model.multi_modal_projector.linear_1.weight.grad

    assert relative_error(gradient("liger"), gradient("trl")) < 1e-4


@pytest.mark.parametrize("classes", [(GRPOTrainer, GRPOConfig), ()])
def test_an_adapter_on_the_head_is_refused_as_grpo_refuses_it(tmp_path, classes):
    with pytest.raises(ValueError, match="lm_head"):
        make_trainer(tmp_path, Script(), *classes, **lora(target_modules=["q_proj", "lm_head"]))


def test_a_saved_copy_of_the_head_is_never_read_around(tmp_path):
    def trainer(*classes):
        changes = lora(target_modules=["q_proj"], modules_to_save=["lm_head"])
        return make_trainer(tmp_path, Script([MIXED] * 4), *classes, **changes)

    ours = trainer()
    assert ours.entropy_backend == "trl"
    assert relative_error(weight_change(ours), weight_change(trainer(GRPOTrainer, GRPOConfig))) < 1e-4
