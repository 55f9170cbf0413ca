"""`trl-zvp demo`: a few minutes of real training that needs no data set and no GPU."""

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from trl_zvp.config import ZVPConfig
from trl_zvp.data.arithmetic import arithmetic_problems, last_number_reward
from trl_zvp.errors import require_count
from trl_zvp.store.files import COMMAND
from trl_zvp.store.folders import owning, require_absent
from trl_zvp.store.saved_models import MODEL_FILES, require_model
from trl_zvp.store.setup import read_setup
from trl_zvp.trainers.presets import ZVPTrainer

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class DemoResult(NamedTuple):
    """Held-out Acc@8 before and after, and the mean share of a batch's tokens that GRPO would have wasted."""

    before: float
    after: float
    wasted: float


def run_demo(
    output_dir: str = "runs/demo",
    *,
    seed: int = 0,
    max_steps: int = 16,
    held_out: int = 48,
    model_name_or_path: str = DEMO_MODEL,
) -> DemoResult:
    """Train all weights on two-number sums, print what happens, and save the model in `output_dir`."""
    require_count("max_steps", max_steps)
    folder = Path(output_dir)
    with owning(folder):
        rewards = [code["name"] for code in read_setup(output_dir).get("task", {}).get("code", [])]
        if COMMAND.exists(folder) or rewards != [last_number_reward.__name__]:  # an earlier demo may be replaced
            require_absent(folder, MODEL_FILES)
        return _demo(output_dir, seed, max_steps, held_out, model_name_or_path)


def _demo(output_dir: str, seed: int, max_steps: int, held_out: int, model_name_or_path: str) -> DemoResult:
    require_model(model_name_or_path)
    train, test = arithmetic_problems(seed, held_out)
    args = ZVPConfig(
        output_dir=output_dir,
        seed=seed,
        max_steps=max_steps,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        num_generations=8,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=64,
        max_completion_length=12,
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        logging_steps=1,
        save_strategy="no",
    )
    print(f"Training {model_name_or_path} with RL-ZVP on problems such as {train[0]['prompt']!r}.")
    trainer = ZVPTrainer(model_name_or_path, last_number_reward, args, train, test)

    print(f"Sampling 8 answers to each of {held_out} held-out problems...", flush=True)
    start = trainer.evaluate()
    before = start["eval_acc@8"]
    print(
        f"Held-out accuracy before: {before:.1%} ({1 - start['eval_groups/frac_mixed']:.0%} of groups tie)", flush=True
    )
    trainer.train()
    print("Sampling the held-out problems again...", flush=True)
    after = trainer.evaluate()["eval_acc@8"]
    trainer.save_model()
    wasted = fmean(log["groups/frac_wasted_tokens"] for log in trainer.state.log_history if "loss" in log)
    print(
        f"Held-out accuracy after:  {after:.1%} (before: {before:.1%})\n"
        f"GRPO would have wasted {wasted:.0%} of each batch's tokens, on average: their groups tied.\n"
        f"The model is saved in {output_dir}. This shows that training works; it is no comparison with GRPO.\n"
        "Next: trl-zvp init --model_name_or_path MODEL --dataset_name YOUR_PROBLEMS --output recipe.yaml"
    )
    return DemoResult(before, after, wasted)
