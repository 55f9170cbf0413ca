"""TRL's own code for vLLM's colocate mode, on a stand-in engine."""

import copy
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.heads.test_packing import with_lora
from tests.reference import reference_change, score
from tests.support import TOKENIZER, G, Response, make_trainer, relative_error, step_logs, weight_change
from tests.vllm_stand_in import vllm_stand_in
from trl_zvp import DynamicSamplingTrainer, ZVPTrainer

VLLM = {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_mode": "token_truncate"}
VLLM |= {"max_completion_length": 4, "temperature": 0.8}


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
    with vllm_stand_in(torch.bfloat16):
        changes = VLLM | {"vllm_importance_sampling_clip_max": cap}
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
