"""Sampling without vLLM."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests.heads.families import PACKED, PADDED
from tests.heads.test_packing import with_lora
from tests.support import make_trainer, tiny_model

PROMPTS = [prompt for prompt in ("Hi?", "A longer prompt?", "Hi!") for _ in range(4)]
# Many end tokens, so that responses end at different times.
ENDINGS = {"eos_token_id": list(range(1, 15))}
MODELS = PACKED | {name: model for name, (model, _) in PADDED.items()}


def sample(folder, model, *classes, **changes):
    extra = {"train_dataset": Dataset.from_dict({"prompt": PROMPTS})}
    changes["generation_kwargs"] = ENDINGS | changes.get("generation_kwargs", {})
    trainer = make_trainer(folder, None, *classes, model=model, extra=extra, **changes)
    trainer.model.train()
    rows = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel()))
    return trainer._generate(PROMPTS)[1], rows


@pytest.mark.parametrize("name", MODELS)
def test_the_samples_are_grpos_for_less_work(tmp_path, name):
    expected, all_rows = sample(tmp_path, MODELS[name](), GRPOTrainer, GRPOConfig)
    samples, rows = sample(tmp_path, MODELS[name]())
    assert samples == expected
    assert rows[0] == all_rows[0] / 4
    ends = [next((t for t, token in enumerate(ids) if token in ENDINGS["eos_token_id"]), 99) for ids in samples]
    assert rows[1:] == [sum(end >= step for end in ends) for step in range(1, len(rows))]
    assert rows[-1] < 12


@pytest.mark.parametrize(
    ("dropout", "changes"),
    [
        (0.3, {}),
        (0.0, {"cache_implementation": "static"}),
        (0.0, {"repetition_penalty": 1.5, "top_k": 20}),
        (0.0, {"generation_kwargs": {"num_beams": 2}}),
        (0.0, {"generation_kwargs": {"use_cache": False}}),
        (0.0, {"generation_kwargs": {"prefill_chunk_size": 4}}),
    ],
)
def test_other_ways_of_sampling_give_grpos_samples_too(tmp_path, dropout, changes):
    expected, _ = sample(tmp_path, with_lora(tiny_model(), lora_dropout=dropout), GRPOTrainer, GRPOConfig, **changes)
    assert sample(tmp_path, with_lora(tiny_model(), lora_dropout=dropout), **changes)[0] == expected


@pytest.mark.parametrize("dora", [False, True])
def test_a_merged_adapter_samples_without_dropout_and_leaves_the_weights(tmp_path, dora):
    expected, _ = sample(tmp_path, with_lora(tiny_model(), use_dora=dora), GRPOTrainer, GRPOConfig)
    model = with_lora(tiny_model(), lora_dropout=0.5, use_dora=dora)
    before, calls = {name: value.clone() for name, value in model.state_dict().items()}, []
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    layer.lora_A.default.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    assert sample(tmp_path, model, merge_adapter_for_sampling=True)[0] == expected
    assert 12 not in calls
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not layer.merged and layer.lora_dropout.default.training


@pytest.mark.parametrize(
    ("changes", "prefills"), [({}, 3), ({"pack_tokens": False}, 12), ({"neftune_noise_alpha": 5.0}, 12)]
)
def test_scoring_another_model_keeps_to_the_trainers_settings(tmp_path, changes, prefills):
    trainer, other, rows = make_trainer(tmp_path, **changes), tiny_model(), []
    other.model.embed_tokens.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    trainer.sample_from(other)
    trainer._generate(PROMPTS)
    assert rows[0] == prefills
