"""Dynamic sampling and GRESO."""

import json

import pandas as pd
import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from tests.reference import reference_change
from tests.support import (
    MIXED,
    RIGHT,
    WRONG,
    Script,
    make_trainer,
    prompts_dataset,
    relative_error,
    step_logs,
    tiny_model,
    weight_change,
)
from trl_zvp import (
    DynamicSamplingTrainer,
    GRESOTrainer,
    InputError,
    MonitoredGRPOTrainer,
    SamplingLimitError,
    ZVPTrainer,
    ZVPWarning,
)
from trl_zvp.store.checkpoints import checkpoint_fault

both = pytest.mark.parametrize("trainer_class", [DynamicSamplingTrainer, GRESOTrainer])
ONE = [0, 0, 1, 0]
# Three rounds of four prompts hold five mixed groups. The first four are trained on.
ROUNDS = [RIGHT, MIXED, WRONG, WRONG, ONE, [1, None, 1, 1], [None] * 4, [1, None, 0, 0], WRONG, MIXED, ONE, RIGHT]
KEPT = [1, 4, 7, 9]


def kept_groups(script):
    return [script.groups[script.prompts[row]] for row in KEPT]


@both
@pytest.mark.parametrize("backend", ["liger", "trl"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}, {"num_iterations": 2, "max_steps": 2}],
)
def test_the_update_is_grpos_on_the_first_mixed_groups(tmp_path, trainer_class, backend, changes):
    script = Script(ROUNDS, tool_mask=True)
    trainer = make_trainer(tmp_path, script, trainer_class, entropy_backend=backend, **changes)
    assert relative_error(weight_change(trainer), reference_change(tiny_model(), kept_groups(script), changes)) < 1e-3
    assert script.generated == script.graded == list(range(12))


@both
def test_lora(tmp_path, trainer_class):
    script = Script(ROUNDS)
    model = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    expected = reference_change(model, kept_groups(script), {})
    assert relative_error(weight_change(make_trainer(tmp_path, script, trainer_class, model=model)), expected) < 1e-3


@both
def test_a_format_reward_doesnt_make_a_group_mixed(tmp_path, trainer_class):
    script = Script(ROUNDS, formats=[MIXED] * 12)
    extra = {"reward_funcs": [script.format, script.correctness]}
    trainer = make_trainer(tmp_path, script, trainer_class, extra=extra, zvp_correctness_reward="correctness")
    expected = reference_change(tiny_model(), kept_groups(script), {}, format_weight=1.0)
    assert relative_error(weight_change(trainer), expected) < 1e-3


@both
def test_logs_describe_the_rollouts_before_filtering(tmp_path, trainer_class):
    script = Script(ROUNDS)
    trainer = make_trainer(tmp_path, script, trainer_class, log_completions=True, num_completions_to_print=1)
    trainer.train()
    (log,) = step_logs(trainer)
    expected = {
        "reward": 18 / 42,
        "rewards/correctness/mean": 18 / 42,
        "groups/frac_all_right": 3 / 12,
        "groups/frac_all_wrong": 3 / 12,
        "groups/frac_mixed": 5 / 12,
        "sampling/rounds": 3,
        "rollouts": 48,
        "generated_tokens": sum(len(r.tokens) for group in script.groups.values() for r in group),
    }
    assert {name: log[name] for name in expected} == pytest.approx(expected)
    table = pd.read_parquet(tmp_path / "completions" / "completions_00001.parquet")
    assert list(table["asked"][::4]) == list(table["prompt"][::4]) == [script.prompts[row] for row in KEPT]


@both
def test_without_ties_it_is_grpo_in_the_same_shuffled_order(tmp_path, trainer_class):
    scripts = Script([MIXED, ONE] * 4), Script([MIXED, ONE] * 4)
    changes = {"shuffle_dataset": True, "max_steps": 4, "learning_rate": 0.01}
    expected = weight_change(make_trainer(tmp_path, scripts[0], MonitoredGRPOTrainer, **changes))
    assert relative_error(weight_change(make_trainer(tmp_path, scripts[1], trainer_class, **changes)), expected) < 1e-4
    assert scripts[0].generated == scripts[1].generated


@both
def test_sampled_chat_prompts_and_evaluation(tmp_path, trainer_class):
    chats = prompts_dataset().map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    trainer = make_trainer(tmp_path, None, trainer_class, extra={"train_dataset": chats}, max_steps=2)
    assert weight_change(trainer).norm() > 0
    rollouts = trainer.rollouts
    assert trainer.evaluate(chats)["eval_groups/frac_all_right"] >= 0.25
    assert trainer.rollouts == rollouts >= 64


def test_greso_needs_fewer_rollouts_over_several_epochs(tmp_path):
    groups = [RIGHT, WRONG, MIXED, WRONG] * 4
    trainers = [
        make_trainer(tmp_path, Script(groups), trainer_class, max_steps=8, learning_rate=1e-3)
        for trainer_class in (DynamicSamplingTrainer, GRESOTrainer)
    ]
    for trainer in trainers:
        trainer.train()
    logs = step_logs(trainers[1])
    assert trainers[0].rollouts == 8 * 16 * 4
    assert trainers[1].rollouts < 0.7 * trainers[0].rollouts
    assert (logs[0]["greso/skipped_prompts"], logs[0]["greso/p_easy"], logs[0]["greso/p_hard"]) == (0, 0.5, 0.5)
    # Half of the data is all wrong, which is above the target of a sixth even when half of those are skipped.
    assert logs[1]["groups/frac_all_wrong"] > 1 / 6
    assert logs[1]["greso/p_hard"] == pytest.approx(0.49)
    assert (
        logs[-1]["greso/skipped_prompts"]
        == trainers[1].tracker.rounds.prompts.epoch * 16
        + trainers[1].tracker.rounds.prompts.position
        - trainers[1].rollouts / 4
    )


def test_gresos_rounds_shrink_to_what_is_missing(tmp_path):
    script = Script([MIXED, MIXED, WRONG, MIXED] + [MIXED] * 4)
    make_trainer(tmp_path, script, GRESOTrainer, greso_min_round_size=1).train()
    assert script.generated == list(range(6))  # 1.25 * 1 / (1 - 0.25), rounded up, is 2


@both
def test_data_that_always_ties_stops_at_the_cap(tmp_path, trainer_class):
    trainer = make_trainer(tmp_path, Script([WRONG] * 4), trainer_class)
    with pytest.raises(SamplingLimitError, match=r"After 100 rounds.*100\.0% of 400 groups tied"):
        trainer.train()
    assert checkpoint_fault(tmp_path / "checkpoint-0") is None


@both
def test_a_resumed_run_is_the_unbroken_run(tmp_path, trainer_class):
    def run(checkpoint):
        script = Script([RIGHT, WRONG, MIXED, WRONG, ONE] * 2)
        changes = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "shuffle_dataset": True}
        trainer = make_trainer(tmp_path, script, trainer_class, **changes)
        trainer.train(checkpoint)
        state = json.loads((tmp_path / "checkpoint-6" / "rollout_state.json").read_text())
        del state["update_seconds"]
        return trainer.model.lm_head.weight.tolist(), state, script.generated

    *unbroken, prompts = run(None)
    *resumed, later_prompts = run(str(tmp_path / "checkpoint-3"))
    assert resumed == unbroken
    assert 0 < len(later_prompts) < len(prompts)
    assert later_prompts == prompts[-len(later_prompts) :]


@pytest.mark.parametrize(
    ("trainer_class", "rates"),
    [
        (ZVPTrainer, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        (MonitoredGRPOTrainer, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        (DynamicSamplingTrainer, [1, 4 / 6, 2 / 6]),
        (GRESOTrainer, [1, 4 / 6, 2 / 6]),
    ],
)
def test_the_schedule_follows_a_rollout_budget(tmp_path, trainer_class, rates):
    changes = {"max_steps": -1, "max_rollouts": 96, "lr_scheduler_type": "linear"}
    trainer = make_trainer(tmp_path, Script([MIXED, RIGHT] * 12), trainer_class, **changes)
    trainer.train()
    assert trainer.rollouts == 96
    assert [log["learning_rate"] / 0.1 for log in step_logs(trainer)] == pytest.approx(rates)


@both
def test_a_budget_that_buys_no_batch_says_so(tmp_path, trainer_class):
    trainer = make_trainer(tmp_path, Script([RIGHT, MIXED, WRONG, WRONG]), trainer_class, max_rollouts=24)
    with pytest.warns(ZVPWarning, match="budget ran out"):
        assert not weight_change(trainer).any()


@both
def test_images_are_refused(tmp_path, trainer_class):
    data = Dataset.from_dict({"prompt": ["a"], "image": ["b"]})
    with pytest.raises(InputError, match="images"):
        make_trainer(tmp_path, None, trainer_class, extra={"train_dataset": data})


def on_a_stream(folder, trainer_class, script, **changes):
    stream = Dataset.from_dict({"prompt": script.prompts}).to_iterable_dataset()
    return make_trainer(folder, script, trainer_class, extra={"train_dataset": stream}, **changes)


@both
def test_a_stream_gives_the_same_update(tmp_path, trainer_class):
    change = weight_change(on_a_stream(tmp_path, trainer_class, script := Script(ROUNDS)))
    assert relative_error(change, reference_change(tiny_model(), kept_groups(script), {})) < 1e-3
    assert script.generated == list(range(12))


def test_greso_knows_a_streams_rows_again_and_resumes(tmp_path):
    def run(checkpoint):
        script = Script([RIGHT, WRONG, MIXED, WRONG, ONE] * 2)
        changes = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "shuffle_dataset": True}
        (trainer := on_a_stream(tmp_path, GRESOTrainer, script, **changes)).train(checkpoint)
        return trainer.model.lm_head.weight, script.generated

    weights, prompts = run(None)
    assert sorted(prompts[:10]) == list(range(10)) != prompts[:10]
    assert max(prompts.count(row) for row in (0, 1, 3)) < min(prompts.count(row) for row in (2, 4))
    resumed, later = run(str(tmp_path / "checkpoint-3"))
    assert resumed.equal(weights) and later == prompts[-len(later) :] and len(later) < len(prompts)
