"""The packed backbone, through the real trainer."""

import logging

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from trl import GRPOConfig, GRPOTrainer

from tests.heads.families import PACKED
from tests.reference import reference_change
from tests.support import EOS, MIXED, TOKENIZER, Script, make_trainer, relative_error, tiny_model, weight_change
from trl_zvp import InputError
from trl_zvp.heads import attention, chunked
from trl_zvp.heads.table import HEADS, Head

IN_FOUR = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}


MODELS = {name: PACKED[name] for name in ("qwen3", "mistral", "gemma 3 with vision")}


def with_lora(model, **options):
    config = LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False, **options)
    return get_peft_model(model, config)


def assert_step_matches(folder, build=tiny_model, lora=False, **changes):
    """With a response of one token, and one that is masked throughout."""
    script, model = Script(lengths=(2, 9), cut_off={(1, 2)}), with_lora(build()) if lora else build()
    groups = list(script.groups.values())
    groups[0][1].tokens, groups[0][1].trained = [EOS], [1]
    groups[1][2].trained = [0] * len(groups[1][2].tokens)
    expected = reference_change(model, groups, changes)
    changes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2} | changes
    trainer = make_trainer(folder, script, model=model, mask_truncated_completions=True, **changes)
    assert trainer.path.packed
    assert relative_error(weight_change(trainer), expected) < 1e-3
    return trainer


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
@pytest.mark.parametrize(("backend", "lora", "checkpointing"), [("liger", True, True), ("trl", False, False)])
def test_a_step_matches_the_reference(tmp_path, monkeypatch, name, backend, lora, checkpointing):
    monkeypatch.setattr(attention, "WINDOW_BLOCK", 5)
    assert_step_matches(tmp_path, MODELS[name], lora, entropy_backend=backend, activation_checkpointing=checkpointing)


def test_reentrant_checkpointing(tmp_path):
    assert_step_matches(tmp_path, lora=True, activation_checkpointing_kwargs={"use_reentrant": True})


def linear_rows(trainer):
    rows = []
    layer = next(module for name, module in trainer.model.named_modules() if name.endswith("up_proj"))
    layer.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[:-1].numel()))
    return rows


@pytest.mark.parametrize(
    ("micro_batch", "backend", "name"), [(4, "liger", "qwen3"), (8, "trl", "qwen3"), (16, "liger", "qwen3.5")]
)
def test_linear_layers_see_real_tokens_and_each_prompt_once(tmp_path, micro_batch, backend, name):
    script = Script()
    changes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 16 // micro_batch}
    changes |= {"entropy_backend": backend, "activation_checkpointing": False, "pad_to_multiple_of": 16}
    trainer = make_trainer(tmp_path, script, model=with_lora(PACKED[name](), lora_dropout=0.05), **changes)
    rows = linear_rows(trainer)
    trainer.train()
    responses = sum(len(response.tokens) for group in script.groups.values() for response in group)
    assert sum(rows) == responses + sum(len(TOKENIZER.encode(prompt)) - 1 for prompt in script.prompts)


def test_lora_dropout_draws_the_same_masks_when_checkpointing_repeats_a_layer(tmp_path):
    def change(dropout, checkpointing):
        model = with_lora(tiny_model(), lora_dropout=dropout)
        return weight_change(make_trainer(tmp_path, Script(), model=model, activation_checkpointing=checkpointing))

    expected = change(0.3, False)
    assert relative_error(change(0.3, True), expected) < 1e-5
    assert relative_error(expected, change(0.0, False)) > 0.1


def test_without_packing_lora_dropout_draws_grpos_masks(tmp_path):
    def change(*classes, **changes):
        model = with_lora(tiny_model(), lora_dropout=0.3)
        return weight_change(make_trainer(tmp_path, Script([MIXED] * 4), *classes, model=model, **IN_FOUR, **changes))

    expected = change(GRPOTrainer, GRPOConfig)
    assert relative_error(change(pack_tokens=False), expected) < 1e-4
    assert relative_error(change(), expected) > 0.1


@pytest.mark.parametrize("name", MODELS)
def test_no_tensor_is_tokens_by_tokens(tmp_path, monkeypatch, name):
    monkeypatch.setattr(attention, "WINDOW_BLOCK", 32)
    shapes = set()

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            shapes.update([tuple(result.shape)] if torch.is_tensor(result) else [])
            return result

    trainer = make_trainer(
        tmp_path, Script([MIXED], lengths=(200, 220)), model=MODELS[name](), per_device_train_batch_size=4
    )
    with Shapes():
        trainer.train()
    assert max(map(max, filter(None, shapes))) > 800
    assert not [shape for shape in shapes if sum(size >= 200 for size in shape) > 1]


@pytest.mark.parametrize(
    "changes",
    [
        {"loss_type": "bnpo"},
        {"top_entropy_quantile": 0.5},
        {"entropy_coef": 0.5},
        {"gradient_accumulation_steps": 2, "steps_per_generation": 4, "max_steps": 2},
        {"gradient_accumulation_steps": 3, "steps_per_generation": 4, "num_iterations": 3, "max_steps": 4},
    ],
)
def test_regrouping_never_changes_an_update(tmp_path, changes):
    changes = IN_FOUR | {"learning_rate": 0.01} | changes
    expected = weight_change(make_trainer(tmp_path, Script([MIXED] * 4), GRPOTrainer, GRPOConfig, **changes))
    assert relative_error(weight_change(make_trainer(tmp_path, Script([MIXED] * 4), **changes)), expected) < 1e-4


@pytest.mark.parametrize(
    ("build", "changes", "reason"),
    [
        (lambda: tiny_model("recurrent_gemma", num_hidden_layers=3, lru_width=32), {}, "outside the cache"),
        (lambda: tiny_model(attention_dropout=0.1), {}, "dropout"),
        (lambda: tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), {}, "scales its positions"),
        (tiny_model, {"neftune_noise_alpha": 5.0}, "NEFTune"),
        (tiny_model, {"pack_tokens": False}, "pack_tokens is off"),
    ],
)
def test_other_models_keep_padded_rows_and_the_log_says_why(tmp_path, caplog, build, changes, reason):
    with caplog.at_level(logging.INFO, logger="trl_zvp"):
        assert not make_trainer(tmp_path, model=build(), **changes).path.packed
    assert reason in caplog.text.partition("Backbone: padded rows, because ")[2]


def crash(*_):
    raise ImportError("No module named 'cutlass'")


def wrong_gradient(*arguments):
    loss, hidden_grad = chunked.loss_and_gradient(*arguments)
    return loss, None if hidden_grad is None else hidden_grad * 1.1


@pytest.mark.parametrize(("kernel", "reason"), [(crash, "cutlass"), (wrong_gradient, "differ from plain")])
def test_a_faulty_head_is_found_at_the_start(tmp_path, monkeypatch, caplog, kernel, reason):
    monkeypatch.setitem(HEADS, (False, False), Head("faulty", kernel))
    assert assert_step_matches(tmp_path, lora=True).entropy_backend == "trl"
    assert reason in caplog.text
    with pytest.raises(InputError, match=reason):
        make_trainer(tmp_path, model=with_lora(tiny_model()), entropy_backend="liger")


@pytest.mark.parametrize("bf16", [False, True])
def test_faulty_packing_is_found_at_the_start(tmp_path, monkeypatch, caplog, bf16):
    monkeypatch.setattr(attention, "_causal", lambda q, k, v, *_: q + (k + v).mean(dim=1, keepdim=True))
    trainer = make_trainer(tmp_path, bf16=bf16)
    assert (trainer.path.packed, trainer.entropy_backend) == (False, "liger")
    assert "differ from plain torch's" in caplog.text


def test_under_autocast_lora_inputs_are_not_copied_and_nothing_changes(tmp_path):
    def run(*classes):
        model, seen = with_lora(tiny_model().bfloat16()), set()
        changes = {"bf16": True} | ({} if classes else {"pack_tokens": False, "entropy_backend": "trl", "zvp_alpha": 0})
        trainer = make_trainer(tmp_path, None, *classes, model=model, **changes)
        layer = model.base_model.model.model.layers[0].mlp.up_proj.lora_A.default
        layer.register_forward_pre_hook(lambda _, x: seen.update([x[0].dtype] * torch.is_grad_enabled()))
        return weight_change(trainer), seen

    (ours, our_dtypes), (theirs, their_dtypes) = run(), run(GRPOTrainer, GRPOConfig)
    assert (our_dtypes, their_dtypes) == ({torch.bfloat16}, {torch.float32})
    assert relative_error(ours, theirs) < 0.02
