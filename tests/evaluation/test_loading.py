"""Data sets, models and samplers that evaluation must take."""

import importlib.machinery
import json
import os
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from datasets import Dataset, DatasetDict
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.evaluation.test_evaluate import SMALL, samples
from tests.support import EOS, TOKENIZER, flags, make_trainer, parity, prompts_dataset, settings, tiny_model
from trl_zvp import InputError, ZVPConfig, ZVPWarning, evaluate_model, probe_model
from trl_zvp.cli import main
from trl_zvp.generation.local import LocalEngine


def save(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def first_sample(model):
    return samples(model / "eval")[0]["completion"]


def greedy(model, tokenizer, prompt):
    ids = torch.tensor([tokenizer.encode(prompt)])
    output = model.eval().generate(input_ids=ids, do_sample=False, max_new_tokens=SMALL["max_completion_length"])
    return tokenizer.decode(output[0, ids.size(1) :], skip_special_tokens=True)


def test_stop_strings_end_a_response_without_vllm(tmp_path, problem_file, monkeypatch):
    trainer = make_trainer(tmp_path, extra={"reward_funcs": first_of_four}, generation_kwargs={"stop": ["</a>", "!"]})
    trainer.save_model()
    reply = torch.tensor([TOKENIZER.encode("1</a>2!")])
    monkeypatch.setattr(
        "transformers.GenerationMixin.generate",
        lambda _, input_ids, **__: torch.cat([input_ids, reply.expand(len(input_ids), -1)], dim=1),
    )
    evaluate_model(tmp_path, problem_file)
    assert first_sample(tmp_path) == "1</a>"


def test_the_limit_shrinks_to_the_context_and_a_longer_prompt_is_refused(tmp_path):
    model = save(tiny_model("gpt2", max_position_embeddings=20, eos_token_id=None), tmp_path / "model")
    (tmp_path / "p.csv").write_text(f"problem,answer\n{'a' * 5},1\n{'b' * 17},1\n")
    with pytest.warns(ZVPWarning, match="for 1 of 2 problems"):
        results = evaluate_model(model, tmp_path / "p.csv", prompt_template="raw", temperature=0, **SMALL)
    assert [sample["length"] for sample in samples(model / "eval")] == [6, 6, 3, 3]
    assert results["details"]["p"]["shortened"] == 1
    with pytest.raises(InputError, match=r"p\.csv, row 2: its prompt has 21 tokens.*holds 20"):
        evaluate_model(model, tmp_path / "p.csv", prompt_template="Say {problem}", output_dir=tmp_path / "other")


@pytest.mark.parametrize("splits", [("train", "test", "validation"), ("train", "validation")])
def test_the_held_out_split_is_scored_and_printed(tmp_path, model_dir, capsys, splits):
    DatasetDict(
        {name: Dataset.from_dict({"problem": ["?"], "answer": [n]}) for n, name in enumerate(splits)}
    ).save_to_disk(tmp_path / "d")
    options = ["--benchmarks", str(tmp_path / "d"), "--output_dir", str(tmp_path), "--max_completion_length", "2"]
    assert main(["eval", "--model_name_or_path", model_dir, *options]) == 0
    assert samples(tmp_path)[0]["solution"] == "1"
    assert f"Of d, the {splits[1]} split." in " ".join(capsys.readouterr().out.split())


def test_the_configuration_reaches_the_hub(tmp_path, model_dir, monkeypatch):
    asked, data = [], Dataset.from_dict({"problem": ["?"], "answer": [1]})
    monkeypatch.setattr("datasets.load_dataset", lambda name, config, split: asked.append((name, config)) or data)
    options = ["--benchmarks", "someone/sums", "--dataset_config", "main", "--max_completion_length", "2"]
    assert main(["eval", "--model_name_or_path", model_dir, "--output_dir", str(tmp_path), *options]) == 0
    assert asked == [("someone/sums", "main")]


def test_files_with_one_name(tmp_path, model_dir):
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.jsonl").write_text(json.dumps({"problem": name, "answer": 1}))

    def names(folder, files):
        paths = [tmp_path / name / "test.jsonl" for name in files]
        return list(evaluate_model(model_dir, paths, output_dir=tmp_path / folder, **SMALL)["benchmarks"])

    assert names("at once", "ab") == names("at once", "b") == ["a/test", "b/test"]
    assert (names("in turn", "a"), names("in turn", "ca")) == (["test"], ["test", "c/test"])


def test_repeated_problems_dont_narrow_the_interval(tmp_path, model_dir, monkeypatch):
    monkeypatch.setattr(
        LocalEngine, "__call__", lambda _, prompts, *__: [TOKENIZER.encode("\\boxed{1}")] * len(prompts)
    )
    for name, times in (("once", 1), ("often", 20)):
        (tmp_path / f"{name}.csv").write_text("problem,answer\n" + "a,1\nb,2\nc,1\n" * times)
    details = evaluate_model(model_dir, [tmp_path / "once.csv", tmp_path / "often.csv"], output_dir=tmp_path)["details"]
    assert details["often"]["intervals"]["acc@8"] == pytest.approx(details["once"]["intervals"]["acc@8"])


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [99, 100]}]
)
def test_an_adapter_with_added_tokens_is_evaluated_trained_and_exported(tmp_path, model_dir, problem_file, options):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)
    tokenizer.add_tokens(["<a>", "<b>"])
    base.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options))
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    evaluate_model(tmp_path / "adapter", problem_file, prompt_template="<a>{problem}", temperature=0, **SMALL)
    assert first_sample(tmp_path / "adapter") == greedy(model, tokenizer, "<a>What is 0+1?")
    assert main(["train", *flags(tmp_path / "run", tmp_path / "adapter", problem_file)]) == 0
    assert main(["export", str(tmp_path / "adapter"), "--output_dir", str(tmp_path / "merged")]) == 0
    ids = torch.tensor([[5, 99, 100]])
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("kind", ["quantised", "an adapter on the head"])
def test_a_model_that_trl_would_not_train(tmp_path, model_dir, problem_file, kind):
    model, options = tiny_model(name_or_path=model_dir), {"load_in_4bit": kind == "quantised"}
    if kind != "quantised":
        model = get_peft_model(model, LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    evaluate_model(save(model, tmp_path), problem_file, prompt_template="raw", temperature=0, **SMALL, **options)
    assert len(samples(tmp_path / "eval")) == 16
    assert kind == "quantised" or first_sample(tmp_path) == greedy(model, TOKENIZER, "What is 0+1?")


def test_a_model_with_code_of_its_own(tmp_path, problem_file):
    base = save(tiny_model(), tmp_path / "base")
    (base / "modeling_own.py").write_text(
        "from transformers import Qwen3Config, Qwen3ForCausalLM\n"
        "class OwnConfig(Qwen3Config):\n    model_type = 'own'\n"
        "class Own(Qwen3ForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.Own"}
    config = json.loads((base / "config.json").read_text()) | {
        "model_type": "own",
        "architectures": ["Own"],
        "auto_map": own,
    }
    (base / "config.json").write_text(json.dumps(config))
    trusting = {"trust_remote_code": True, "lora_target_modules": "all-linear", "learning_rate": 10.0}
    assert main(["train", *flags(tmp_path / "a", base, problem_file, use_peft=True, **trusting)]) == 0
    assert main(["train", *flags(tmp_path / "b", tmp_path / "a", problem_file, **trusting)]) == 0
    evaluate_model(tmp_path / "b", problem_file, trust_remote_code=True, prompt_template="raw", temperature=0, **SMALL)
    trained = PeftModel.from_pretrained(tiny_model(), tmp_path / "b")
    assert first_sample(tmp_path / "b") == greedy(trained, TOKENIZER, "What is 0+1?")
    assert first_sample(tmp_path / "b") != greedy(tiny_model(), TOKENIZER, "What is 0+1?")


def test_vllm_against_a_stand_in(tmp_path, model_dir, problem_file, monkeypatch):
    class LLM:
        def __init__(self, model, **options):
            started.update(options, model=model, forks=os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"])
            self.llm_engine = SimpleNamespace(engine_core=SimpleNamespace(shutdown=lambda: started.update(ended=True)))

        def generate(self, prompts, parameters, lora_request, use_tqdm):
            asked.extend(
                (lora_request[2], each["max_tokens"], each["top_p"], each["stop_token_ids"]) for each in parameters
            )
            answer = SimpleNamespace(token_ids=TOKENIZER.encode("\\boxed{2}"), finish_reason="length")
            return [SimpleNamespace(outputs=[answer])] * len(prompts)

    started, asked, vllm = {}, [], ModuleType("vllm")
    vars(vllm).update(
        LLM=LLM, __version__="0.32.0", SamplingParams=dict, __spec__=importlib.machinery.ModuleSpec("vllm", None)
    )
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.lora.request", SimpleNamespace(LoRARequest=lambda *parts: parts))
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], rank_pattern={"v_proj": 24})
    get_peft_model(tiny_model(name_or_path=model_dir), config).save_pretrained(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for owner in (torch.accelerator, torch.cuda):
        monkeypatch.setattr(owner, "is_available", lambda: not started and pytest.fail("CUDA was asked for first"))
    results = evaluate_model(tmp_path, problem_file, use_vllm=True, **SMALL)
    assert (started["model"], started["max_lora_rank"], started["forks"], started["ended"]) == (
        model_dir,
        32,
        "0",
        True,
    )
    assert asked == [(str(tmp_path), 6, 0.7, [EOS])] * 16
    assert (results["mean"]["acc@2"], results["details"]["sums"]["cut_off"]) == (1 / 8, 1)
    vllm.__version__ = "0.23.0"
    with pytest.raises(InputError, match="ignore the adapter's rank_pattern"):
        evaluate_model(tmp_path, problem_file, use_vllm=True, output_dir=tmp_path / "old", **SMALL)


def test_continuous_batching_leaves_evaluation_an_evaluation(tmp_path):
    cache = {"num_blocks": 64, "max_batch_tokens": 256}
    changes = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    trainer = make_trainer(tmp_path, model=(model := tiny_model()), extra={"reward_funcs": first_of_four}, **changes)
    assert (trainer.evaluate(prompts_dataset())["eval_acc@4"], trainer.rollouts) == (0.25, 0)
    assert probe_model(model, prompts_dataset(), first_of_four, trainer.args, processing_class=TOKENIZER).mixed == 1


def test_continuous_batching_leaves_the_weights_in_float32(tmp_path):
    cache = {"num_blocks": 64, "max_batch_tokens": 256}
    changes = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    trainer = make_trainer(tmp_path, bf16=True, max_completion_length=2, **changes)
    trainer._generate(["Hi"])
    torch.testing.assert_close(dict(trainer.model.named_buffers()), dict(tiny_model().named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(trainer.model.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)


def first_of_four(completions, **_):
    return [float(i % 4 == 0) for i in range(len(completions))]


@pytest.mark.parametrize("where", ["the model's", "the trainer's"])
def test_an_end_token_of_a_generation_config_is_no_cut(tmp_path, where):
    model, ends = tiny_model(), list(range(3, len(TOKENIZER)))
    changes = {"generation_kwargs": {"eos_token_id": ends}} if where == "the trainer's" else {}
    model.generation_config.eos_token_id = EOS if changes else ends
    args = ZVPConfig(**settings(tmp_path, **changes))
    assert probe_model(model, prompts_dataset(), parity, args, processing_class=TOKENIZER).cut_off == 0
