"""Set-ups that `GRPOTrainer` trains in silence, to another model than its user expects."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from tests.support import even_first_token, flags, make_trainer, prompts_dataset, tiny_model
from tests.trainers.test_drop_in import zvp_warnings
from tests.vllm_stand_in import vllm_stand_in
from trl_zvp import InputError, probe_model
from trl_zvp.cli import main


def said(call, words):
    return [message for message in zvp_warnings(call)[1] if words in message]


@pytest.mark.parametrize("beta", [0.0, 0.04])
def test_a_frozen_adapter_is_refused_but_can_be_probed(tmp_path, beta):
    def frozen():
        return get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], inference_mode=True))

    trainer = make_trainer(tmp_path, model=frozen(), beta=beta)
    with pytest.raises(InputError, match=r"no trainable weight.*is_trainable=True"):
        trainer.train()
    options = {"processing_class": trainer.processing_class}
    assert probe_model(frozen(), prompts_dataset(), even_first_token, trainer.args, **options).problems == 8


@pytest.mark.parametrize(("metric", "warnings"), [(None, 1), ("eval_loss", 1), ("acc@4", 0)])
def test_the_best_model_by_loss(tmp_path, metric, warnings):
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = make_trainer(tmp_path, extra={"eval_dataset": prompts_dataset(1)}, metric_for_best_model=metric, **best)
    assert len(said(trainer.train, "metric_for_best_model='acc@4'")) == warnings


@pytest.mark.parametrize("last", ["assistant", "user"])
def test_a_prompt_that_starts_the_assistants_turn(tmp_path, last):
    turns = [{"role": "assistant" if last == "user" else "user", "content": "a"}, {"role": last, "content": "<think>"}]
    data = Dataset.from_list([{"prompt": turns}] * 4)
    trainer = make_trainer(tmp_path, extra={"train_dataset": data, "reward_funcs": even_first_token})
    assert len(said(trainer.train, "continue_final_message")) == (last == "assistant")


@pytest.mark.parametrize(("schedule", "jump"), [("linear", "from 0 to 0.05."), ("constant", None)])
@pytest.mark.filterwarnings("always::trl_zvp.errors.ZVPWarning")
def test_a_finished_run_that_is_extended(tmp_path, model_dir, problem_file, capsys, schedule, jump):
    for steps in (2, 4):
        changes = {"max_steps": steps, "lr_scheduler_type": schedule, "save_strategy": "steps"}
        assert main(["train", *flags(tmp_path, model_dir, problem_file, **changes)]) == 0
    assert (f"jumps back up {jump or ''}" in capsys.readouterr().err) == bool(jump)


def test_a_resumed_run_of_the_same_length_is_left_in_peace(tmp_path):
    changes = {
        "max_steps": 4,
        "warmup_steps": 3,
        "lr_scheduler_type": "cosine",
        "save_strategy": "steps",
        "save_steps": 1,
    }
    make_trainer(tmp_path, **changes).train()
    assert not said(lambda: make_trainer(tmp_path, **changes).train(str(tmp_path / "checkpoint-2")), "jumps")


@pytest.mark.parametrize("adapter", [LoraConfig(target_modules=["q_proj"]), None])
def test_an_adapter_on_its_way_to_vllm(tmp_path, model_dir, adapter):
    with vllm_stand_in(torch.bfloat16):
        trainer = make_trainer(tmp_path, model=model_dir, extra={"peft_config": adapter}, use_vllm=True)
        assert len(said(trainer.train, "sends to vLLM")) == (adapter is not None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_adapter_is_merged_only_for_training_and_without_loss(tmp_path, dtype):
    model = get_peft_model(tiny_model().to(dtype), LoraConfig(target_modules=["down_proj"]))
    layer, merged = model.base_model.model.model.layers[0].mlp.down_proj, set()
    trainer, messages = zvp_warnings(lambda: make_trainer(tmp_path, model=model, merge_adapter_for_sampling=True))
    assert any("merge_adapter_for_sampling is ignored" in message for message in messages) == (dtype != torch.float32)
    layer.register_forward_pre_hook(lambda *_: merged.add(layer.merged))
    trainer.evaluate(prompts_dataset(1)), trainer.sample_groups(prompts_dataset(1))
    assert merged == {False}
    trainer.train()
    assert (True in merged) == (dtype == torch.float32)
