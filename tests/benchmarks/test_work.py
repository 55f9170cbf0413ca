"""The formulas of `benchmarks.work` against real trainers, and the aims that its counts must meet."""

import functools
from dataclasses import replace

import pytest
import torch
import trl
from torch.utils import flop_counter
from trl import GRPOConfig, GRPOTrainer

from benchmarks import decoding, flops, syncs, work
from benchmarks.flops import Setup
from tests.heads.test_packing import linear_rows
from tests.support import EOS, make_trainer
from tests.trainers.test_skipping import quick_collections  # noqa: F401
from trl_zvp import MonitoredGRPOTrainer, ZVPConfig
from trl_zvp.generation import local
from trl_zvp.generation.cache import CacheBudget
from trl_zvp.heads.micro_batches import ResponseSize

SETUP = Setup(syncs.TINY._replace(layers=2), lora_rank=0, group=4, size=2, per_update=16, per_rollout=16, limit=60)
aten = torch.ops.aten
# torch has no formulas for these, and its own for attention count the whole square.
FORMULAS = {
    aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1],
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, *_, **__: flop_counter.sdpa_flop_count(q, q, q) // 2,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, q, *__, **___: (
        flop_counter.sdpa_backward_flop_count(q, q, q, q) // 2
    ),
}


@pytest.fixture
def fewer_draws(monkeypatch):
    monkeypatch.setattr(flops, "draw", functools.partial(flops.draw, least=512))


def counted(setup, rows, *classes):
    # The other kind of checkpointing stops before a layer's last product.
    trainer = syncs.tiny_trainer(setup, rows, *classes, activation_checkpointing_kwargs={"use_reentrant": True})
    with flop_counter.FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        trainer.train()
    return counter.get_total_flops()


def test_the_formula_gives_our_flops():
    setup = replace(SETUP, lora_rank=4)
    (rows,) = flops.draw(setup, 0.5, least=1)
    count = flops.ours(setup, rows)
    assert counted(setup, rows, MonitoredGRPOTrainer, ZVPConfig) == pytest.approx(count.loss, rel=0.002)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_formula_gives_both_trainers_flops_with_old_log_probabilities(monkeypatch, lora_rank):
    """Rows of one length, in groups of one prompt a micro-batch, so that neither padding nor the shuffle matters."""
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda _: True)  # the head scores labels only, as on a GPU
    setup = replace(SETUP, lora_rank=lora_rank, group=2, size=1, per_update=1, per_rollout=2)
    rows = [row._replace(response=30) for row in flops.draw(setup, 0, least=1)[0]]
    for count, classes in ((flops.stock, (GRPOTrainer, GRPOConfig)), (flops.ours, (MonitoredGRPOTrainer, ZVPConfig))):
        expected = count(setup, rows)
        assert expected.old > 0
        assert counted(setup, rows, *classes) == pytest.approx(expected.old + expected.loss, rel=0.002)


@pytest.mark.skipif(trl.__version__ < "1.20", reason="the rival is the TRL that sorts its rows")
def test_grpo_trainer_pads_as_counted(monkeypatch):
    (rows,), seen = flops.draw(SETUP, 0, least=1), []
    monkeypatch.setattr(flops, "flops", lambda _, run, backward: seen.append(run.tokens) or 0)
    flops.stock(SETUP, rows)
    trainer = syncs.tiny_trainer(SETUP, rows, GRPOTrainer, GRPOConfig, activation_checkpointing=False, num_iterations=2)
    tokens = linear_rows(trainer)
    trainer.train()
    assert tokens == seen


@pytest.mark.parametrize(("free", "sets_aside"), [(10**9, False), (85_000, True)])
def test_the_decoding_steps_are_those_of_the_sampler(tmp_path, monkeypatch, free, sets_aside):
    monkeypatch.setattr(local, "free_bytes", lambda _: free)
    trainer = make_trainer(tmp_path, max_completion_length=40)
    trainer.generation_config.sequence_bias = [[[EOS], 2.0]]
    passes = linear_rows(trainer)
    responses = trainer._generate(["?"] * 12)[1]
    sizes = [ResponseSize(place, 0, 1, len(ids)) for place, ids in enumerate(responses)]
    count = decoding.with_generate(sizes, 40, CacheBudget.of(trainer.model.config, 4, free))
    assert count.steps == len(passes)
    assert (count.read_again > 0) == sets_aside


def test_the_model_of_vllms_scheduler():
    """Two rows of 2 + 4 tokens. A cache of 8 holds both for three steps; then the second waits, and is read again."""
    sizes = [ResponseSize(place, place, 2, 4) for place in range(2)]
    assert decoding.with_vllm(sizes, capacity=100) == (4, 0)
    assert decoding.with_vllm(sizes, capacity=8) == (5, 5)


@pytest.mark.parametrize("recipe", ["lora_16gb", "lora_24gb"])
def test_the_recipes_decode_in_at_most_four_tenths_of_the_steps_of_one_update_at_a_time(fewer_draws, recipe):
    setup = work.setup_of(recipe)
    narrow = work.decoding_of(recipe, replace(setup, per_rollout=setup.per_update))
    assert work.decoding_of(recipe, setup).steps <= 0.4 * narrow.steps


def test_only_reads_from_the_device_are_syncs():
    on_device = torch.arange(4)
    with syncs.Syncs() as counter:
        on_host = on_device.cpu()
        int(on_host.sum()), torch.ones(2).tolist(), on_host[on_host > 1], on_device[1:] * 2
        assert counter.count == 1
        int(on_host.to(on_device.device).sum()), on_device.tolist(), on_device[on_device > 1]
    assert counter.count == 4


@pytest.mark.parametrize(("processes", "skipped", "aim"), [(8, 0, 0.95), (8, 0.75, 0.3), (1, 0, 1), (1, 0.75, 0.3)])
def test_the_aims_on_an_update_of_the_papers_large_scale(processes, skipped, aim):
    setup = replace(work.setup_of("paper/qwen3_8b_dapo", processes), per_rollout=1024)
    (rows,) = flops.draw(setup, skipped, least=1)
    assert flops.ours(setup, rows).loss <= aim * flops.stock(setup, rows).loss


def test_the_tables(fewer_draws, capsys):
    for table in work.TABLES.values():
        table(["lora_16gb"])
    assert capsys.readouterr().out.count("\n| lora_16gb | ") == len(work.TABLES)
