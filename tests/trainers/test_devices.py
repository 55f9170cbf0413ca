"""bf16 on each device. `pytest -m gpu` runs the CUDA cases; they need no download."""

import pytest

from tests.heads.test_packing import with_lora
from tests.reference import reference_change
from tests.support import Script, make_trainer, relative_error, step_logs, tiny_model, weight_change
from trl_zvp import InputError

pytestmark = [
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
    pytest.mark.parametrize("backend", ["auto", "liger", "trl"]),
]


def wide_model():
    """Sizes that tensor-core kernels accept."""
    return tiny_model(hidden_size=128, head_dim=32, vocab_size=1024, initializer_range=0.05)


def trainer_on(device, backend, *arguments, **changes):
    try:
        return make_trainer(
            *arguments, model=wide_model(), use_cpu=device == "cpu", bf16=True, entropy_backend=backend, **changes
        )
    except InputError as error:
        if (device, backend) == ("cuda", "liger") and "cutedsl" in str(error):
            pytest.skip(str(error))
        raise


@pytest.mark.parametrize("shaping", ["asymmetric", "symmetric"])
def test_a_step_matches_the_reference(tmp_path, device, backend, shaping):
    script, changes = Script(lengths=(8, 30)), {"zvp_shaping": shaping, "zvp_alpha": 1.0, "temperature": 0.3}
    trainer = trainer_on(device, backend, tmp_path, script, **changes)
    assert trainer.model.device.type == device
    expected = reference_change(wide_model(), script.groups.values(), changes)
    assert (
        relative_error(reference_change(wide_model(), script.groups.values(), changes | {"zvp_alpha": 0}), expected)
        > 0.3
    )
    assert relative_error(weight_change(trainer), expected) < 0.05


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_lora_step_matches_the_reference(tmp_path, device, backend, precision):
    script, model = Script(lengths=(8, 30)), with_lora(wide_model())
    expected = reference_change(model, script.groups.values(), {"temperature": 0.7})
    changes = {"use_cpu": device == "cpu", precision: True, "entropy_backend": backend, "temperature": 0.7}
    trainer = make_trainer(tmp_path, script, model=model, **changes)
    assert trainer.path.packed and trainer.entropy_backend == backend.replace("auto", "liger")
    assert relative_error(weight_change(trainer), expected) < 0.05


def test_a_short_run_learns(tmp_path, device, backend):
    def starts_low(completion_ids, **_):
        return [float(ids[0] < 200) for ids in completion_ids]

    changes = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 20, "max_completion_length": 1}
    changes |= {"num_generations": 8, "per_device_train_batch_size": 64}
    trainer = trainer_on(device, backend, tmp_path, extra={"reward_funcs": starts_low}, **changes)
    trainer.train()
    rewards = [log["reward"] for log in step_logs(trainer)]
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.25
