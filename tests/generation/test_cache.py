"""Without vLLM, sampling is wide, and its cache stays within the free memory."""

from types import SimpleNamespace

import pytest
import torch
from transformers import GenerationMixin, Qwen3Config

from tests.evaluation.test_evaluate import samples
from tests.support import TOKENIZER, make_trainer, parity, prompts_dataset, tiny_model
from trl_zvp import ZVPConfig, evaluate_model, probe_model
from trl_zvp.generation import local
from trl_zvp.generation.cache import CacheBudget, Request
from trl_zvp.store.loading import SavedModel

PROMPTS = [f"{'A long ' * (n % 3)}prompt {n}?" for n in range(6) for _ in range(2)]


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


def leave_free(monkeypatch, model, rows, width):
    """Memory for so many rows of `width` tokens. Returns its bytes."""
    budget = CacheBudget.of(model.config, 4, 0)
    free = int(rows * (budget.per_row + width * budget.per_token) / 0.8)
    monkeypatch.setattr(local, "free_bytes", lambda _: free)
    return free


def test_rows_start_with_little_reserved():
    """Qwen3-1.7B's cache takes 112 KiB a token, so 10 GiB hold only 56 rows at their full 1,224 tokens."""
    shape = {"hidden_size": 2048, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    budget = CacheBudget.of(Qwen3Config(**shape, head_dim=128), 2, 10 * 2**30)
    rows = [Request([group] * 200, 1024) for group in range(16) for _ in range(8)]
    assert budget.per_token == (112 + 8) * 1024
    assert (len(budget.admit(rows)), len(budget.admit(rows, reserve_all=True))) == (128, 55)
    assert CacheBudget.of(Qwen3Config(**shape), 2, 0).admit(rows) == rows[:1]


@pytest.mark.parametrize(
    ("ends", "changes"),
    [
        ([], {}),
        (list(range(1, 6)), {}),
        (list(range(1, 6)), {"pack_tokens": False}),
        (list(range(1, 6)), {"generation_kwargs": {"min_new_tokens": 9}}),
    ],
)
def test_a_full_cache_changes_no_response(tmp_path, monkeypatch, calls, ends, changes):
    model, sizes = tiny_model(eos_token_id=[1, *ends]), []
    trainer = make_trainer(tmp_path, model=model, top_k=1, max_completion_length=60, **changes)
    trainer.model.train()
    expected = trainer._generate(PROMPTS)[1]
    assert calls.rows == [12] and max(map(len, expected)) == 60

    def measure(_, __, output):
        sizes.append(sum(layer.keys.nbytes + layer.values.nbytes for layer in output.past_key_values.layers))

    free = leave_free(monkeypatch, model, rows=3, width=84)
    model.register_forward_hook(measure)
    assert trainer._generate(PROMPTS)[1] == expected
    assert len(calls.rows) > 3 and max(sizes) < 0.8 * free


def test_the_probe_takes_large_batches_and_runs_no_scoring_pass(calls):
    model, scored = tiny_model(), []
    args = ZVPConfig(use_cpu=True, max_completion_length=3, pack_tokens=False, entropy_backend="trl")
    model.register_forward_pre_hook(lambda _, __, given: scored.append("labels" in given), with_kwargs=True)
    probe_model(model, prompts_dataset(), parity, args, processing_class=TOKENIZER)
    assert calls.rows == [32, 32] and scored and not any(scored)


def test_held_out_scoring_samples_widely_and_keeps_its_loss_in_small_batches(tmp_path, calls):
    changes = {"per_device_eval_batch_size": 4, "pack_tokens": False, "entropy_backend": "trl"}
    changes["dataloader_drop_last"] = True  # it would drop most of a wide batch
    trainer, scored = make_trainer(tmp_path, **changes), []

    def note(_, __, given):
        scored.extend([len(given["input_ids"])] if given.get("fused_lm_head") else [])

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    assert "eval_loss" in trainer.evaluate(prompts_dataset(10))
    assert calls.rows == [32, 8] and scored == [4] * 10


def test_out_of_memory_it_goes_on_with_fewer_rows(tmp_path, monkeypatch, calls):
    trainer, calls.room = make_trainer(tmp_path), 10
    leave_free(monkeypatch, trainer.model, rows=64, width=30)
    assert trainer.sample_groups(prompts_dataset()).correctness[[0, 1, 4, 5]].mean(dim=1).tolist() == [0, 1, 0, 1]
    assert calls.rows[0] == 32 and calls.rows[-1] <= 10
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
