"""Accuracy at equal rollouts when a rollout batch serves one update, and when it serves four as in the recipes.

The tasks, their starting models and their sizes are the study's. It needs the `study` extra. The same command resumes.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean

import torch
from scipy.stats import ttest_rel
from transformers import PrinterCallback

from benchmarks.measure import print_row
from benchmarks.study import starts
from benchmarks.study.plan import GROUP, PROMPTS, SMALL_TASKS, Sizes
from trl_zvp import ZVPConfig, ZVPTrainer

# These were fixed before the first run. Each rate is GRPO's best in the study's search.
SEEDS = range(400, 405)
RATES = {"maze": 2e-4, "spelling": 3e-4}
WIDTHS = (1, 4)  # updates on a rollout batch
METRICS = ("acc@8", "pass@8")


def train_and_score(sizes: Sizes, name: str, start: Path, width: int, seed: int) -> dict[str, float]:
    """RL-ZVP with the clipping, the warm-up and the falling rate of `configs/lora_16gb.yaml`."""
    task = SMALL_TASKS[name]
    with tempfile.TemporaryDirectory() as scratch:
        args = ZVPConfig(
            scratch,
            seed=seed,
            zvp_entropy_peak="running",
            num_generations=GROUP,
            per_device_train_batch_size=PROMPTS * GROUP,
            generation_batch_size=width * PROMPTS * GROUP,
            max_completion_length=task.MAX_TOKENS,
            max_steps=sizes.updates,
            learning_rate=RATES[name],
            warmup_steps=10,
            epsilon_high=0.28,
            per_device_eval_batch_size=512,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = ZVPTrainer(str(start), task.correct, args, task.dataset("train", sizes.train_problems, seed))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        scores = trainer.evaluate(task.dataset("test", sizes.scored_problems))
    return {"rollouts": trainer.rollouts} | {metric: scores[f"eval_{metric}"] for metric in METRICS}


def compare(sizes: Sizes, name: str, seeds: range, folder: Path) -> None:
    """A row for each metric. Every finished run leaves its scores in `folder`."""
    start = folder / f"{name}-start"
    if not start.exists():
        starts.pretrain(SMALL_TASKS[name], sizes.supervised_steps[name], start)
    runs: dict[int, list[dict[str, float]]] = {width: [] for width in WIDTHS}
    for seed in seeds:
        for width in WIDTHS:
            result = folder / f"{name}-width{width}-seed{seed}.json"
            if not result.exists():
                result.write_text(json.dumps(train_and_score(sizes, name, start, width, seed)))
            runs[width].append(json.loads(result.read_text()))
    (rollouts,) = {run["rollouts"] for width in WIDTHS for run in runs[width]}
    for metric in METRICS:
        narrow, wide = ([100 * run[metric] for run in runs[width]] for width in WIDTHS)
        low, high = ttest_rel(wide, narrow).confidence_interval()
        difference = f"{mean(wide) - mean(narrow):+.1f} ({low:+.1f} to {high:+.1f})"
        print_row(name, f"{rollouts:,}", metric, f"{mean(narrow):.1f}%", f"{mean(wide):.1f}%", difference)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide_sampling", description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/wide-sampling"), help="for the models and the scores")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_row("task", "rollouts", "metric", "one update", "four updates", "difference, 95% interval", header=True)
    for each in SMALL_TASKS:
        compare(Sizes(), each, SEEDS, options.runs)
