"""TRL's own code for vLLM's colocate mode, on a stand-in engine."""

import copy
import gc
import math
import os
import weakref
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.heads.test_packing import with_lora
from tests.reference import reference_change, score
from tests.support import (
    TOKENIZER,
    G,
    Response,
    make_trainer,
    parity,
    prompts_dataset,
    relative_error,
    settings,
    step_logs,
    tiny_model,
    weight_change,
)
from tests.vllm_stand_in import Engine, vllm_stand_in
from trl_zvp import DynamicSamplingTrainer, InputError, ZVPConfig, ZVPTrainer, probe_model

VLLM = {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_mode": "token_truncate"}
VLLM |= {"max_completion_length": 4, "temperature": 0.8, "zvp_entropy_peak": "response"}


def load(folder, lora):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return with_lora(model) if lora else model


def sampled_groups(engine):
    """All that the engine sampled, graded as `parity` grades. Each response holds the engine's `log_probs`."""
    responses = []
    for request in (request for batch in engine.batches for request in batch):
        prompt, output = TOKENIZER.decode(request.prompt_token_ids), request.outputs[0]
        tokens = output.token_ids
        reward = [0, 1, tokens[0] % 2, tokens[0] % 2][int(prompt[-2]) % 4]
        responses.append(Response(prompt, tokens, [1] * len(tokens), reward, 0.0))
        responses[-1].log_probs = [entry[token].logprob for token, entry in zip(tokens, output.logprobs, strict=True)]
    return [responses[start : start + G] for start in range(0, len(responses), G)]


@pytest.mark.parametrize("trainer_class", [ZVPTrainer, DynamicSamplingTrainer])
@pytest.mark.parametrize("sleep", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_the_engine_samples_from_the_current_weights(tmp_path, model_dir, trainer_class, sleep, lora):
    with vllm_stand_in():
        changes = VLLM | {"vllm_enable_sleep_mode": sleep, "max_steps": 2}
        trainer = make_trainer(tmp_path, None, trainer_class, model=load(model_dir, lora), **changes)
        trainer.train()
    engine = trainer.vllm_generation.llm
    assert trainer.path.packed and trainer.entropy_backend == "liger"
    assert [log["sampling/sampling_logp_difference/max"] < 1e-3 for log in step_logs(trainer)] == [True] * 2
    rounds = engine.events.count("generate")
    assert rounds == 2 if trainer_class is ZVPTrainer else rounds > 2
    assert engine.events.count("sync") == (rounds if sleep else 2)
    assert engine.events[-1] == ("sleep" if sleep else "generate")


@pytest.mark.parametrize(("trainer_class", "lora"), [(ZVPTrainer, True), (DynamicSamplingTrainer, False)])
def test_a_step_with_the_importance_correction_matches_the_reference(tmp_path, model_dir, trainer_class, lora):
    """An engine in bf16 differs from the trainer, so its tokens get weights other than 1."""
    model, cap = load(model_dir, lora), 1.02
    start = copy.deepcopy(model).double()
    with vllm_stand_in():
        changes = VLLM | {"vllm_importance_sampling_clip_max": cap, "vllm_engine_kwargs": {"dtype": "bfloat16"}}
        trainer = make_trainer(tmp_path, None, trainer_class, model=model, **changes)
        change = weight_change(trainer)
    groups = sampled_groups(trainer.vllm_generation.llm)
    if trainer_class is DynamicSamplingTrainer:
        groups = [group for group in groups if len({response.correctness for response in group}) > 1][:4]
    with torch.no_grad():
        own = {id(response): score(start, response, 0.8)[0] for group in groups for response in group}

    def correction(response, t):
        return min(math.exp(own[id(response)][t] - response.log_probs[t]), cap)

    assert relative_error(change, reference_change(start, groups, VLLM, correction=correction)) < 1e-3
    assert relative_error(change, reference_change(start, groups, VLLM)) > 5e-3


def small_adapter(folder, dtype, **options):
    """A change of the size that RL makes, far below a step of half precision."""
    tiny_model(hidden_size=256, intermediate_size=512, initializer_range=0.02).to(dtype).save_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["down_proj"], **options))
    layer = base.model.layers[0].mlp.down_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-4 if dtype == torch.bfloat16 else 1e-5)
    exact = copy.deepcopy(layer).float()
    exact.merge()
    start = layer.base_layer.weight.float().clone()

    def kept(weight):
        change = exact.base_layer.weight.detach() - start
        return float(((weight.float() - start) * change).sum() / change.square().sum())

    return model, layer, kept


@pytest.mark.parametrize(("dtype", "dora"), [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)])
def test_the_engine_gets_the_whole_adapter_and_the_base_stays(tmp_path, dtype, dora):
    model, _, kept = small_adapter(tmp_path, dtype, use_dora=dora)
    before = copy.deepcopy(model.state_dict())
    with vllm_stand_in():
        trainer = make_trainer(tmp_path, model=model, **VLLM)
        trainer.vllm_generation.sync_weights()
    assert 0.9 < kept(trainer.vllm_generation.llm.model.model.layers[0].mlp.down_proj.weight) < 1.1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_quantised_base_reaches_the_engine_dequantised(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    model = get_peft_model(base, LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    ids = torch.tensor([[5, 6, 7]])
    with vllm_stand_in():
        trainer = make_trainer(tmp_path, model=model, **VLLM)
        before = copy.deepcopy(model.state_dict())  # TRL 1.16 has cast the adapter to bf16, which `train` undoes
        trainer.vllm_generation.sync_weights()
    torch.testing.assert_close(trainer.vllm_generation.llm.model(ids).logits, model(ids).logits, atol=1e-2, rtol=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_server_gets_the_whole_adapter_in_its_own_precision(tmp_path, monkeypatch):
    model, _, kept = small_adapter(tmp_path, torch.bfloat16)
    about, sent = {"model_config": {"dtype": "torch.bfloat16", "logprobs_mode": "processed_logprobs"}}, {}
    client = SimpleNamespace(
        init_communicator=lambda device: None,
        get_server_info=lambda: about,
        update_named_params=lambda _, weights: sent.update(weights),
        reset_prefix_cache=lambda: None,
        close_communicator=sent.clear,
    )
    monkeypatch.setattr("trl.generation.vllm_generation.VLLMClient", lambda **_: client)
    with vllm_stand_in():
        trainer = make_trainer(tmp_path, model=model.float(), **VLLM | {"vllm_mode": "server"})
    trainer.vllm_generation.sync_weights()
    weight = sent["model.layers.0.mlp.down_proj.weight"]
    assert weight.dtype == torch.bfloat16 and 0.9 < kept(weight) < 1.1
    trainer.close()
    assert not sent


def test_merged_sampling_holds_the_whole_adapter_in_half_precision(tmp_path):
    model, layer, kept = small_adapter(tmp_path, torch.bfloat16)
    trainer, shares = make_trainer(tmp_path, model=model, merge_adapter_for_sampling=True), []
    layer.base_layer.register_forward_hook(lambda linear, *_: shares.append(kept(linear.weight)))
    trainer.model.train()
    trainer._generate(["Hi"])
    assert 0.9 < shares[0] < 1.1 and kept(layer.base_layer.weight) == 0


def test_other_weights_reach_the_engine_at_the_same_update(tmp_path, model_dir):
    with vllm_stand_in():
        trainer = make_trainer(tmp_path, model=model_dir, **VLLM)
        trainer.sample_groups(prompts_dataset(1))
        trainer.model.model.norm.weight.data.fill_(2)
        trainer.weights_changed()
        trainer.sample_groups(prompts_dataset(1))
    assert trainer.vllm_generation.llm.model.model.norm.weight.unique().tolist() == [2]


def test_the_engines_arguments(tmp_path, model_dir):
    own = {"speculative_config": {"method": "ngram"}}
    changes = {"seed": 7, "bf16": True, "model_init_kwargs": {"revision": "main"}, "vllm_engine_kwargs": own}
    with vllm_stand_in():
        options = make_trainer(tmp_path, model=model_dir, **VLLM | changes).vllm_generation.llm.options
    expected = own | {"seed": 7, "dtype": torch.bfloat16, "revision": "main", "generation_config": "vllm"}
    assert {name: options[name] for name in expected} == expected


def test_a_prompt_beyond_the_engines_length_is_refused_before_training(tmp_path, model_dir):
    data = Dataset.from_dict({"prompt": ["Hi"] * 4 + ["Hi" * 8], "row": range(5)})
    with vllm_stand_in(), pytest.raises(InputError, match=r"vllm_max_model_length=16.*row 5: its prompt has 16"):
        make_trainer(tmp_path, model=model_dir, extra={"train_dataset": data}, vllm_max_model_length=16, **VLLM).train()


def test_the_probe_leaves_neither_its_model_nor_its_engine(tmp_path, model_dir, monkeypatch):
    weights, events = [], []
    monkeypatch.setattr(Engine, "reset_prefix_cache", lambda engine: events.append(engine.events))
    note = torch.nn.modules.module.register_module_parameter_registration_hook
    with vllm_stand_in(), note(lambda _, __, weight: weights.append(weakref.ref(weight))):
        probe_model(model_dir, prompts_dataset(), parity, ZVPConfig(**settings(tmp_path, **VLLM)))
        assert "LOCAL_RANK" not in os.environ and not gc.get_freeze_count()
    assert events[0][-1] == "shutdown" and weights and not any(weight() is not None for weight in weights)
