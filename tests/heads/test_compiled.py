"""`torch_compile`, with a back end that counts graphs and runs them as they are."""

import functools

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from tests.reference import reference_change
from tests.support import ALL_KINDS, Script, make_trainer, relative_error, tiny_model, weight_change

EIGHT_MICRO_BATCHES = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8}


@pytest.fixture
def compiled_step(tmp_path, monkeypatch):
    """Takes a step on responses of many lengths. Checks it, and gives the size of each graph."""
    graphs = []

    def count(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(lambda real, f, **_: real(f, backend=count), torch.compile))
    # The Trainer leaves this behind, which would compile the models of later tests.
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "NO")

    def step(model, *classes, **changes):
        torch._dynamo.reset()
        graphs.clear()
        script = Script(ALL_KINDS * 2, lengths=(2, 12))
        expected = None if classes else reference_change(model, script.groups.values(), {})
        changes |= EIGHT_MICRO_BATCHES | {"torch_compile": True, "torch_compile_backend": "eager"}
        trainer = make_trainer(tmp_path, script, *classes, model=model, **changes)
        change = weight_change(trainer)
        assert classes or (trainer.path.packed and relative_error(change, expected) < 1e-3)
        assert model.model.layers[0].self_attn.config is model.config
        return list(graphs)

    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):  # `monkeypatch` would delete the setting
        yield step
    torch._dynamo.reset()


def test_no_more_graphs_than_grpo_builds(compiled_step):
    ours, stock = (
        compiled_step(tiny_model(num_hidden_layers=1), *classes) for classes in [(), (GRPOTrainer, GRPOConfig)]
    )
    assert 0 < len(ours) <= len(stock)


def test_without_checkpointing_one_graph_holds_the_backbone_for_all_lengths(compiled_step):
    model = tiny_model("mistral", num_hidden_layers=1, sliding_window=7)
    graphs = compiled_step(model, activation_checkpointing=False)
    assert len(graphs) == 2  # torch compiles for the first batch's sizes before it compiles for any
    assert min(graphs) > 100
