"""Set-ups that `GRPOTrainer` trains to another model than its user expects, and that our defaults get right."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig, GPT2Config, GPT2LMHeadModel
from trl import GRPOConfig

from tests.reference import reference_change
from tests.support import (
    EOS,
    MIXED,
    RIGHT,
    TOKENIZER,
    Script,
    even_first_token,
    make_trainer,
    prompts_dataset,
    relative_error,
    settings,
    step_logs,
    tiny_model,
    weight_change,
    weights,
)
from trl_zvp import InputError, ZVPConfig, ZVPTrainer, probe_model

CONFIGS = pytest.mark.parametrize("config_class", [ZVPConfig, GRPOConfig])
SAVING = {"save_strategy": "steps", "optim": "adamw_torch", "learning_rate": 1e-3, "shuffle_dataset": True}


@pytest.mark.parametrize("beta", [0.0, 0.04])
def test_a_frozen_adapter_is_refused_but_can_be_probed(tmp_path, beta):
    def frozen():
        return get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], inference_mode=True))

    trainer = make_trainer(tmp_path, model=frozen(), beta=beta)
    with pytest.raises(InputError, match=r"no trainable weight.*is_trainable=True"):
        trainer.train()
    options = {"processing_class": trainer.processing_class}
    assert probe_model(frozen(), prompts_dataset(), even_first_token, trainer.args, **options).problems == 8


@CONFIGS
def test_the_defaults_are_settled_and_announced(tmp_path, config_class, capsys):
    given = config_class(**settings(tmp_path, beta=0.1))
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], lora_dropout=0.1))
    trainer = ZVPTrainer(model, even_first_token, given, prompts_dataset(), processing_class=TOKENIZER)
    args = trainer.args
    assert (args.zvp_entropy_peak, args.vllm_importance_sampling_mode) == ("running", "token_truncate")
    given.max_steps = 2
    assert trainer.train().global_step == 2
    said = capsys.readouterr().err
    assert "Correctness is judged by even_first_token" in said and "Dropout is off" in said
    if config_class is GRPOConfig:  # it may be given to a stock trainer next
        assert (given.vllm_importance_sampling_mode, given.disable_dropout) == ("sequence_mask", False)


def test_a_value_that_was_set_on_purpose_wins(tmp_path):
    own = {"disable_dropout": False, "vllm_importance_sampling_mode": "sequence_mask", "master_weights": False}
    best = {"eval_strategy": "steps", "save_strategy": "steps", "load_best_model_at_end": True}
    model = tiny_model().bfloat16()
    extra = {"eval_dataset": prompts_dataset(2)}
    trainer = make_trainer(
        tmp_path, model=model, extra=extra, num_iterations=2, metric_for_best_model="loss", **own | best
    )
    trainer.train()
    assert {name: getattr(trainer.args, name) for name in own} == own
    assert (trainer.args.metric_for_best_model, trainer.args.greater_is_better) == ("eval_loss", False)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.bfloat16}


@CONFIGS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_of_a_half_precision_model_are_kept(tmp_path, config_class, dtype):
    changes = {"config_class": config_class, "learning_rate": 1e-5}
    half, full = (
        make_trainer(tmp_path, Script(), model=m, **changes)
        for m in (tiny_model().to(dtype), tiny_model().to(dtype).float())
    )
    assert relative_error(weight_change(half), weight_change(full)) < 1e-3


def test_the_reference_model_is_widened_with_the_policy(tmp_path, model_dir):
    trainer = make_trainer(tmp_path, model=model_dir, model_init_kwargs={"dtype": "bfloat16"}, beta=0.1)
    trainer.train()
    assert step_logs(trainer)[0]["kl"] < 1e-9


def test_a_layer_that_is_trained_whole_beside_an_adapter_is_widened_alone(tmp_path):
    model = get_peft_model(tiny_model().bfloat16(), LoraConfig(target_modules=["q_proj"], modules_to_save=["up_proj"]))
    assert weight_change(make_trainer(tmp_path, model=model, learning_rate=1e-5)).count_nonzero() > 0.8 * 2 * 32 * 48
    assert {(w.requires_grad, w.dtype) for w in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}


def test_a_qlora_adapter_keeps_its_float32_values(tmp_path, model_dir):
    bits = BitsAndBytesConfig(load_in_4bit=True)
    base = type(tiny_model()).from_pretrained(model_dir, quantization_config=bits, dtype=torch.bfloat16)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    before = weights(model)
    make_trainer(tmp_path, model=model, bf16=True, learning_rate=0.0).train()
    assert weights(model).equal(before)


@CONFIGS
@pytest.mark.parametrize("kind", ["layers", "number"])
def test_an_unchanged_policy_with_dropout_has_no_kl_and_no_clipping(tmp_path, config_class, kind):
    shape = {"vocab_size": len(TOKENIZER), "n_embd": 32, "n_layer": 1, "n_head": 2, "eos_token_id": EOS}
    model = GPT2LMHeadModel(GPT2Config(**shape)) if kind == "layers" else tiny_model(attention_dropout=0.5)
    model.save_pretrained(tmp_path / "base")
    changes = {"beta": 0.04, "num_iterations": 2, "max_steps": 2, "learning_rate": 0.0}
    trainer = make_trainer(tmp_path, model=str(tmp_path / "base"), config_class=config_class, **changes)
    trainer.train()
    assert all(log["kl"] < 1e-8 and log["clip_ratio/region_mean"] == 0 for log in step_logs(trainer))
    assert getattr(trainer.model.config, "attn_pdrop" if kind == "layers" else "attention_dropout") > 0


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_a_failed_grader_is_no_wrong_answer_beside_a_second_reward(tmp_path, named, aggregation):
    script = Script([[1, None, 1, 1], [None, -1, -1, -1]] * 2, formats=[[0.5] * 4] * 4)

    def solves(**columns):
        return script.correctness(**columns)

    extra = {"reward_funcs": [script.correctness if named else solves, script.format]}
    trainer = make_trainer(tmp_path, script, extra=extra, zvp_alpha=0.0, multi_objective_aggregation=aggregation)
    assert not weight_change(trainer).any()


def test_none_for_a_whole_group_leaves_it_to_the_other_rewards(tmp_path):
    script = Script([[None] * 4, [1, None, 0, 1], RIGHT, MIXED], formats=[[0, 1, 0.5, 0]] * 4)
    trainer = make_trainer(tmp_path, script, extra={"reward_funcs": [script.correctness, script.format]})
    expected = reference_change(tiny_model(), script.groups.values(), {}, format_weight=1.0)
    assert relative_error(weight_change(trainer), expected) < 1e-3


def peaking_at(best):
    def reward(row, trainer_state, **_):
        return [0.9 - 0.1 * abs(trainer_state.global_step - best) + 0.01 * (i % 4) for i in range(len(row))]

    return {"reward_funcs": reward, "eval_dataset": prompts_dataset(2)}


@CONFIGS
def test_the_best_model_is_chosen_by_its_score(tmp_path, config_class):
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    trainer = make_trainer(tmp_path, config_class=config_class, extra=peaking_at(2), max_steps=3, **SAVING | best)
    trainer.train()
    assert (trainer.state.best_global_step, trainer.state.best_metric) == (2, pytest.approx(0.915))


@pytest.mark.parametrize("best", [0, 2])
def test_keep_best_counts_the_start_and_resumes_in_a_folder_that_has_moved(tmp_path, best):
    def run(folder, checkpoint=None):
        changes = {"keep_best": True, "max_steps": 20, "save_total_limit": 20, "per_device_train_batch_size": 4}
        trainer = make_trainer(tmp_path / folder, extra=peaking_at(best), **SAVING | changes)
        trainer.train(checkpoint)
        evaluated = [log["step"] for log in trainer.state.log_history if "eval_score" in log]
        return evaluated, trainer.state.best_global_step, weights(trainer.model)

    whole = run("first")
    (tmp_path / "first").rename(tmp_path / "moved")
    last = weights(type(tiny_model()).from_pretrained(tmp_path / "moved" / "checkpoint-20"))
    shutil.rmtree(tmp_path / "moved" / "checkpoint-20")
    resumed = run("moved", str(tmp_path / "moved" / "checkpoint-14"))
    assert resumed[:2] == whole[:2] == (list(range(0, 21, 2)), best)
    assert resumed[2].equal(whole[2]) and whole[2].equal(weights(tiny_model())) == (best == 0)
    assert weights(type(tiny_model()).from_pretrained(tmp_path / "moved" / "checkpoint-20")).equal(last)


def rates(trainer):
    return [log["learning_rate"] / 1e-3 for log in step_logs(trainer)]


@pytest.mark.parametrize(
    ("schedule", "checkpoint", "expected"),
    [
        ("linear", 4, [0.1] * 5 + [0.1]),
        ("linear", 2, [0.5] * 4 + [0.4, 0.3, 0.2, 0.1]),
        ("constant", 4, [1] * 6),
    ],
)
def test_an_extended_run_does_not_jump_back_to_a_high_rate(tmp_path, schedule, checkpoint, expected):
    def run(steps, start=None):
        changes = {"lr_scheduler_type": schedule, "save_steps": 1, "per_device_train_batch_size": 4}
        trainer = make_trainer(tmp_path, max_steps=steps, **SAVING | changes)
        trainer.train(start and str(tmp_path / f"checkpoint-{start}"))
        return rates(trainer)

    run(4)
    assert run(10, checkpoint)[checkpoint:] == pytest.approx(expected)
    assert run(10, 5)[checkpoint:] == pytest.approx(expected)  # after a crash in the added part


def test_a_resumed_run_of_the_same_length_keeps_its_schedule(tmp_path):
    changes = SAVING | {"max_steps": 4, "warmup_steps": 3, "lr_scheduler_type": "cosine", "save_steps": 1}
    whole, resumed = make_trainer(tmp_path, **changes), make_trainer(tmp_path, **changes)
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert rates(resumed) == rates(whole)


@pytest.mark.parametrize(
    ("changes", "saved"),
    [
        ({"steps_per_generation": 2, "save_steps": 3}, [4, 6, 8]),
        ({"num_iterations": 3, "save_steps": 2}, [3, 6, 8]),
        # An epoch has four micro-batches, and so ends with a short update.
        ({"steps_per_generation": 2, "gradient_accumulation_steps": 3, "save_steps": 1}, [2, 4, 6, 8]),
    ],
)
def test_checkpoints_fall_between_rollout_batches_and_resume_exactly(tmp_path, changes, saved):
    def run(checkpoint=None):
        trainer = make_trainer(tmp_path, max_steps=8, per_device_train_batch_size=8, **SAVING | changes)
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return weights(trainer.model)

    whole = run()
    assert sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("checkpoint-*")) == saved
    assert run(saved[0]).equal(whole) and run(saved[1]).equal(whole)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_stream_resumes_in_any_pass(tmp_path, accumulation):
    def run(checkpoint=None):
        changes = {"max_steps": 7, "save_steps": 1, "gradient_accumulation_steps": accumulation}
        extra = {"train_dataset": prompts_dataset(6).to_iterable_dataset()}
        trainer = make_trainer(tmp_path, extra=extra, per_device_train_batch_size=8 // accumulation, **SAVING | changes)
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return weights(trainer.model)

    whole = run()
    assert all(run(checkpoint).equal(whole) for checkpoint in (2, 3, 5))


def test_a_stored_run_keeps_the_settings_that_it_began_with(tmp_path):
    began = {"zvp_entropy_peak": "response", "mask_ungraded": False}
    whole = make_trainer(tmp_path / "run", max_steps=2, save_steps=1, **SAVING | began)
    whole.train()
    checkpoint = shutil.copytree(tmp_path / "run" / "checkpoint-1", tmp_path / "elsewhere")
    resumed = make_trainer(tmp_path / "again", max_steps=2, **SAVING)
    resumed.train(str(checkpoint))
    assert weights(resumed.model).equal(weights(whole.model))
    assert (
        json.loads((tmp_path / "again/checkpoint-2/rollout_state.json").read_text())["settings"].items()
        >= began.items()
    )


def test_held_out_scores_need_no_loss(tmp_path):
    extra = {"eval_dataset": prompts_dataset()}
    full, quick = (make_trainer(tmp_path, extra=extra, eval_with_loss=each).evaluate() for each in (True, False))
    assert "eval_loss" in full.keys() - quick.keys()
    assert (quick["eval_acc@4"], quick["eval_reward"]) == (full["eval_acc@4"], full["eval_reward"])


def test_the_held_out_reward_weighs_every_problem_alike(tmp_path):
    def last_only(row, **_):
        return [float(each == 8) for each in row]

    metrics = make_trainer(tmp_path, extra={"reward_funcs": last_only}).evaluate(prompts_dataset(9))
    assert metrics["eval_reward"] == metrics["eval_rewards/last_only/mean"] == pytest.approx(1 / 9)
