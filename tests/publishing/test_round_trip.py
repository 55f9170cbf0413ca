"""The model that `eval` scores and that `export` writes is the model that was trained."""

import copy
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import IA3Config, LoraConfig, PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    GenerationConfig,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from trl import GRPOConfig, GRPOTrainer

from tests.evaluation.test_evaluate import SMALL
from tests.hub_server import TOKEN
from tests.support import TOKENIZER, even_first_token, flags, make_trainer, relative_error, tiny_model, weight_change
from trl_zvp import InputError, MonitoredGRPOTrainer, ZVPWarning, evaluate_model, export_model, push_run
from trl_zvp.cli import main
from trl_zvp.store.checkpoints import last_whole_checkpoint
from trl_zvp.store.loading import SavedModel, keep_4_bit_layout

WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "initializer_range": 0.1}
IDS = torch.tensor([random.Random(0).sample(range(3, 90), 12)])
PROMPTS = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
ADAPTERS = {
    "lora": lambda: LoraConfig(target_modules="all-linear"),
    "dora": lambda: LoraConfig(target_modules=["q_proj", "up_proj"], use_dora=True),
    "pissa": lambda: LoraConfig(target_modules=["up_proj"], init_lora_weights="pissa"),
    "embeddings": lambda: LoraConfig(target_modules=["q_proj", "embed_tokens"]),
    "own head": lambda: LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "named": lambda: LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    "ia3": lambda: IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "prompt": lambda: PromptTuningConfig(**PROMPTS),
    "prefix": lambda: PrefixTuningConfig(**PROMPTS),
}


def cases():
    """Each adapter, with a seeded draw of the rest. LoRA also meets each value of the rest."""
    rng = random.Random(0)
    drawn = [(kind, rng.choice(["float32", "bfloat16", "float16"]), rng.random() < 0.5, False) for kind in ADAPTERS]
    own = [("lora", "float32", True, True), ("lora", "bfloat16", False, True), ("embeddings", "float32", True, False)]
    return [(kind, "float32" if kind == "pissa" else dtype, *rest) for kind, dtype, *rest in drawn] + own


def save_base(folder, seed=0, **changes):
    model = tiny_model(**WIDE | changes)
    torch.manual_seed(seed)
    for weight in model.parameters() if seed else ():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


def log_probs(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits[0, -IDS.size(1) :].float().log_softmax(-1)


def trained(folder, model, adapter=None, **changes):
    extra = {"reward_funcs": even_first_token, "peft_config": adapter}
    changes = {
        "optim": "adamw_torch",
        "learning_rate": 0.05,
        "max_steps": 2,
        "activation_checkpointing": False,
    } | changes
    trainer = make_trainer(folder, model=model, extra=extra, **changes)
    trainer.train()
    trainer.save_model()
    if getattr(trainer.model, "is_loaded_in_4bit", False):  # older TRLs train this adapter in bf16, and PEFT widens it
        for weight in (each for each in trainer.model.parameters() if each.requires_grad):
            weight.data = weight.data.float()
    return trainer


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scored(problem_file, monkeypatch):
    """Gives the log-probabilities of the model that `eval` samples from."""

    def run(folder, **options):
        models, load = [], SavedModel.load
        with monkeypatch.context() as patch:
            patch.setattr(SavedModel, "load", lambda *a, **k: models.append(load(*a, **k)) or models[-1])
            shutil.rmtree("scores", ignore_errors=True)
            evaluate_model(folder, problem_file, output_dir="scores", max_problems=1, **SMALL | options)
        return log_probs(models[0])

    return run


@pytest.mark.parametrize(("kind", "dtype", "tied", "quantised"), cases())
def test_the_round_trip(scored, kind, dtype, tied, quantised):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    options = {"dtype": dtype} | ({"quantization_config": four_bits} if quantised else {})
    keep_4_bit_layout(
        model := AutoModelForCausalLM.from_pretrained(save_base("base", tie_word_embeddings=tied), **options)
    )
    widened = copy.deepcopy(model)
    # The export computes in float32 what the trainer computed in `dtype`.
    noise = (log_probs((widened.dequantize(torch.float32) if quantised else widened).float()) - log_probs(model)).norm()
    start, adapter = log_probs(model), ADAPTERS[kind]()
    if kind == "named":
        model, adapter = get_peft_model(model, adapter, adapter_name="policy"), None
    expected = log_probs(trained("run", model, adapter).model)
    assert not Path("run/base").exists()
    effect = (expected - start).norm()
    assert effect > 1
    # A head that is trained whole is float32 in training, and has the base's precision when it is loaded.
    assert (scored("run", dtype=dtype) - expected).norm() < (1e-2 if kind == "own head" else 1e-3) * effect
    if kind in ("prompt", "prefix"):
        with pytest.raises(InputError, match="learned prompt tokens"):
            export_model("run", "merged")
        return
    exported = log_probs(AutoModelForCausalLM.from_pretrained(export_model("run", "merged")))
    assert (exported - expected).norm() < 1e-3 * effect + 2 * noise < 0.4 * effect
    assert torch.equal(scored("merged"), exported)


@pytest.mark.parametrize("kind", ["prompt", "prefix"])
def test_learned_prompts_train_as_in_grpo(kind):
    def change(*classes):
        extra = {"peft_config": ADAPTERS[kind]()}
        return weight_change(make_trainer("run", None, *classes, extra=extra, activation_checkpointing=False))

    assert relative_error(change(MonitoredGRPOTrainer), change(GRPOTrainer, GRPOConfig)) < 1e-4


def changed_in_memory(how):
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if how == "merged in 4 bits" else {}
    model = AutoModelForCausalLM.from_pretrained(
        save_base("base"), dtype="bfloat16" if how == "slightly" else None, **options
    )
    keep_4_bit_layout(model)
    if how == "slightly":
        model.model.layers[1].mlp.up_proj.weight.data += 1e-3
        return model
    sft = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return tiny_model() if how == "from no files" else get_peft_model(model, sft).merge_and_unload()


@pytest.mark.parametrize("how", ["merged", "merged in 4 bits", "slightly", "from no files"])
def test_a_base_in_memory_is_kept(scored, how):
    trainer = trained("run", changed_in_memory(how), ADAPTERS["lora"]())
    shutil.move("run", "moved")
    dtype = str(trainer.model.get_input_embeddings().weight.dtype).removeprefix("torch.")
    torch.testing.assert_close(scored("moved", dtype=dtype), log_probs(trainer.model), atol=1e-3, rtol=0)


def test_a_base_that_was_not_kept_is_never_taken_from_its_files(scored, hub):
    trained("run", changed_in_memory("merged"), ADAPTERS["lora"](), keep_base_model=False)
    for load in (scored, lambda run: export_model(run, "merged")):
        with pytest.raises(InputError, match=r"only in the memory.*--base_model"):
            load("run")
    push_run("run", "user/adapter", token=TOKEN)
    assert json.loads(hub.repos["user/adapter"]["adapter_config.json"])["base_model_name_or_path"] is None


def test_a_script_in_the_users_own_folder_replaces_neither_their_base_nor_their_readme(scored):
    model = changed_in_memory("merged")
    Path("README.md").write_text("Mine.")
    before = Path("base/model.safetensors").read_bytes()
    with pytest.warns(ZVPWarning, match="is your own"):
        trainer = trained(".", model, ADAPTERS["lora"](), save_strategy="steps", save_steps=1)
    assert (Path("README.md").read_text(), Path("base/model.safetensors").read_bytes()) == ("Mine.", before)
    trainer.save_model("final")
    assert [path.name for path in Path().glob("**/base*/")] in (["base", "base-2"], ["base-2", "base"])
    torch.testing.assert_close(scored("."), log_probs(trainer.model))


def test_checkpoints_share_the_kept_base_and_resume_only_on_it(scored):
    changes = {"save_strategy": "steps", "save_steps": 2}
    expected = log_probs(trained("run", changed_in_memory("merged"), ADAPTERS["lora"](), **changes).model)
    torch.testing.assert_close(scored("run/checkpoint-2"), expected)
    extra = {"peft_config": ADAPTERS["lora"]()}
    with pytest.raises(InputError, match="Resume on the same base"):
        make_trainer("run", model="base", extra=extra, max_steps=4, optim="adamw_torch", **changes).train(True)
    make_trainer("run", model="run/base", extra=extra, max_steps=4, optim="adamw_torch", **changes).train(True)


def test_a_base_that_moved_or_changed(scored, monkeypatch, capsys):
    expected = log_probs(trained("run", save_base("models/sft"), ADAPTERS["lora"]()).model)
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("run")
        save_base("models/sft", seed=1)
        torch.testing.assert_close(scored("."), expected)
    shutil.move("models/sft", "there")
    assert main(["export", "run", "--output_dir", "merged"]) == 2
    assert "Can't find models/sft, the base model" in capsys.readouterr().err
    assert main(["export", "run", "--output_dir", "merged", "--base_model", "there"]) == 0
    torch.testing.assert_close(scored("run", base_model="there"), expected)

    save_base("models/sft", seed=1)
    for load in (scored, lambda run: scored(run, dtype="bfloat16"), lambda run: export_model(run, "other")):
        with pytest.raises(InputError, match="is not the model that was trained"):
            load("run")
    assert main(["train", *flags("on", "run", "sums.csv")]) == 2
    with pytest.raises(InputError, match="doesn't fit the base model"):
        scored("run", base_model=save_base("narrow", hidden_size=32))


def test_attention_that_needs_half_precision_and_a_fingerprint_that_fails(monkeypatch):
    def half_only(module, query, *rest, **options):
        assert torch.is_autocast_enabled("cpu"), "FlashAttention only supports fp16 and bf16"
        return sdpa_attention_forward(module, query, *rest, **options)

    AttentionInterface.register("half_only", half_only)
    AttentionMaskInterface.register("half_only", sdpa_mask)
    changes = {"bf16": True, "save_strategy": "steps", "model_init_kwargs": {"attn_implementation": "half_only"}}
    trained("run", save_base("base"), max_steps=1, **changes)
    assert SavedModel("run").setup["fingerprint"]["half"]
    SavedModel("run").load(attn_implementation="half_only")
    trainer = make_trainer("run", model="base", max_steps=2, optim="adamw_torch", **changes)
    monkeypatch.setattr("trl_zvp.trainers.hooks.storing.fingerprint_of", lambda *_: 1 / 0)
    with pytest.warns(ZVPWarning, match="without a fingerprint"):
        trainer.train(resume_from_checkpoint=True)
    assert last_whole_checkpoint(Path("run")).name == "checkpoint-2"


def test_a_full_model_whose_weights_were_replaced(scored):
    trained("run", save_base("base"))
    save_base("run", seed=1)
    with pytest.warns(ZVPWarning, match="not the model that its training saved"):
        scored("run")


@pytest.mark.parametrize("branch", ["early", "main"])
def test_the_base_stays_the_commit_that_was_trained_on(scored, tmp_path, monkeypatch, branch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (repo := Path("hub/models--someone--tiny/refs")).mkdir(parents=True)
    for seed, name in enumerate(("early", "main", "later")):
        (repo / name).write_text(str(seed) * 40)
        save_base(repo.parent / "snapshots" / (str(seed) * 40), seed)
    trainer = trained("run", "someone/tiny", ADAPTERS["lora"](), model_init_kwargs={"revision": branch})
    (repo / branch).write_text("2" * 40)
    torch.testing.assert_close(scored("run"), log_probs(trainer.model))
    assert json.loads(Path("run/adapter_config.json").read_text())["revision"] == str(int(branch == "main")) * 40


@pytest.mark.parametrize(
    ("kind", "stored"), [("lora", "bfloat16"), ("lora", "float16"), ("own head", "bfloat16"), ("full", "bfloat16")]
)
def test_an_export_in_half_precision_keeps_a_small_update(kind, stored):
    def flat(model):
        return torch.cat([weight.detach().flatten() for _, weight in sorted(model.state_dict().items())]).double()

    def load(name):
        return AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    AutoModelForCausalLM.from_pretrained(save_base("wide", hidden_size=256), dtype=stored).save_pretrained("base")
    trained("run", "base", ADAPTERS[kind]() if kind != "full" else None, learning_rate=2e-5)
    exact = load("run") if kind == "full" else PeftModel.from_pretrained(load("base"), "run").merge_and_unload()
    start = flat(load("base"))
    update = flat(exact) - start
    export_model("run", "half", dtype=stored if kind == "full" else None)
    assert {weight.dtype for weight in load_file("half/model.safetensors").values()} == {getattr(torch, stored)}
    nearest = flat(exact).to(getattr(torch, stored))
    kept, by_nearest = ((weights - start) @ update / (update @ update) for weights in (flat(load("half")), nearest))
    assert 0.85 < kept < 1.15 and by_nearest < 0.7


@pytest.mark.parametrize("given", [{"eos_token_id": [1, 40]}, None])
def test_the_export_stops_where_training_did(given):
    tokenizer = type(TOKENIZER).from_pretrained(save_base("base"))
    tokenizer.eos_token = "<eos>" if given else tokenizer.convert_ids_to_tokens(40)
    extra = {"processing_class": tokenizer, "peft_config": ADAPTERS["lora"]()}
    make_trainer("run", model="base", extra=extra, generation_kwargs=given).save_model()
    assert sorted(GenerationConfig.from_pretrained(export_model("run", "merged")).eos_token_id) == [1, 40]


def test_a_named_adapter_resumes_keeps_its_best_and_is_published(hub):
    def build(**changes):
        model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), ADAPTERS["named"](), adapter_name="policy")
        return make_trainer("run", model=model, save_strategy="steps", save_steps=1, **changes)

    save_base("base")
    (unbroken := build(max_steps=2)).train()
    shutil.rmtree("run/checkpoint-2")
    (resumed := build(max_steps=2)).train(resume_from_checkpoint=True)
    assert torch.equal(log_probs(resumed.model), log_probs(unbroken.model))

    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "metric_for_best_model": "acc@4"}
    extra = {"eval_dataset": resumed.train_dataset.take(2)}  # every evaluation ties, so the first is the best
    (trainer := build(max_steps=2, extra=extra, **best)).train()
    first = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "run/checkpoint-1/policy")
    assert torch.equal(log_probs(trainer.model), log_probs(first))
    trainer.push_to_hub(token=TOKEN)
    assert (
        hub.repos["user/run"]["adapter_model.safetensors"] == Path("run/policy/adapter_model.safetensors").read_bytes()
    )
