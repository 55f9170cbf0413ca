"""Every private name of TRL and transformers that the package relies on. An upgrade that changes one fails by name."""

import inspect
import re
from collections import defaultdict, deque

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from tests.support import ROOT, TOKENIZER, Script, make_trainer, prompts_dataset, step_logs
from trl_zvp import ZVPWarning
from trl_zvp.trainers import checks

# name: its first parameters
METHODS = {
    "_generate": "prompts",
    "_generate_single_turn": "prompt_ids images",
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_generate_and_score_completions": "inputs",
    "_prepare_inputs": "generation_batch",
    "_compute_loss": "model inputs",
    "_get_per_token_logps_and_entropies": "model input_ids attention_mask logits_to_keep batch_size compute_entropy",
    "_get_train_sampler": "dataset",
    "_run_epoch": "",
    "_save": "output_dir",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_push_from_checkpoint": "checkpoint_folder",
    "_finish_current_push": "",
    "save_model": "output_dir _internal_call",
}
# name: whether it has the expected shape, after a step in two micro-batches
ATTRIBUTES = {
    "_step": lambda value: value == 2,
    "_buffered_inputs": lambda value: [batch["advantages"].shape for batch in value] == [(8,), (8,)],
    "_metrics": lambda value: all(isinstance(value[mode], defaultdict) for mode in ("train", "eval")),
    "_logs": lambda value: isinstance(value["extra"]["asked"], deque) and len(value["extra"]["asked"]) == 16,
    "_pending_extra_logs": lambda value: isinstance(value, defaultdict),
    "_tokenizer": lambda value: value is TOKENIZER,
    "_name": lambda value: value == "GRPO",
    "_paper": lambda value: {"title", "id"} <= value.keys(),
    "_tag_names": lambda value: "grpo" in value,
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    changes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    trainer = make_trainer(tmp_path_factory.mktemp("stock"), Script(tool_mask=True), GRPOTrainer, GRPOConfig, **changes)
    trainer.train()
    return trainer


@pytest.mark.parametrize("name", METHODS)
def test_method(name):
    expected = METHODS[name].split()
    assert list(inspect.signature(getattr(GRPOTrainer, name)).parameters)[1 : len(expected) + 1] == expected


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attribute(stock, name):
    assert ATTRIBUTES[name](getattr(stock, name))


def test_the_values_of_generate(stock):
    script = Script(tool_mask=True)
    response = script.groups[script.prompts[0]][0]
    prompts, responses, masks, texts, *_, extra, images, tool_images = stock._generate(script.prompts[:1])
    assert (prompts, responses, masks) == ([TOKENIZER.encode(response.prompt)], [response.tokens], [response.trained])
    assert (type(texts[0]), extra, images, tool_images) == (str, {"slot": [0]}, None, [])


def test_the_keys_of_a_batch_and_of_the_metrics(stock):
    assert {"completion_ids", "completion_mask", "tool_mask", "advantages"} <= stock._buffered_inputs[0].keys()
    assert {"reward", "reward_std", "rewards/correctness/std", "frac_reward_zero_std"} <= step_logs(stock)[0].keys()


def test_the_fused_forward_and_the_choice_of_attention(stock):
    ids = torch.tensor([[5, 6, 7]])
    output = stock.model(input_ids=ids, shift_labels=ids, fused_lm_head=True)
    assert output.log_probs.shape == output.entropy.shape == (1, 3)
    assert stock.model.get_decoder().layers[0].self_attn.config._attn_implementation == "sdpa"


def test_the_list_is_whole_and_only_the_hooks_use_it(stock):
    private = {name for name in dir(stock) if re.fullmatch("_[a-z].*", name)}
    used = {
        path.name: private & set(re.findall(r"(?:(?:self|trainer|super\(\))\.|def )(_\w+)", path.read_text()))
        for path in (ROOT / "trl_zvp").rglob("*.py")
        if "trainer" in path.read_text().lower()
    }
    assert used.pop("hooks.py") == {*METHODS, *ATTRIBUTES} - {"save_model"}
    assert {name: found for name, found in used.items() if found} == {}


def test_an_untested_version_gets_one_warning(tmp_path, monkeypatch):
    monkeypatch.setitem(checks.TESTED, "trl", "<1")
    checks.warn_of_untested_versions.cache_clear()
    with pytest.warns(ZVPWarning, match=r"isn't tested with trl 1\.\d+.*tested: trl<1") as caught:
        make_trainer(tmp_path), make_trainer(tmp_path, extra={"train_dataset": prompts_dataset()})
    assert sum("isn't tested" in str(warning.message) for warning in caught) == 1
