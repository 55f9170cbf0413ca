"""The commands on a CUDA GPU, with its defaults. The other tests of this folder keep to the CPU."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import TOKENIZER, flags, tiny_model
from trl_zvp.cli import main
from trl_zvp.store.files import COMPARISON

pytestmark = pytest.mark.gpu
LORA = {"use_peft": True, "lora_target_modules": "all-linear", "lora_dropout": 0.05, "dtype": "bfloat16"}
WEIGHTS = {"all": {}, "lora": LORA, "qlora": LORA | {"load_in_4bit": True}}


@pytest.fixture
def recipe(tmp_path, problem_file):
    model = tmp_path / "model"
    tiny_model(hidden_size=128, head_dim=32, intermediate_size=256, initializer_range=0.05).save_pretrained(model)
    TOKENIZER.save_pretrained(model)

    def recipe(folder, **changes):
        usual = {"use_cpu": False, "bf16": True, "optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 4}
        usual |= {"max_completion_length": 24, "reward_funcs": "tests.support:even_first_token"}
        return flags(tmp_path / folder, model, problem_file, **usual | changes)

    return recipe


@pytest.mark.parametrize("weights", WEIGHTS)
def test_from_check_to_a_scored_model(tmp_path, recipe, problem_file, capfd, weights):
    if weights == "qlora":
        pytest.importorskip("bitsandbytes")
    own = WEIGHTS[weights] | {"save_strategy": "steps", "save_steps": 2}
    assert main(["check", *recipe("run", **own)]) == 0
    assert main(["probe", *recipe("run", **own)]) == 0
    assert main(["train", *recipe("run", **own)]) == 0
    assert main(["train", *recipe("halves", **own, max_steps=2)]) == 0
    assert main(["train", *recipe("halves", **own)]) == 0
    whole, resumed = (load_file(next((tmp_path / name).glob("*model.safetensors"))) for name in ("run", "halves"))
    torch.testing.assert_close(resumed, whole, atol=1e-3, rtol=0)
    assert main(["eval", "--model_name_or_path", str(tmp_path / "run"), "--benchmarks", problem_file]) == 0
    if weights != "all":
        assert main(["export", str(tmp_path / "run"), "--output_dir", str(tmp_path / "merged")]) == 0
    output = "".join(capfd.readouterr())
    assert "tuned path is off" not in output


def test_compare_shares_the_gpu_among_workers(tmp_path, recipe):
    held_out = tmp_path / "held_out.csv"
    held_out.write_text("problem,answer\n" + "".join(f"What is {a}+2?,{a + 2}\n" for a in range(8)))
    options = ["--seeds", "1", "--workers", "2", "--benchmarks", str(held_out)]
    assert main(["compare", *recipe("compare", **LORA, max_steps=20), *options]) == 0
    comparison = COMPARISON.read(tmp_path / "compare")
    assert all(method["scores"]["0"] > comparison["start"] for method in comparison["methods"].values())
