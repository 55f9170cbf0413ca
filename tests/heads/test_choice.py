"""The check at the start, the user's choice of attention, and what the log says of them."""

import logging

import pytest
import torch
from accelerate import Accelerator
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from trl import GRPOTrainer

from tests.heads.test_packing import crash, with_lora
from tests.support import Script, make_trainer, tiny_model
from trl_zvp import ZVPConfig
from trl_zvp.heads import attention, check, choice, chunked, kernel_check
from trl_zvp.heads.table import HEADS, Head

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _log(caplog):
    caplog.set_level(logging.INFO, logger="trl_zvp")


def warm(hidden, weight, *rest):
    return chunked.loss_and_gradient(hidden * 0.97, weight, *rest)


def steep(*arguments):
    loss, hidden_grad = chunked.loss_and_gradient(*arguments)
    return loss, None if hidden_grad is None else hidden_grad * 1.02


def short_vocabulary(hidden, weight, targets, with_gradient):
    return chunked.loss_and_gradient(hidden, weight[:-4], targets.clamp(max=len(weight) - 5), with_gradient)


def wrong_without_gradient(hidden, weight, targets, with_gradient):
    loss, hidden_grad = chunked.loss_and_gradient(hidden, weight, targets, with_gradient)
    return loss if with_gradient else loss * 1.02, hidden_grad


@pytest.mark.parametrize("kernel", [warm, steep, short_vocabulary, wrong_without_gradient])
def test_a_subtly_wrong_head_is_found_in_bf16(tmp_path, monkeypatch, caplog, kernel):
    monkeypatch.setitem(HEADS, (False, False), Head("faulty", kernel))
    trainer = make_trainer(tmp_path, model=with_lora(tiny_model()), bf16=True)
    assert (trainer.entropy_backend, trainer.path.packed) == ("trl", True)
    assert "differ from plain torch's" in caplog.text


def test_a_subtly_wrong_attention_is_found_in_bf16(tmp_path, monkeypatch, caplog):
    causal = attention._causal
    monkeypatch.setattr(attention, "_causal", lambda q, k, v, window, scale: causal(q, k, v, window, scale * 1.03))
    trainer = make_trainer(tmp_path, bf16=True)
    assert (trainer.entropy_backend, trainer.path.packed) == ("liger", False)
    assert "its attention's outputs differ" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_right_kernels_pass_at_half_the_tolerance(monkeypatch, dtype):
    monkeypatch.setattr(check, "_TOLERANCE", check._TOLERANCE / 2)
    model = tiny_model(vocab_size=1000)
    config = model.config
    assert kernel_check.attention_fault(model, CPU, dtype) is None
    assert [kernel_check.head_fault(HEADS[False, trained], config, CPU, dtype) for trained in (0, 1)] == [None] * 2


def test_a_deep_model_passes_though_rounding_moves_its_gradient(tmp_path, monkeypatch):
    model = tiny_model("llama", num_hidden_layers=32, initializer_range=0.15).bfloat16()
    trainer = make_trainer(tmp_path, model=model, bf16=True)
    assert (trainer.entropy_backend, trainer.path.packed) == ("liger", True)
    # The tolerance that finds the faults above would have turned this model down.
    assert "differ" in choice.path_fault(trainer.path, model, half_precision=False)


def test_right_kernels_on_a_wrong_layout_are_found(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(choice, "accept_packed_rows", lambda _: None)
    monkeypatch.setattr(choice, "layer_obstacle", lambda _: None)
    trainer = make_trainer(tmp_path, bf16=True)
    assert (trainer.entropy_backend, trainer.path.packed) == ("liger", False)
    assert "differ from TRL's" in caplog.text


@pytest.fixture
def before_sharding(tmp_path, monkeypatch):
    """Chooses as under FSDP or ZeRO-2, with the trainer on a GPU and the model not yet.

    The CPU runs what the checks of the kernels ask of the GPU. Any other call of its head fails, as Triton's does.
    """
    asked = []

    def on_cpu(check):
        def run(*arguments):
            *arguments, device, dtype = arguments
            asked.append((device.type, dtype))
            running.append(check)
            try:
                return check(*arguments, CPU, dtype)
            finally:
                running.clear()

        return run

    def choose(model, kernel=chunked.loss_and_gradient, device="cpu", **changes):
        trainer = make_trainer(tmp_path, None, GRPOTrainer, ZVPConfig, model=with_lora(model), bf16=True, **changes)
        trainer.is_fsdp_enabled = True
        monkeypatch.setattr(Accelerator, "device", torch.device("cuda"))
        monkeypatch.setitem(HEADS, (True, False), Head("the GPU's", lambda *x: (kernel if running else crash)(*x)))
        return choice.choose_path(trainer, model.to(device), None), asked

    running = []
    for name in ("head_fault", "attention_fault"):
        monkeypatch.setattr(choice, name, on_cpu(getattr(choice, name)))
    return choose


@pytest.mark.parametrize(("backend", "device"), [("auto", "cpu"), ("liger", "cpu"), ("auto", "meta")])
def test_a_model_that_is_not_yet_on_its_gpu_gets_the_gpus_head(before_sharding, backend, device):
    path, asked = before_sharding(tiny_model(), device=device, entropy_backend=backend)
    assert path.head is HEADS[True, False] and path.packed
    assert asked == [("cuda", torch.bfloat16)] * 2


def test_the_gpus_head_is_checked_all_the_same(before_sharding, caplog):
    assert before_sharding(tiny_model(), steep)[0].head is None
    assert "differ from plain torch's" in caplog.text


def test_an_attention_that_needs_the_gpu_does_not_cost_the_head(before_sharding, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_3", crash)
    model = tiny_model()
    model.config._attn_implementation = "flash_attention_3"
    assert before_sharding(model)[0].head is HEADS[True, False]
    assert model.config._attn_implementation == "flash_attention_3"


def test_a_fault_on_another_process_turns_the_part_off_here(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "gather_object", lambda own: [*own, own[0] and ("it failed there", None)])
    trainer = make_trainer(tmp_path)
    assert (trainer.entropy_backend, trainer.path.packed) == ("trl", True)


@pytest.mark.parametrize("name", ["flash_attention_3", "kernels-community/vllm-flash-attn3", "eager"])
def test_the_users_attention_trains_the_model(tmp_path, monkeypatch, caplog, name):
    model, trained = tiny_model(), []

    def users(module, query, key, value, _mask, **options):
        trained.append(model.training and torch.is_grad_enabled())
        return sdpa_attention_forward(module, query, key, value, None, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, name, users)
    model.config._attn_implementation = name
    make_trainer(tmp_path, Script(), model=model).train()
    assert any(trained)
    assert f"Backbone: padded rows, because the model keeps its {name} attention" in caplog.text


CUDNN = [SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]  # a CPU has the second only


def test_cudnn_keeps_padded_rows(tmp_path, caplog):
    with sdpa_kernel(CUDNN):
        assert not make_trainer(tmp_path).path.packed
    assert "Backbone: padded rows, because SDPA keeps its cuDNN kernel" in caplog.text


def test_kernels_that_are_chosen_around_train_are_kept(tmp_path, monkeypatch, caplog):
    trainer, seen, plain = make_trainer(tmp_path, Script()), set(), attention.scaled_dot_product_attention

    def noting(*args, **kwargs):
        seen.add((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()))
        return plain(*args, **kwargs)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", noting)
    attention.logger.info_once.cache_clear()
    with sdpa_kernel(CUDNN):
        trainer.train()
    assert seen == {(True, False)}
    assert caplog.text.count("keeps to the SDPA kernels that are enabled: MATH, CUDNN_ATTENTION") == 1


@pytest.mark.parametrize("backend", ["auto", "liger"])
def test_the_log_names_the_head_that_runs(tmp_path, caplog, backend):
    assert make_trainer(tmp_path, model=with_lora(tiny_model()), entropy_backend=backend).entropy_backend == "liger"
    assert "Entropy back end: one pass in chunked torch." in caplog.messages
