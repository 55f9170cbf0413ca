"""`tune` from a bad learning rate, against a full grid of rates: `python -m benchmarks.tuning --task maze`.

The grid trains each of seven rates, half a power of ten apart. `tune` gets half of the time that the grid took. It
starts from a hundredth of the grid's best rate, and from ten times that rate. All are scored on the same problems.
"""

import argparse
import functools
import random
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import Qwen3Config, Qwen3ForCausalLM

from benchmarks.characters import character_tokenizer
from benchmarks.study import maze, starts
from benchmarks.study.plan import Sizes
from trl_zvp import ZVPConfig, ZVPTrainer, compare, tune
from trl_zvp.commands.compare.factory import REPORTING, halves

RATES = [1e-5, 3.2e-5, 1e-4, 3.2e-4, 1e-3, 3.2e-3, 1e-2]


def digits(split: str, size: int) -> Dataset:
    """Eight digits to sort. Their value decides the split."""
    rng, rest = random.Random(split), ("supervised", "train", "test").index(split)
    return Dataset.from_dict({"prompt": [f"{3 * rng.randrange(10**8 // 3) + rest:08d}=" for _ in range(size)]})


def sorted_correct(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [float(text == "".join(sorted(prompt[:-1]))) for prompt, text in zip(prompts, completions, strict=True)]


def teach_sorting(folder: Path, steps: int = 200) -> None:
    """Too briefly for the model to do it well."""
    torch.manual_seed(0)
    tokenizer, prompts = character_tokenizer("0123456789="), digits("supervised", 32 * steps)["prompt"][:]
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    model = Qwen3ForCausalLM(Qwen3Config(**shape, pad_token_id=0, eos_token_id=1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(steps):
        texts = [f"{prompt}{''.join(sorted(prompt[:-1]))}<eos>" for prompt in prompts[32 * step : 32 * (step + 1)]]
        ids = tokenizer(texts, return_tensors="pt")["input_ids"]
        model(ids, labels=ids.masked_fill(torch.arange(ids.size(1)) < 9, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def build(task: str, model: Path, rate: float, only_reported: bool, **settings: Any) -> ZVPTrainer:
    args = {"use_cpu": True, "num_generations": 8, "per_device_train_batch_size": 32, "steps_per_generation": 4}
    args |= {"max_completion_length": maze.MAX_TOKENS if task == "maze" else 10, "per_device_eval_batch_size": 512}
    args |= {"activation_checkpointing": False, "dataloader_pin_memory": False, "bf16": False, "max_steps": 200}
    data, reward = (maze.dataset, maze.correct) if task == "maze" else (digits, sorted_correct)
    held_out = halves(task, data("test", 512))[REPORTING] if only_reported else data("test", 512)
    config: dict[str, Any] = args | {"learning_rate": rate, "save_strategy": "no"} | settings
    return ZVPTrainer(str(model), reward, ZVPConfig(**config), data("train", 1024), held_out)


def measure(task: str, run_seconds: float, folder: Path) -> None:
    model = folder / "model"
    if not model.is_dir():
        starts.pretrain(maze, Sizes().supervised_steps["maze"], model) if task == "maze" else teach_sorting(model)
    methods = {f"{rate:g}": {"method": "grpo", "learning_rate": rate} for rate in RATES}
    trainers, began = functools.partial(build, task, model), time.monotonic()
    grid = compare(
        functools.partial(trainers, 1.0, True),
        methods,
        1,
        folder / "grid",
        budget="seconds",
        budget_size=run_seconds,
    )
    scores = {float(rate): method["scores"].get("0", 0.0) for rate, method in grid["methods"].items()}
    clock = folder / "grid_seconds.txt"  # a second call finds the grid done
    if not clock.exists():
        clock.write_text(str(time.monotonic() - began))
    best, seconds = max(scores, key=scores.__getitem__), float(clock.read_text())
    hours = seconds / 2 / 3600
    lines = [f"| {task} | grid | {best:g} | {grid['start']:.1%} | {scores[best]:.1%} | {seconds:.0f} |"]
    for factor in (0.01, 10):
        result = tune(
            functools.partial(trainers, best * factor, False), ["grpo"], hours=hours, output_dir=folder / f"{factor:g}"
        )
        rate, gain = result["settings"]["learning_rate"], result["gain"]
        cells = [f"tune from {best * factor:.2g}", f"{rate:g}", f"{gain['before']:.1%}", f"{gain['after']:.1%}"]
        lines.append(f"| {task} | {' | '.join(cells)} | {result['seconds']:.0f} |")
    print("| task | run | rate | start | end | seconds |", "| --- " * 6 + "|", *lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=("maze", "sorting"), default="maze")
    parser.add_argument("--seconds", type=float, default=97.2, help="of updates, for each run of the grid")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/tuning"))
    options = parser.parse_args()
    measure(options.task, options.seconds, options.output_dir / options.task)
