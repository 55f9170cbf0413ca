"""On each family the trainer gives stock TRL's values and gradients, by the fastest path that is exact for it."""

import logging

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface
from trl import GRPOConfig, GRPOTrainer

from tests.heads.families import IMAGE_TOKEN, PACKED, PADDED, llava, ministral_3
from tests.heads.test_packing import assert_step_matches
from tests.support import MIXED, WRONG, Script, make_trainer, relative_error, tiny_model, weight_change
from trl_zvp import InputError
from trl_zvp.heads import choice


def lora(**options):
    return {"extra": {"peft_config": LoraConfig(init_lora_weights=False, **options)}}


def adapted(model):
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


def assert_matches_stock(folder, build, **changes):
    """Rows of 30 to 45 tokens, with prompts of two lengths. The tied group is skipped."""
    script = Script([MIXED, WRONG, MIXED], lengths=(2, 12))
    changes |= {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
    ours = make_trainer(folder, script, model=build(), zvp_alpha=0.0, **changes)
    stock = make_trainer(folder, script, GRPOTrainer, GRPOConfig, model=build(), **changes)
    ids = torch.randint(3, 90, (3, 30), generator=torch.Generator().manual_seed(0))
    ids[1, :12], mask = ids[0, :12], torch.ones_like(ids)
    mask[1, 25:] = mask[2, :4] = 0
    with torch.no_grad():
        values = [
            t._get_per_token_logps_and_entropies(t.model, ids, mask, 18, compute_entropy=True) for t in (ours, stock)
        ]
    torch.testing.assert_close(values[0][:2], values[1][:2], rtol=0, atol=1e-3)
    assert relative_error(weight_change(ours), weight_change(stock)) < 1e-3
    return ours


@pytest.mark.parametrize("name", PACKED)
def test_a_family_on_the_tuned_path(tmp_path, name):
    ours = assert_matches_stock(tmp_path, PACKED[name])
    assert ours.path.packed
    assert ours.entropy_backend == ("trl" if "gemma 4" in name else "liger")  # its logits have a soft cap
    assert ours.state.log_history[0]["skipped/frac_responses"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("name", ["gemma 4", "qwen3.5"])
def test_an_adapter_on_shared_keys_and_on_recurrent_layers(tmp_path, name):
    assert assert_matches_stock(tmp_path, lambda: adapted(PACKED[name]()), activation_checkpointing=False).path.packed


@pytest.mark.parametrize("name", ["gemma 4", "qwen3.5", "olmo 3"])
def test_half_precision_keeps_the_path(tmp_path, name):
    assert make_trainer(tmp_path, model=adapted(PACKED[name]().bfloat16()), bf16=True).path.packed


def test_a_scale_that_grows_with_the_position_is_that_of_an_unpadded_row(tmp_path):
    """That is also the sampler's. TRL counts the padding before a prompt as positions."""
    assert_step_matches(tmp_path, lambda: ministral_3(steady=10))


@pytest.mark.parametrize("name", PADDED)
def test_a_family_that_keeps_padded_rows(tmp_path, caplog, name):
    build, reason = PADDED[name]
    with caplog.at_level(logging.INFO, logger="trl_zvp"):
        ours = assert_matches_stock(tmp_path, build)
    assert reason in caplog.text.partition("Backbone: padded rows, because ")[2]
    assert "tuned path is off" not in caplog.text
    assert not ours.path.packed and choice.sharing_obstacle(ours) is None


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama4_text", {"intermediate_size_mlp": 16}, "chunked_attention layers"),
        ("llama4_text", {"intermediate_size_mlp": 16, "no_rope_layers": [0, 0]}, "scales a token by its column"),
        ("phimoe", {"sliding_window": 4096}, "windows are in its masks alone"),
    ],
)
def test_what_only_a_long_row_would_show_is_found(tmp_path, caplog, family, changes, reason):
    model = tiny_model(family, num_local_experts=2, router_aux_loss_coef=0.0, **changes)
    with caplog.at_level(logging.INFO, logger="trl_zvp"):
        assert not make_trainer(tmp_path, model=model, entropy_backend="trl").path.packed
    assert reason in caplog.text


def test_sinks_stay_out_though_a_model_with_them_runs_sdpa(tmp_path, monkeypatch, caplog):
    """In half precision, and with sinks too weak for any comparison of values to find."""
    model = PADDED["gpt-oss"][0]()
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-20.0)
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", None)
    model.config._attn_implementation = "sdpa"
    with caplog.at_level(logging.INFO, logger="trl_zvp"):
        assert not make_trainer(tmp_path, model=model, bf16=True, entropy_backend="trl").path.packed
    assert "a term that packing lacks (s_aux)" in caplog.text


def test_a_faint_leak_between_rows_is_found_in_half_precision(tmp_path):
    model = tiny_model().bfloat16()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + 1e-3 * output.roll(1, dims=1))
    assert not make_trainer(tmp_path, model=model, bf16=True).path.packed


# why our head can't be used: the model, and the trainer's settings
HEADS = {
    "soft cap": (lambda: tiny_model("gemma2", final_logit_softcapping=2.0), {}),
    "bias": (lambda: tiny_model("phi"), {}),
    "auxiliary loss": (PADDED["balanced experts"][0], {}),
    "cast_lm_head_to_fp32": (tiny_model, {"cast_lm_head_to_fp32": True}),
}


@pytest.mark.parametrize("obstacle", HEADS)
def test_a_head_that_ours_cannot_stand_in_for(tmp_path, obstacle):
    build, changes = HEADS[obstacle]
    assert assert_matches_stock(tmp_path, build, **changes).entropy_backend == "trl"
    with pytest.raises(InputError, match=obstacle):
        make_trainer(tmp_path, model=build(), entropy_backend="liger", **changes)


def test_images_reach_the_backbone(tmp_path):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, 90, (2, 10), generator=generator).index_fill(1, torch.arange(4), IMAGE_TOKEN)
    pixels = torch.randn(2, 3, 8, 8, generator=generator)

    def gradient(backend):
        trainer = make_trainer(tmp_path, Script(), model=llava(), entropy_backend=backend)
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
