"""Decoding in blocks. On a CPU a block's step runs again where a GPU would replay its graph."""

import gc
import logging
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig
from trl import GRPOConfig, GRPOTrainer

from tests.heads.test_packing import MODELS, with_lora
from tests.support import TOKENIZER, make_trainer, tiny_model, weight_change
from trl_zvp.heads import graphs, obstacles
from trl_zvp.heads.live_rows import live_rows_only

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
PROMPTS = [prompt for prompt in ("Hi?", "A longer prompt?", "Hi!") for _ in range(4)]
ENDINGS = [1, 2, 3, 4]


@pytest.fixture
def blocks(monkeypatch, device):
    """The rows of each block that was recorded."""
    found, record = [], graphs.record if device == "cuda" else lambda step, _: step

    def counted(step, place):
        replay = record(step, place)
        found.append(len(step.__self__._inputs["input_ids"]))
        return replay

    monkeypatch.setattr(obstacles, "GRAPH_DEVICES", (device,))
    monkeypatch.setattr(graphs, "record", counted)
    monkeypatch.setattr(graphs, "BLOCK", 12)
    return found


def generate(model, limit=50, prompts=PROMPTS, **options):
    config = GenerationConfig(do_sample=True, max_new_tokens=limit, eos_token_id=ENDINGS, pad_token_id=0, **options)
    config.update(output_logits=True, return_dict_in_generate=True)
    inputs = TOKENIZER(prompts, padding=True, return_tensors="pt").to(model.device)
    torch.manual_seed(0)
    with live_rows_only(model, config, alone=True):
        return inputs, model.generate(**inputs, generation_config=config)


def error_of(model, **options):
    """Of the logits that each live row was sampled from, against one plain pass over the whole rows."""
    inputs, output = generate(model, **options)
    start, ids = inputs["input_ids"].size(1), output.sequences
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(ids[:, start:])], dim=1)
    with torch.no_grad():
        expected = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits.float()
    is_end = torch.isin(ids[:, start:], ids.new_tensor(ENDINGS))
    live = is_end.cumsum(1) - is_end.long() == 0
    expected, logits = expected[:, start - 1 : -1][live], torch.stack(output.logits, dim=1)[live]
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@pytest.mark.parametrize("name", MODELS)
def test_every_step_has_the_logits_of_a_plain_pass(device, blocks, name):
    model = MODELS[name]().to(device).eval()
    assert error_of(model) < 1e-4
    if name in ("llama", "qwen2", "qwen3", "mistral"):
        assert len(blocks) > 1 and blocks == sorted(blocks, reverse=True) and blocks[-1] < blocks[0]
    else:
        assert not blocks  # a sliding window
    assert model.config._attn_implementation == "sdpa" and "forward" not in vars(model.get_decoder())


@pytest.mark.parametrize("limit", [1, 5, 8, 9, 10, 17, 18, 19, 33, 34, 35])
@pytest.mark.parametrize("prompts", [PROMPTS, ["Hi?"] * 12], ids=["padded", "unpadded"])
def test_any_limit_fits_its_blocks(device, blocks, limit, prompts):
    assert error_of(tiny_model().to(device).eval(), limit=limit, prompts=prompts) < 1e-4
    assert bool(blocks) == (limit > 2 * graphs.PLAIN_STEPS)


@pytest.mark.parametrize("kind", ["bf16", "fp16", "autocast", "lora", "dora", "4 bits"])
def test_other_kinds_of_weights(device, blocks, tmp_path, kind):
    model = tiny_model(hidden_size=64, head_dim=32, intermediate_size=128, initializer_range=0.05).to(device)
    if kind == "4 bits":
        model.save_pretrained(tmp_path)
        quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantised, device_map=device)
    elif kind.endswith("16"):
        model = model.to(torch.bfloat16 if kind == "bf16" else torch.float16)
    if kind in ("lora", "dora", "4 bits"):
        model = with_lora(model, use_dora=kind == "dora").get_base_model()
    with torch.autocast(device, torch.bfloat16, enabled=kind == "autocast"):
        assert error_of(model.eval()) < (1e-4 if "ora" in kind else 0.03)
    assert blocks


@pytest.mark.parametrize("lora", [False, True])
def test_training_is_grpos(device, blocks, tmp_path, lora):
    """Each batch is sampled from the weights of the last update."""
    changes = {"use_cpu": device == "cpu", "max_completion_length": 30, "max_steps": 3, "learning_rate": 0.3}
    build = (lambda: with_lora(tiny_model())) if lora else tiny_model
    expected = weight_change(make_trainer(tmp_path, None, GRPOTrainer, GRPOConfig, model=build(), **changes))
    change = weight_change(make_trainer(tmp_path, model=build(), zvp_alpha=0.0, **changes))
    assert (change - expected).norm() < 1e-2 * expected.norm() and len(blocks) >= 3
    blocks.clear()
    make_trainer(tmp_path, model=build(), pack_tokens=False, **changes).train()
    assert not blocks


def test_dropout_draws_what_it_does_without_graphs(device, blocks, monkeypatch):
    model = with_lora(tiny_model(), lora_dropout=0.3).get_base_model().to(device).train()
    samples = generate(model)[1].sequences
    monkeypatch.setattr(obstacles, "GRAPH_DEVICES", ())
    assert set(blocks) == {len(PROMPTS)} and samples.equal(generate(model)[1].sequences)


def test_a_users_hook_runs_at_every_step(device, blocks):
    model, calls = tiny_model().to(device).eval(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    assert len(generate(model)[1].logits) == len(calls) and not blocks


def test_a_step_that_cannot_be_recorded_runs_as_it_is(device, blocks, monkeypatch, caplog):
    model = tiny_model().to(device).eval()
    norm = model.model.norm.forward
    model.model.norm.forward = lambda x: norm(x) * float(x.new_ones(()))  # waits for the GPU
    if device == "cpu":
        monkeypatch.setattr(graphs, "record", lambda *_: (_ for _ in ()).throw(RuntimeError("a sync")))
    graphs._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "trl_zvp"):
        assert error_of(model) < 1e-4
    assert caplog.text.count("without CUDA graphs") == 1 and not blocks


def test_the_cache_is_freed_before_the_update(device, blocks):
    gc.disable()
    try:
        output = generate(tiny_model().to(device).eval())[1]
        keys = weakref.ref(next(value for value in output.values() if hasattr(value, "layers")).layers[0].keys)
        del output
        assert blocks and keys() is None
    finally:
        gc.enable()
