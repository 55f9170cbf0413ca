"""Every file in configs/."""

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from datasets import Dataset

from tests.support import ROOT, TOKENIZER, even_first_token, flags, tiny_model
from trl_zvp import ZVPTrainer
from trl_zvp.commands.train import train
from trl_zvp.recipe import parse_recipe
from trl_zvp.store.files import RUN, read_json

CONFIGS = ROOT / "configs"
RECIPES = sorted(str(p.relative_to(CONFIGS)) for p in CONFIGS.rglob("*.yaml") if p.parent.name != "accelerate")
ON_A_CPU = ["--use_cpu", "--bf16", "false", "--use_vllm", "false"]


def parse(name, *more):
    return parse_recipe(["--config", str(CONFIGS / name), *ON_A_CPU, *more])


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_for_a_step(tmp_path, model_dir, problem_file, name):
    small = {"generation_batch_size": 16, "gradient_accumulation_steps": 1, "warmup_steps": 0}
    given = flags(tmp_path, model_dir, problem_file, reward_funcs="tests.support.even_first_token", **small)
    train(["--config", str(CONFIGS / name), *ON_A_CPU, *given])
    task, _, model = parse(name)
    assert RUN.read(tmp_path)["method"] == task.method
    assert (
        next(log for log in read_json(tmp_path / "trainer_state.json")["log_history"] if "loss" in log)["grad_norm"] > 0
    )
    assert (tmp_path / ("adapter_model.safetensors" if model.use_peft else "model.safetensors")).exists()


def test_only_the_papers_configs_take_the_papers_formula():
    for name in RECIPES:
        args = parse(name).args
        assert (args.zvp_entropy_peak, args.zvp_collapse_guard) == ("response" if "/" in name else "running", False)


@pytest.mark.parametrize(
    ("name", "problems", "updates", "rollouts"),
    [("qwen3_1.7b_math", 7500, 672, 172_032), ("qwen3_8b_dapo", 17_398, 1056, 540_672)],
)
def test_the_papers_totals(tmp_path, name, problems, updates, rollouts):
    args = parse(f"paper/{name}.yaml", "--output_dir", str(tmp_path)).args
    data = Dataset.from_dict({"prompt": ["?"] * problems})
    trainer = ZVPTrainer(tiny_model(), even_first_token, args, data, processing_class=TOKENIZER)
    batches = len(trainer.get_train_dataloader()) * args.num_train_epochs
    assert batches / args.gradient_accumulation_steps == updates
    assert batches * args.per_device_train_batch_size == rollouts
    assert args.generation_batch_size == 512 * args.num_generations
    for method in ("ds", "greso"):
        budgeted = parse(f"paper/baselines/{name.split('_')[1]}_{method}_r.yaml").args
        expected = (827_392, 1616) if (name, method) == ("qwen3_8b_dapo", "ds") else (rollouts, updates)
        assert (budgeted.max_rollouts, budgeted.max_steps) == expected


def test_no_two_share_an_output_dir():
    assert len({parse(name).args.output_dir for name in RECIPES}) == len(RECIPES)


@pytest.mark.parametrize(
    ("name", "kind"), [("ddp", "MULTI_GPU"), ("fsdp2", "FSDP"), ("zero2", "DEEPSPEED"), ("zero3", "DEEPSPEED")]
)
def test_accelerate_reads_the_launch_files(name, kind):
    assert load_config_from_file(str(CONFIGS / "accelerate" / f"{name}.yaml")).distributed_type == kind
