"""Half precision on each device. `pytest -m gpu` runs the CUDA cases; they need no download."""

import pytest
import torch
from accelerate import Accelerator

from tests.heads.test_packing import with_lora
from tests.reference import reference_change
from tests.support import Script, make_trainer, relative_error, step_logs, tiny_model, weight_change
from trl_zvp import InputError

# On a CPU, "auto" and "liger" are the same head.
pytestmark = pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "auto"),
        ("cpu", "trl"),
        *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in ("auto", "liger", "trl")),
    ],
)


def wide_model():
    """Sizes that tensor-core kernels accept."""
    return tiny_model(hidden_size=128, head_dim=32, vocab_size=1024, initializer_range=0.05)


def trainer_on(device, backend, *arguments, model=None, precision="bf16", **changes):
    changes |= {"use_cpu": device == "cpu", precision: True, "entropy_backend": backend}
    try:
        return make_trainer(*arguments, model=model or wide_model(), **changes)
    except InputError as error:
        if (device, backend) == ("cuda", "liger") and "cutedsl" in str(error):
            pytest.skip(str(error))
        raise


def test_a_step_matches_the_reference(tmp_path, device, backend):
    script, changes = Script(lengths=(8, 30)), {"zvp_alpha": 1.0, "temperature": 0.3}
    trainer = trainer_on(device, backend, tmp_path, script, **changes)
    assert trainer.model.device.type == device
    expected = reference_change(wide_model(), script.groups.values(), changes)
    assert (
        relative_error(reference_change(wide_model(), script.groups.values(), changes | {"zvp_alpha": 0}), expected)
        > 0.3
    )
    assert relative_error(weight_change(trainer), expected) < 0.05


@pytest.fixture
def loss_scale(monkeypatch):
    """Sets the first scale of fp16 training. accelerate gives a CPU no autocast and no scaler, so they are put in."""
    start = Accelerator.__init__

    def set_scale(scale):
        def start_with_scaler(accelerator, *args, **kwargs):
            start(accelerator, *args, **kwargs)
            if accelerator.mixed_precision == "fp16":
                accelerator.native_amp = True
                accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, init_scale=scale)

        monkeypatch.setattr(Accelerator, "__init__", start_with_scaler)

    return set_scale


@pytest.mark.parametrize(
    ("precision", "lora", "dtype", "tolerance"),
    [("bf16", True, torch.bfloat16, 0.05), ("fp16", True, torch.float16, 0.01), ("fp16", False, torch.float16, 0.01)],
)
def test_a_step_under_autocast(tmp_path, device, backend, loss_scale, precision, lora, dtype, tolerance):
    loss_scale(1024.0)
    script, model, seen = Script(), with_lora(wide_model()) if lora else wide_model(), set()
    expected = reference_change(model, script.groups.values(), {"temperature": 0.7})
    trainer = trainer_on(device, backend, tmp_path, script, model=model, precision=precision, temperature=0.7)
    assert trainer.path.packed
    assert trainer.entropy_backend == backend.replace("auto", "trl" if device == "cuda" and not lora else "liger")
    layer = trainer.bare_model.model.layers[0].mlp.down_proj
    layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    assert relative_error(weight_change(trainer), expected) < tolerance
    assert seen == {dtype}


def test_an_overflow_in_fp16_skips_the_step_and_lowers_the_scale(tmp_path, device, backend, loss_scale):
    loss_scale(2.0**40)
    trainer = trainer_on(device, backend, tmp_path, Script(), model=with_lora(wide_model()), precision="fp16")
    assert not weight_change(trainer).any()
    assert trainer.accelerator.scaler.get_scale() == 2.0**39


def test_a_short_run_learns(tmp_path, device, backend):
    def starts_low(completion_ids, **_):
        return [float(ids[0] < 200) for ids in completion_ids]

    changes = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 12, "max_completion_length": 1}
    changes |= {"num_generations": 8, "per_device_train_batch_size": 64, "activation_checkpointing": False}
    trainer = trainer_on(device, backend, tmp_path, extra={"reward_funcs": starts_low}, **changes)
    trainer.train()
    rewards = [log["reward"] for log in step_logs(trainer)]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.25
