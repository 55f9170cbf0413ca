"""Responses that give no gradient don't run, and the update stays what it was."""

import gc
import json
import logging

import pytest
import torch
import trl
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from tests.heads.test_packing import linear_rows
from tests.reference import reference_change, score
from tests.support import (
    EOS,
    MIXED,
    RIGHT,
    TOKENIZER,
    WRONG,
    Script,
    make_trainer,
    relative_error,
    step_logs,
    tiny_model,
    weight_change,
)
from trl_zvp import MonitoredGRPOTrainer
from trl_zvp.method.rules import row_wise

LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
ONE_MIXED = [RIGHT, MIXED, WRONG, WRONG]
IN_FOUR = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "activation_checkpointing": False}
TWICE = IN_FOUR | {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.02}
ADAM = {"optim": "adamw_torch", "weight_decay": 0.1, "adam_epsilon": 1e-3}


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each call of `train` collects garbage, which would take most of its time among so many imported objects."""
    gc.freeze()
    yield
    gc.unfreeze()


def as_if_vllm(trainer, script):
    """The script stands in for vLLM, with log-probabilities that are a little off."""
    model = tiny_model()
    with torch.no_grad():
        sampled = {
            tuple(r.tokens): [p.item() - 0.05 * (t % 3) for t, p in enumerate(score(model, r, 1.0)[0])]
            for group in script.groups.values()
            for r in group
        }

    def rollout(prompts, trainer):
        output = script.rollout(prompts, trainer)
        return output | {"logprobs": [sampled[tuple(ids)] for ids in output["completion_ids"]]}

    trainer.rollout_func, trainer.use_vllm, trainer._last_loaded_step = rollout, True, 0
    trainer.vllm_generation = type("Engine", (), {"sync_weights": lambda _: None})()
    return trainer


def packed_tokens(script, groups):
    prompts = [script.prompts[group] for group in groups]
    return sum(len(TOKENIZER.encode(p)) - 1 + sum(len(r.tokens) for r in script.groups[p]) for p in prompts)


def beside_stock(folder, script, shared, own=None, build=tiny_model, prepare=lambda trainer, _: trainer, **options):
    """Checks the update. Gives our trainer, and the tokens in each of its passes."""
    stock = prepare(make_trainer(folder, script, GRPOTrainer, GRPOConfig, build(), **options, **shared), script)
    expected = weight_change(stock)
    ours = make_trainer(folder, script, MonitoredGRPOTrainer, None, build(), **options, **shared, **own or {})
    tokens = linear_rows(ours) if build is tiny_model else None
    assert relative_error(weight_change(prepare(ours, script)), expected) < 1e-4
    return ours, tokens


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_every_loss_against_grpo_trainer(tmp_path, loss_type):
    script = Script([RIGHT, MIXED, WRONG, [1, 0, 0, 0]], tool_mask=True)
    ours, tokens = beside_stock(tmp_path, script, TWICE | {"loss_type": loss_type})
    assert sum(tokens[:2]) == packed_tokens(script, [1, 3])  # the old log-probabilities
    if loss_type != "bnpo":  # which keeps TRL's cut, and so has more copies of the prompts
        assert sum(tokens) == 3 * packed_tokens(script, [1, 3])
    assert step_logs(ours)[0]["skipped/frac_responses"] == 0.5


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_every_loss_against_the_reference(tmp_path, loss_type):
    """On the policy that sampled, the losses differ only in the weight of a token."""
    script = Script(ONE_MIXED)
    changes = {"loss_type": loss_type, "zvp_negative_weight": 0.0, "epsilon_high": 5.0, **IN_FOUR}
    if loss_type == "bnpo":
        changes |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16}
    mean = sum(len(r.tokens) for group in script.groups.values() for r in group) / 16

    def weight(response, _):
        own = dict.fromkeys(["grpo", "sapo", "bnpo"], len(response.tokens))
        return mean / (own | {"dr_grpo": 10, "luspo": 1}).get(loss_type, mean)

    expected = reference_change(tiny_model(), script.groups.values(), changes, correction=weight)
    trainer = make_trainer(tmp_path, script, **changes)
    assert relative_error(weight_change(trainer), expected) < 1e-3
    assert step_logs(trainer)[0]["skipped/frac_responses"] == 0.5


@pytest.mark.parametrize(
    ("shared", "own"),
    [
        # At a threshold of 0, rounding would decide which rows the first pass masks.
        ({"importance_sampling_level": "sequence", "off_policy_mask_threshold": 1e-5, "scale_rewards": "batch"}, {}),
        ({"gradient_accumulation_steps": 3, "steps_per_generation": 4, "max_steps": 4, "loss_type": "grpo"}, {}),
        ({"multi_objective_aggregation": "normalize_then_sum", "pad_to_multiple_of": 16}, {"entropy_backend": "trl"}),
        ({"loss_type": "dr_grpo", "scale_rewards": "none"}, {"pack_tokens": False, "entropy_backend": "trl"}),
    ],
)
def test_trls_options(tmp_path, shared, own):
    ours, _ = beside_stock(tmp_path, Script(ONE_MIXED), TWICE | shared, own)
    assert step_logs(ours)[0]["skipped/frac_responses"] == 0.75


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_vllms_correction(tmp_path, mode):
    script = Script(ONE_MIXED)
    _, tokens = beside_stock(tmp_path, script, TWICE | {"vllm_importance_sampling_mode": mode}, prepare=as_if_vllm)
    old = range(4) if trl.__version__ < "1.20" else [1]
    assert sum(tokens) == packed_tokens(script, old) + 2 * packed_tokens(script, [1])


@pytest.mark.skipif(trl.__version__ < "1.20", reason="older ones may have no sampling mask")
def test_vllms_candidates_stay_with_their_tokens(tmp_path):
    def with_candidates(trainer, _):
        def generate(prompts, generate=trainer._generate):
            values = list(generate(prompts))
            values[5] = [[[token, *range(token + 1, 97)][: 2 + token % 3] for token in ids] for ids in values[1]]
            return tuple(values)

        trainer._generate = generate
        return trainer

    ours, _ = beside_stock(tmp_path, Script(ONE_MIXED), TWICE, {"entropy_backend": "trl"}, prepare=with_candidates)
    assert "sampling_mask" in ours._buffered_inputs[-1]


def test_old_log_probabilities_after_rounds_of_sampling(tmp_path):
    script, changes = (
        Script(ONE_MIXED),
        TWICE | {"advantage_rule": "grpo", "tied_groups": "fill", "fill_after_rounds": 1},
    )
    trainer = make_trainer(tmp_path, script, **changes)
    expected, tokens = reference_change(tiny_model(), script.groups.values(), changes), linear_rows(trainer)
    assert relative_error(weight_change(trainer), expected) < 1e-3
    assert tokens == [packed_tokens(script, [1])] * 3


def test_a_rollout_function_can_still_score_tokens(tmp_path):
    script, ids, scores = Script(ONE_MIXED), torch.tensor([[5, 6, 7]]), []

    def rollout(prompts, trainer):
        scores.append(trainer._get_per_token_logps_and_entropies(trainer.model, ids, ids > 0, 2)[0])
        return script.rollout(prompts, trainer)

    make_trainer(tmp_path, script, extra={"rollout_func": rollout}, **TWICE).train()
    assert scores[0].shape == (1, 2)


def test_a_batch_with_inputs_that_we_cannot_cut_keeps_its_rows(tmp_path, monkeypatch):
    """As one with images does. The tiny model ignores this key."""
    inner = GRPOTrainer._generate_and_score_completions

    def with_token_types(trainer, inputs):
        batch = inner(trainer, inputs)
        return batch | {"token_type_ids": torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1) * 0}

    monkeypatch.setattr(GRPOTrainer, "_generate_and_score_completions", with_token_types)
    ours, _ = beside_stock(tmp_path, Script(ONE_MIXED), TWICE)
    assert step_logs(ours)[0]["skipped/frac_responses"] == 0


def test_a_tie_that_float_noise_gives_an_advantage_is_trained_as_trl_does(tmp_path):
    script = Script([[0.7] * 8, [1.0] * 8])
    ours, tokens = beside_stock(tmp_path, script, IN_FOUR | {"num_generations": 8, "learning_rate": 100.0})
    assert (step_logs(ours)[0]["skipped/frac_responses"], len(tokens)) == (0.5, 2)


@pytest.mark.parametrize("own", [{}, {"entropy_backend": "trl"}, {"pack_tokens": False, "entropy_backend": "trl"}])
def test_a_step_without_rows_still_moves_adam_and_logs_no_entropy(tmp_path, own):
    shared = IN_FOUR | ADAM | {"gradient_accumulation_steps": 2, "max_steps": 2, "learning_rate": 0.01}
    ours, tokens = beside_stock(tmp_path, Script([MIXED, MIXED, WRONG, RIGHT]), shared, own)
    first, second = step_logs(ours)
    assert (len(tokens), tokens[-1] <= 2, second["grad_norm"], second["skipped/frac_tokens"]) == (3, True, 0, 1)
    assert [name for name in second if "entropy" in name or "clip_ratio" in name or "advantage" in name] == []
    assert first["entropy"] > 0


def test_the_metrics_and_samples_are_those_of_the_rows_that_run(tmp_path):
    script = Script(ONE_MIXED)
    trainer = make_trainer(tmp_path, script, MonitoredGRPOTrainer, **IN_FOUR)
    trainer.train()
    (log,), groups = step_logs(trainer), list(script.groups.values())
    entropies = [h for response in groups[1] for h in score(tiny_model(), response, 1.0)[1]]
    mean = pytest.approx(sum(entropies) / len(entropies), rel=1e-4)
    assert {name: x for name, x in log.items() if "entropy" in name} == {"entropy": mean, "groups/entropy_mixed": mean}
    assert log["skipped/frac_tokens"] == pytest.approx(log["groups/frac_wasted_tokens"])
    assert {sample["kind"] for sample in trainer.token_samples()} == {"mixed"}


@row_wise
def wrong_by_entropy(batch):
    return torch.where(batch.signs[:, None] < 0, -batch.entropy, batch.grpo[:, None])


def at_risk():
    script = Script(ONE_MIXED)
    response = script.groups[script.prompts[2]][0]
    response.tokens, response.trained = [EOS], [1]
    return script


@pytest.mark.parametrize(
    ("script", "changes", "running"),
    [
        (Script(ONE_MIXED), {}, [0, 1, 2, 3]),
        (Script(ONE_MIXED), {"zvp_alpha": 0.0}, [1]),
        (Script(ONE_MIXED), {"zvp_positive_weight": 0.0}, [1, 2, 3]),
        (at_risk(), {"zvp_collapse_guard": True}, [0, 1, 3]),
        (Script([RIGHT, MIXED, [0.5] * 4, WRONG]), {}, [0, 1, 3]),
        (Script(ONE_MIXED, cut_off={(0, slot) for slot in range(4)}), {"mask_truncated_completions": True}, [1, 2, 3]),
        (Script([[0.7] * 4, MIXED, WRONG, RIGHT]), {"advantage_rule": "maxrl"}, [1]),
        (Script(ONE_MIXED), {"advantage_rule": "ngrpo"}, [1, 2, 3]),
        (Script(ONE_MIXED), {"advantage_rule": wrong_by_entropy}, [1, 2, 3]),
        (Script(ONE_MIXED), {"advantage_rule": lambda batch: batch.grpo}, [0, 1, 2, 3]),
    ],
)
def test_which_groups_run(tmp_path, script, changes, running):
    trainer, every = (
        make_trainer(tmp_path, script, skip_zero_advantages=skips, **IN_FOUR, **changes) for skips in (True, False)
    )
    tokens = linear_rows(trainer)
    assert relative_error(weight_change(trainer), weight_change(every)) < 1e-4
    assert sum(tokens) == packed_tokens(script, running)
    assert [step_logs(each)[0]["skipped/frac_responses"] for each in (trainer, every)] == [1 - len(running) / 4, 0]


def experts():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return tiny_model("qwen3_moe", **sizes)


@pytest.mark.parametrize(
    ("shared", "options", "reason"),
    [
        ({"beta": 0.5}, {"extra": {"peft_config": LoraConfig(target_modules=["up_proj"])}}, "KL"),
        ({"entropy_coef": 0.5}, {}, "entropy bonus"),
        ({"top_entropy_quantile": 0.5}, {}, "top_entropy_quantile"),
        ({"neftune_noise_alpha": 5.0}, {}, "NEFTune"),
        ({"disable_dropout": False}, {"build": lambda: tiny_model(attention_dropout=0.2)}, "dropout"),
        ({"router_aux_loss_coef": 0.5}, {"build": experts}, "auxiliary loss"),
    ],
)
def test_where_the_update_would_change_all_rows_run_and_the_log_says_why(tmp_path, caplog, shared, options, reason):
    with caplog.at_level(logging.INFO, logger="trl_zvp"):
        ours, _ = beside_stock(tmp_path, Script(ONE_MIXED), TWICE | shared, **options)
    assert reason in caplog.text.partition("No response is skipped, because ")[2]
    assert step_logs(ours)[0]["skipped/frac_responses"] == 0


def test_a_subclass_that_changes_the_advantages_keeps_its_rows(tmp_path):
    class Optimist(MonitoredGRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"advantages": batch["advantages"] + 1}

    script = Script(ONE_MIXED)
    expected = weight_change(make_trainer(tmp_path, script, advantage_rule=lambda batch: batch.grpo + 1, **TWICE))
    assert relative_error(weight_change(make_trainer(tmp_path, script, Optimist, **TWICE)), expected) < 1e-4


def test_evaluation_keeps_all_rows(tmp_path):
    script = Script(ONE_MIXED)
    trainer = make_trainer(tmp_path, script, MonitoredGRPOTrainer, per_device_eval_batch_size=16)
    tokens = linear_rows(trainer)
    trainer.evaluate(trainer.train_dataset)
    assert sum(tokens) == packed_tokens(script, range(4))
    assert trainer.state.log_history[-1]["eval_groups/entropy_all_wrong"] > 0


def test_a_run_that_skips_everything_keeps_its_record_current(tmp_path):
    for steps in (1, 2):
        changes = {"max_steps": steps, "save_strategy": "steps", "save_steps": 1}
        trainer = make_trainer(tmp_path, Script([WRONG] * 4), MonitoredGRPOTrainer, **changes)
        trainer.train(resume_from_checkpoint=steps == 2)
        record = json.loads((tmp_path / "_run.json").read_text())
        assert (record["samples"], record["record"]["settings"]["max_steps"]) == ([], steps)
