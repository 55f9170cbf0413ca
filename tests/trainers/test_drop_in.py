"""What a GRPO script relies on keeps working after the swap."""

import copy
import logging
import warnings
from unittest import mock

import pandas as pd
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl import GRPOConfig, GRPOTrainer

from tests.support import (
    MIXED,
    RIGHT,
    TOKENIZER,
    WRONG,
    Script,
    make_trainer,
    parity,
    prompts_dataset,
    relative_error,
    step_logs,
    tiny_model,
    weight_change,
)
from trl_zvp import InputError, MonitoredGRPOTrainer, ZVPConfig, ZVPTrainer, ZVPWarning
from trl_zvp.heads.table import Head

LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]


def change_and_passes(trainer):
    passes = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    return weight_change(trainer), len(passes)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("situation", ["no tie", "alpha 0"])
def test_without_shaping_it_is_grpo(tmp_path, loss_type, situation):
    groups, ours = ([MIXED] * 4, {}) if situation == "no tie" else ([RIGHT, WRONG, MIXED, MIXED], {"zvp_alpha": 0})
    shared = {
        "loss_type": loss_type,
        "importance_sampling_level": "sequence" if loss_type == "luspo" else "token",
        "num_iterations": 2,
        "max_steps": 2,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
    }
    expected, passes = change_and_passes(make_trainer(tmp_path, Script(groups), GRPOTrainer, GRPOConfig, **shared))
    actual, our_passes = change_and_passes(make_trainer(tmp_path, Script(groups), **shared, **ours))
    assert relative_error(actual, expected) < 1e-4
    assert our_passes == passes if situation == "no tie" else our_passes < passes


@pytest.mark.parametrize(
    ("changes", "lora"),
    [
        ({}, None),
        ({"entropy_coef": 0.5}, None),
        ({"neftune_noise_alpha": 5.0}, None),
        ({"beta": 0.1}, {}),
        ({}, {"lora_dropout": 0.3}),
        ({}, {"modules_to_save": ["lm_head"]}),
    ],
)
def test_sampled_runs_are_grpos_too(tmp_path, changes, lora):
    def run(*classes, **ours):
        extra = {} if lora is None else {"peft_config": LoraConfig(target_modules=["q_proj", "up_proj"], **lora)}
        return weight_change(make_trainer(tmp_path, None, *classes, extra=extra, max_steps=2, **changes | ours))

    # Packed tokens draw other dropout masks.
    packing = "lora_dropout" not in (lora or {})
    assert relative_error(run(MonitoredGRPOTrainer, pack_tokens=packing), run(GRPOTrainer, GRPOConfig)) < 1e-4


def test_a_plain_config_gives_the_defaults(tmp_path):
    trainer = make_trainer(tmp_path, Script(), config_class=GRPOConfig)
    assert trainer.args.zvp_alpha == 0.1
    assert torch.equal(weight_change(trainer), weight_change(make_trainer(tmp_path, Script())))


def test_no_config_and_a_model_by_name(tmp_path, model_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = ZVPTrainer(model_dir, parity, train_dataset=prompts_dataset())
    assert isinstance(trainer, GRPOTrainer)
    assert isinstance(trainer.args, ZVPConfig)
    assert trainer.args.output_dir.endswith("-RL-ZVP")


def test_chat_prompts_with_async_and_model_rewards(tmp_path):
    async def verdict(completions, **_):
        return [float(c[0]["role"] != "assistant") for c in completions]

    judge = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1, name_or_path="judge").config)
    chats = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"Q{i}"}] for i in range(4)]})
    extra = {"reward_funcs": [judge, verdict], "reward_processing_classes": [TOKENIZER, None], "train_dataset": chats}
    trainer = make_trainer(tmp_path, extra=extra, zvp_correctness_reward="verdict")
    trainer.train()
    (log,) = step_logs(trainer)
    assert (log["groups/frac_all_wrong"], log["groups/frac_wasted_tokens"]) == (1, 0)
    assert log["advantage/shaped_abs"] > 0


def test_a_streamed_data_set(tmp_path):
    trainer = make_trainer(tmp_path, extra={"train_dataset": prompts_dataset().to_iterable_dataset()})
    assert torch.equal(weight_change(trainer), weight_change(make_trainer(tmp_path)))


@pytest.mark.parametrize("backend", ["liger", "trl"])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_model_generates_saves_and_copies_afterwards(tmp_path, backend, bf16):
    trainer = make_trainer(tmp_path, Script(), entropy_backend=backend, bf16=bf16)
    trainer.train()
    model, ids = trainer.model.eval(), torch.tensor([[5, 6, 7]])
    logits = model(ids).logits

    twin = copy.deepcopy(model)
    assert torch.equal(twin(ids).logits, logits)
    twin.lm_head.weight.data.zero_()
    assert not twin(ids).logits.any()
    assert torch.equal(model(ids).logits, logits)

    assert model.generate(ids, max_new_tokens=1, do_sample=False)[0, -1] == logits[0, -1].argmax()
    assert model(ids, labels=ids).loss > 0
    with pytest.raises(ValueError, match="nonsense"):
        model.generate(ids, max_new_tokens=1, nonsense=1)

    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "saved").lm_head.weight, model.lm_head.weight)


def test_a_second_trainer_uses_its_own_settings(tmp_path):
    model = make_trainer(tmp_path, Script(), temperature=0.5).model
    for backend in ("trl", "liger"):
        model.load_state_dict(tiny_model().state_dict())
        again = weight_change(make_trainer(tmp_path, Script(), model=model, entropy_backend=backend))
        assert relative_error(again, weight_change(make_trainer(tmp_path, Script()))) < 1e-4


def test_an_adapter_reloads(tmp_path):
    trainer = make_trainer(
        tmp_path, Script([WRONG] * 4), extra={"peft_config": LoraConfig(target_modules="all-linear")}
    )
    trainer.train()
    trainer.save_model()
    ids = torch.tensor([[5, 6, 7]])
    reloaded = PeftModel.from_pretrained(tiny_model(), tmp_path)(ids).logits
    torch.testing.assert_close(reloaded, trainer.model.eval()(ids).logits)
    assert not torch.allclose(reloaded, tiny_model()(ids).logits)


def test_logged_metrics(tmp_path):
    script = Script([RIGHT, WRONG, MIXED, WRONG], tool_mask=True)
    trainer = make_trainer(tmp_path, script, zvp_shaping="constant", log_completions=True, num_completions_to_print=1)
    trainer.train()
    (log,) = step_logs(trainer)
    tokens = [sum(sum(r.trained) for r in group) for group in script.groups.values()]
    expected = {
        "groups/frac_all_right": 0.25,
        "groups/frac_all_wrong": 0.5,
        "groups/frac_mixed": 0.25,
        "groups/frac_unscored": 0.0,
        "groups/frac_wasted_tokens": 1 - tokens[2] / sum(tokens),
        "groups/length_all_right": tokens[0] / 4,
        "groups/length_all_wrong": (tokens[1] + tokens[3]) / 8,
        "groups/length_mixed": tokens[2] / 4,
        "advantage/shaped_abs": 0.1,
        "advantage/grpo_abs": 0.5 / (3**-0.5 + 1e-4),
        "accuracy": 6 / 16,
        "rollouts": 16,
        "generated_tokens": sum(tokens),
    }
    assert {name: log[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    per_kind = zip(("all_right", "all_wrong", "mixed", "all_wrong"), tokens, strict=True)
    assert sum(log[f"groups/entropy_{kind}"] * n for kind, n in per_kind) / sum(tokens) == pytest.approx(log["entropy"])
    table = pd.read_parquet(tmp_path / "completions" / "completions_00001.parquet")
    assert list(table["group_kind"][::4]) == ["all_right", "all_wrong", "mixed", "all_wrong"]


def test_evaluation_scores_pick_the_best_model(tmp_path):
    script = Script([RIGHT, WRONG, MIXED, [1, 0, 0, 0], [None] * 4])
    trainer = make_trainer(
        tmp_path,
        script,
        extra={"eval_dataset": {"held": Dataset.from_dict({"prompt": script.prompts})}},
        eval_strategy="steps",
        save_strategy="steps",
        eval_steps=1,
        save_steps=1,
        metric_for_best_model="held_acc@4",
        load_best_model_at_end=True,
    )
    trainer.train()
    assert trainer.state.best_metric == 7 / 16
    metrics = trainer.evaluate()
    assert (metrics["eval_held_acc@4"], metrics["eval_held_pass@4"]) == (7 / 16, 3 / 4)
    assert trainer.rollouts == 16


def test_evaluation_with_one_response_has_no_ties(tmp_path):
    metrics = make_trainer(tmp_path, num_generations_eval=1).evaluate(prompts_dataset().select([0, 1, 4, 5]))
    assert (metrics["eval_acc@1"], metrics["eval_groups/frac_unscored"], metrics["eval_loss"]) == (0.5, 1, 0)


def named(name):
    def reward(completions, **_):
        return [float(name == "format")] * len(completions)

    reward.__name__ = name
    return reward


def zvp_warnings(build):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = build()
    return trainer, [str(w.message) for w in caught if w.category is ZVPWarning]


@pytest.mark.parametrize(
    ("other", "warned", "all_wrong"), [("math_reward", 0, 1), ("accuracy_reward", 0, 1), ("mine", 1, 0)]
)
def test_which_reward_says_right_or_wrong(tmp_path, other, warned, all_wrong):
    extra = {"reward_funcs": [named("format"), named(other)]}
    trainer, messages = zvp_warnings(lambda: make_trainer(tmp_path, extra=extra))
    trainer.train()
    assert sum("zvp_correctness_reward" in message for message in messages) == warned
    assert step_logs(trainer)[0]["groups/frac_all_wrong"] == all_wrong


def test_an_unknown_reward_name_lists_the_known(tmp_path):
    with pytest.raises(InputError, match=r"'oops'.*'a', 'b'"):
        make_trainer(tmp_path, extra={"reward_funcs": [named("a"), named("b")]}, zvp_correctness_reward="oops")


@pytest.mark.parametrize("option", [{"top_entropy_quantile": 0.2}, {"importance_sampling_level": "sequence"}])
def test_an_option_that_defeats_the_shaping_warns_once(tmp_path, option):
    _, messages = zvp_warnings(lambda: make_trainer(tmp_path, **option))
    assert len(messages) == 1
    assert next(iter(option)) in messages[0]
    assert zvp_warnings(lambda: make_trainer(tmp_path, zvp_alpha=0, **option))[1] == []


def test_too_few_prompts_for_a_batch(tmp_path):
    with pytest.raises(InputError, match=r"3 prompts.*takes 4"):
        make_trainer(tmp_path, Script([RIGHT] * 3)).train()


@pytest.mark.parametrize("tuned", [True, False])
def test_the_path_that_is_logged_is_the_one_that_runs(tmp_path, caplog, tuned):
    with caplog.at_level(logging.INFO, logger="trl_zvp"):
        trainer = make_trainer(tmp_path, Script(), **{} if tuned else {"entropy_backend": "trl", "pack_tokens": False})
    rows = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
    with mock.patch.object(Head, "__call__", autospec=True, side_effect=Head.__call__) as our_head:
        trainer.train()
    assert (
        our_head.called
        == tuned
        == ("back end: two passes in chunked torch" in caplog.text)
        == (trainer.entropy_backend == "liger")
    )
    assert (set(rows) == {1}) == tuned == ("Backbone: real tokens, each prompt once" in caplog.text)
