"""Every private name of TRL and transformers that the package relies on. An upgrade that changes one fails by name."""

import ast
import inspect
import re
from collections import defaultdict, deque

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from trl import GRPOConfig, GRPOTrainer

from tests.support import ROOT, TOKENIZER, Script, make_trainer, prompts_dataset, step_logs
from trl_zvp import ZVPWarning
from trl_zvp.trainers import checks
from trl_zvp.trainers.composed import ComposedTrainer

# name: its first parameters
METHODS = {
    "_generate": "prompts",
    "_generate_single_turn": "prompt_ids images multimodal_fields",
    "_tokenize_prompts": "prompts",
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_generate_and_score_completions": "inputs",
    "_prepare_inputs": "generation_batch",
    "_compute_loss": "model inputs",
    "_get_per_token_logps_and_entropies": "model input_ids attention_mask logits_to_keep batch_size compute_entropy",
    "_get_train_sampler": "dataset",
    "_get_eval_sampler": "eval_dataset",
    "_run_epoch": "",
    "_evaluate": "trial",
    "_init_training_state": "max_steps",
    "_determine_best_metric": "metrics trial",
    "_save": "output_dir",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_best_model": "",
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
    "_pending_metrics": lambda value: isinstance(value, defaultdict),
    "_tokenizer": lambda value: value is TOKENIZER,
    "_name": lambda value: value == "GRPO",
    "_paper": lambda value: {"title", "id"} <= value.keys(),
    "_tag_names": lambda value: "grpo" in value,
}
OTHERS = {"_internal_call", "_n_gpu", "_shared_state", "_last_loaded_step", "_iter_named_params"}
OTHERS |= {"_is_accelerate_prepared"}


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


def names_in(path):
    """Attributes, keywords, methods and texts. However a private name is reached, it is one of these."""
    tree = ast.parse(path.read_text())
    for node in (
        node for node in ast.walk(tree) if node not in tree.body
    ):  # a module's own functions may have any name
        yield from (x for field in ("attr", "arg", "name", "value") if isinstance(x := getattr(node, field, None), str))


def test_the_list_is_whole_and_only_the_hooks_use_it(stock):
    known = {name for name in [*dir(stock), *dir(stock.args)] if re.fullmatch("_[a-z].*", name)} | OTHERS
    used = {path: known & set(names_in(path)) for path in (ROOT / "trl_zvp").rglob("*.py")}
    in_hooks = {name for path, found in used.items() if path.parent.name == "hooks" for name in found}
    assert in_hooks == {*METHODS, *ATTRIBUTES, *OTHERS} - {"save_model"}
    assert {path.name: found for path, found in used.items() if found and path.parent.name != "hooks"} == {}


def test_accelerates_state_and_the_count_of_gpus(stock):
    assert all(isinstance(kind._shared_state, dict) for kind in (AcceleratorState, PartialState, GradientState))
    assert stock.args._n_gpu == stock.args.n_gpu


@pytest.mark.parametrize("hooks", ComposedTrainer.__mro__[: ComposedTrainer.__mro__.index(GRPOTrainer)])
def test_no_class_reads_a_name_that_only_a_subclass_defines(stock, hooks):
    """mypy can't tell, as TRL's base class has no types."""
    read, defined = set(), {*dir(stock), *dir(hooks), "async_loop", "vllm_generation"}
    for kind in hooks.__mro__[: hooks.__mro__.index(GRPOTrainer)]:
        defined |= set(vars(kind).get("__annotations__", ()))  # the parts that it is handed
        for node in ast.walk(ast.parse(inspect.getsource(kind))):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                (defined if isinstance(node.ctx, ast.Store) else read).add(node.attr)
    assert read - defined == set()


def test_an_untested_version_gets_one_warning(tmp_path, monkeypatch):
    monkeypatch.setitem(checks.TESTED, "trl", "<1")
    checks.warn_of_untested_versions.cache_clear()
    with pytest.warns(ZVPWarning, match=r"isn't tested with trl 1\.\d+.*tested: trl<1") as caught:
        make_trainer(tmp_path), make_trainer(tmp_path, extra={"train_dataset": prompts_dataset()})
    assert sum("isn't tested" in str(warning.message) for warning in caught) == 1
