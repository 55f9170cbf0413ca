"""Scoring samples in large batches, and only samples."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationMixin, Qwen3Config

from tests.evaluation.test_evaluate import samples
from tests.support import TOKENIZER, make_trainer, parity, prompts_dataset, tiny_model
from trl_zvp import ZVPConfig, evaluate_model, probe_model
from trl_zvp.generation import batches
from trl_zvp.store.loading import SavedModel


@pytest.fixture
def calls(monkeypatch):
    """The rows of each call of `generate`, which runs out of memory above `calls.room` of them."""
    seen, generate = SimpleNamespace(rows=[], room=1000), GenerationMixin.generate

    def counted(self, input_ids, **options):
        seen.rows.append(len(input_ids))
        if len(input_ids) > seen.room:
            raise torch.OutOfMemoryError
        return generate(self, input_ids=input_ids, **options)

    monkeypatch.setattr(GenerationMixin, "generate", counted)
    return seen


@pytest.mark.parametrize(("gibibytes", "rows"), [(0.1, 1), (5, 8), (10, 16), (70, 32)])
def test_the_rows_follow_the_free_memory(monkeypatch, gibibytes, rows):
    """Qwen3-1.7B's cache takes 112 KiB a token, so 0.46 GiB for a row of 4,296."""
    shape = {"hidden_size": 2048, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**shape, head_dim=128), dtype=torch.bfloat16)
    monkeypatch.setattr(batches, "free_bytes", lambda _: gibibytes * 2**30)
    assert batches.rows_that_fit(model, 200, 4096) == rows


def test_the_probe_takes_large_batches_and_runs_no_scoring_pass(calls):
    model, scored = tiny_model(), []
    args = ZVPConfig(use_cpu=True, max_completion_length=3, pack_tokens=False, entropy_backend="trl")
    model.register_forward_pre_hook(lambda _, __, given: scored.append("labels" in given), with_kwargs=True)
    probe_model(model, prompts_dataset(), parity, args, processing_class=TOKENIZER)
    assert calls.rows == [32, 32] and scored and not any(scored)


def test_out_of_memory_it_goes_on_with_fewer_rows(tmp_path, calls, model_dir, problem_file):
    calls.room = 10
    trainer = make_trainer(tmp_path)
    assert trainer.sample_groups(prompts_dataset()).correctness[[0, 1, 4, 5]].mean(dim=1).tolist() == [0, 1, 0, 1]
    assert calls.rows == [32, 16, 8, 8, 8, 8] and trainer.generation.engine is None
    evaluate_model(model_dir, problem_file, output_dir=tmp_path, max_completion_length=2)
    assert calls.rows[6:] == [32, 16, *[8] * 8] and len(samples(tmp_path)) == 64
    calls.room = 0
    with pytest.raises(torch.OutOfMemoryError):
        trainer.sample_groups(prompts_dataset())


def test_eval_drops_the_rows_that_have_finished(tmp_path, problem_file, monkeypatch):
    model, rows = tiny_model(eos_token_id=list(range(1, 40))), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
    model.save_pretrained(tmp_path), TOKENIZER.save_pretrained(tmp_path)
    monkeypatch.setattr(SavedModel, "load", lambda *_, **__: model)
    evaluate_model(tmp_path, problem_file, max_completion_length=30, top_p=1.0)
    assert sum(rows) == 8 + sum(sample["length"] - 1 for sample in samples(tmp_path / "eval"))


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, "auto"), (False, "float16")])
def test_a_gpu_without_bf16_gets_fp16(tmp_path, monkeypatch, has_bf16, dtype):
    from trl_zvp.evaluation.evaluate import _fast_dtype

    tiny_model().bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert _fast_dtype(SavedModel(str(tmp_path))) == dtype
