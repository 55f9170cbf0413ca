"""Optimiser steps through the real trainer against the float64 reference."""

import math

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.reference import reference_change, score
from tests.support import (
    ALL_KINDS,
    MIXED,
    RIGHT,
    WRONG,
    Script,
    make_trainer,
    relative_error,
    step_logs,
    tiny_model,
    weight_change,
)

pytestmark = pytest.mark.parametrize("backend", ["liger", "trl"])

CASES = {
    "defaults": ({}, {}),
    "only all right": ({"correctness": [RIGHT] * 4}, {}),
    "only all wrong": ({"correctness": [WRONG] * 4}, {}),
    "symmetric": ({}, {"zvp_shaping": "symmetric"}),
    "constant": ({}, {"zvp_shaping": "constant"}),
    "running peak": ({"correctness": [WRONG] * 4}, {"zvp_entropy_peak": "running"}),
    "weights": ({}, {"zvp_alpha": 0.3, "zvp_positive_weight": 0.5, "zvp_negative_weight": 2.0}),
    "no all-wrong side": ({}, {"zvp_negative_weight": 0.0}),
    "no all-right side": ({}, {"zvp_positive_weight": 0.0}),
    "temperature": ({}, {"temperature": 0.6}),
    "accumulation": ({}, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}),
    "-1 and +1": ({"correctness": [[2 * r - 1 for r in group] for group in ALL_KINDS]}, {}),
    "threshold": ({"correctness": [[0.5] * 4, [2] * 4, MIXED, WRONG]}, {"zvp_reward_threshold": 0.5}),
    "None": ({"correctness": [[1, None, 1, 1], [None, 0, 0, None], [1, None, 0, 0], [None, None, None, 0]]}, {}),
    "tool mask": ({"tool_mask": True}, {}),
    "tool mask, running peak": ({"tool_mask": True}, {"zvp_entropy_peak": "running"}),
    "padded to a multiple": ({}, {"pad_to_multiple_of": 16}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_step(tmp_path, backend, case):
    script, changes = Script(**CASES[case][0]), CASES[case][1]
    trainer = make_trainer(tmp_path, script, entropy_backend=backend, **changes)
    assert trainer.entropy_backend == backend
    expected = reference_change(tiny_model(), script.groups.values(), changes)
    assert relative_error(weight_change(trainer), expected) < 1e-3


def test_off_policy_updates_take_the_entropy_anew(tmp_path, backend):
    script, changes = Script(), {"num_iterations": 3, "max_steps": 3, "epsilon_high": 0.28, "zvp_alpha": 0.5}
    trainer = make_trainer(tmp_path, script, entropy_backend=backend, **changes)
    assert (
        relative_error(weight_change(trainer), reference_change(tiny_model(), script.groups.values(), changes)) < 1e-3
    )
    assert step_logs(trainer)[-1]["clip_ratio/region_mean"] > 0


def test_several_updates_from_one_rollout_batch(tmp_path, backend):
    script, updates = Script(), []
    trainer = make_trainer(
        tmp_path, script, entropy_backend=backend, per_device_train_batch_size=8, steps_per_generation=2, max_steps=2
    )
    by_tokens = {tuple(r.tokens): r for group in script.groups.values() for r in group}
    compute_loss = trainer.compute_loss

    def note_rows(model, inputs, **kwargs):
        rows = zip(inputs["completion_ids"], inputs["completion_mask"].bool(), strict=True)
        updates.append([by_tokens[tuple(ids[mask].tolist())] for ids, mask in rows])
        return compute_loss(model, inputs, **kwargs)

    trainer.compute_loss = note_rows
    actual = weight_change(trainer)
    assert relative_error(actual, reference_change(tiny_model(), script.groups.values(), {}, updates=updates)) < 1e-3


def test_a_format_bonus_leaves_wrong_answers_wrong(tmp_path, backend):
    script = Script([WRONG, WRONG, RIGHT, [0, 0, None, 0]], formats=[RIGHT, MIXED, MIXED, MIXED])
    trainer = make_trainer(
        tmp_path,
        script,
        entropy_backend=backend,
        extra={"reward_funcs": [script.format, script.correctness]},
        reward_weights=[0.25, 1.0],
        zvp_correctness_reward="correctness",
    )
    expected = reference_change(tiny_model(), script.groups.values(), {}, format_weight=0.25)
    assert relative_error(weight_change(trainer), expected) < 1e-3


@pytest.mark.parametrize("micro_batch", [1, 16])
def test_fully_masked_responses(tmp_path, backend, micro_batch):
    script = Script(cut_off={(0, 1), (1, 0), (2, 3)})
    trainer = make_trainer(
        tmp_path,
        script,
        entropy_backend=backend,
        mask_truncated_completions=True,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=16 // micro_batch,
    )
    actual = weight_change(trainer)
    for group, slot in [(0, 1), (1, 0), (2, 3)]:
        response = script.groups[script.prompts[group]][slot]
        response.trained = [0] * len(response.tokens)
    assert relative_error(actual, reference_change(tiny_model(), script.groups.values(), {})) < 1e-3


def test_kl_to_a_reference_model(tmp_path, backend, model_dir):
    script, changes = Script(), {"beta": 0.5, "num_iterations": 2, "max_steps": 2, "temperature": 0.8}
    trainer = make_trainer(tmp_path, script, model=model_dir, entropy_backend=backend, **changes)
    assert (
        relative_error(weight_change(trainer), reference_change(tiny_model(), script.groups.values(), changes)) < 1e-3
    )
    assert step_logs(trainer)[-1]["kl"] > 0


def test_lora(tmp_path, backend):
    script = Script(lengths=(8, 30))  # more tokens than one chunk of a frozen head
    model = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    expected = reference_change(model, script.groups.values(), {})
    assert (
        relative_error(weight_change(make_trainer(tmp_path, script, model=model, entropy_backend=backend)), expected)
        < 1e-3
    )


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_with_vllms_importance_sampling_correction(tmp_path, backend, mode):
    """The script stands in for vLLM, with log-probabilities that are off by known amounts."""
    script, model, cap = Script(), tiny_model(), 1.3

    def gap(response, t):
        return 0.15 * (response.tokens[t] % 7 - 3)

    def correction(response, t):
        span = [t] if mode.startswith("token") else range(len(response.tokens))
        ratio = math.exp(sum(gap(response, k) for k in span))
        return ratio if ratio <= cap else cap if mode.endswith("truncate") else 0.0

    with torch.no_grad():
        sampled = [
            [p.item() - gap(r, t) for t, p in enumerate(score(model, r, 1.0)[0])]
            for group in script.groups.values()
            for r in group
        ]
    trainer = make_trainer(
        tmp_path,
        script,
        entropy_backend=backend,
        vllm_importance_sampling_mode=mode,
        vllm_importance_sampling_clip_max=cap,
        extra={"rollout_func": lambda prompts, trainer: script.rollout(prompts, trainer) | {"logprobs": sampled}},
    )
    trainer.use_vllm, trainer._last_loaded_step = True, 0
    expected = reference_change(model, script.groups.values(), {}, correction=correction)
    assert relative_error(weight_change(trainer), expected) < 1e-3
