"""The supervised stage before RL."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from tests.support import EOS, TOKENIZER, make_trainer, relative_error, step_logs, tiny_model, weight_change, weights
from trl_zvp import InputError

WORKED = ["yes", None, "no way", "", "yes", "so", None, "no"]
DATA = Dataset.from_dict({"prompt": [f"Is it {i}?" for i in range(8)], "row": list(range(8)), "worked": WORKED})
HELD_OUT = Dataset.from_dict({"prompt": ["Is it 8?", "Is it 9?"], "row": [8, 9]})


def says_yes(completions, **_):
    return [float(text == "yes") for text in completions]


def staged(folder, data=DATA, held_out=None, reward=says_yes, **changes):
    extra = {"train_dataset": data, "eval_dataset": held_out, "reward_funcs": reward}
    return make_trainer(folder, extra=extra, **{"sft_column": "worked", "learning_rate": 0.0} | changes)


def test_an_update_matches_a_plain_reference_and_leaves_out_held_out_rows(tmp_path):
    """At a temperature that is RL's alone. Adam's first update is the sign of the gradient."""
    trainer = staged(tmp_path, held_out=DATA.select([7]), sft_steps=1, sft_learning_rate=1e-3, temperature=0.5)
    model = copy.deepcopy(tiny_model()).double()
    for row in (0, 2, 4, 5):
        prompt, response = TOKENIZER.encode(DATA[row]["prompt"]), [*TOKENIZER.encode(WORKED[row]), EOS]
        log_p = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        (-log_p[range(len(response)), response].sum()).backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    clear = gradient.abs() > 1e-2
    assert relative_error(weight_change(trainer)[clear], -1e-3 * gradient[clear].sign()) < 0.01


def test_rl_goes_on_as_it_would_from_the_saved_stage(tmp_path):
    changes = {"sft_steps": 2, "sft_learning_rate": 1e-2, "temperature": 0.7}
    (only_stage := staged(tmp_path, **changes)).train()
    start = tiny_model()
    start.load_state_dict(only_stage.model.state_dict())
    rl = {"learning_rate": 0.1, "reward": lambda completion_ids, **_: [float(ids[0] % 2) for ids in completion_ids]}
    both, after = staged(tmp_path, **changes | rl), staged(tmp_path, model=start, **changes | rl | {"sft_steps": 0})
    expected = weight_change(after)
    both.train()
    assert relative_error(weights(both.model) - weights(only_stage.model), expected) < 1e-4


def test_each_stage_is_scored(tmp_path):
    data = DATA.remove_columns("worked").add_column("worked", ["yes"] * 8)
    trainer = staged(tmp_path, data, HELD_OUT, sft_steps=40, sft_learning_rate=1e-2, temperature=0.1)
    trainer.train()
    trainer.evaluate()
    start, stage = (log for log in trainer.state.log_history if log["step"] == 0)
    assert (start["eval_accuracy"], stage["sft_accuracy"], stage["sft_examples"]) == (0, 1, 8)
    gain = trainer.gain_over_start()
    assert (gain.before, gain.after) == (0, 1)


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("checkpoint", [0, 1])
def test_a_run_resumes_after_the_stage_with_its_reference_model(tmp_path, model_dir, adapter, checkpoint):
    def run(start=None):
        changes = {"beta": 0.5, "max_steps": 2, "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1}
        extra = {"train_dataset": DATA, "peft_config": LoraConfig(target_modules="all-linear") if adapter else None}
        torch.manual_seed(0)
        trainer = make_trainer(
            tmp_path, model=model_dir, extra=extra, sft_column="worked", sft_steps=2, sft_learning_rate=0.01, **changes
        )
        trainer.train(start)
        return trainer

    whole = run()
    assert step_logs(whole)[0]["kl"] < 1e-9
    assert weights(run(str(tmp_path / f"checkpoint-{checkpoint}")).model).equal(weights(whole.model))


def test_keep_best_takes_back_a_stage_that_does_harm(tmp_path):
    def never_yes(completions, **_):
        return [1 - reward for reward in says_yes(completions)]

    data = DATA.remove_columns("worked").add_column("worked", ["yes"] * 8)
    trainer = staged(tmp_path, data, HELD_OUT, never_yes, sft_steps=40, sft_learning_rate=1e-2, keep_best=True)
    assert not weight_change(trainer).any()
    assert trainer.state.log_history[1]["sft_undone"] and trainer.state.best_metric == 1


def test_an_adapter_on_a_half_precision_base_stays_in_float32(tmp_path):
    model = get_peft_model(tiny_model().bfloat16(), LoraConfig(target_modules=["q_proj"]))
    assert weight_change(staged(tmp_path, model=model, bf16=True, sft_steps=1)).any()
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sft_column": "steps"}, "steps"),
        ({"max_completion_length": 2}, "longer than max_completion_length=2.*has 7 tokens"),
        ({"data": DATA.to_iterable_dataset()}, "no stream"),
        ({"held_out": DATA}, "among the held-out problems"),
    ],
)
def test_what_the_stage_cannot_train_on(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        staged(tmp_path, **changes).train()
