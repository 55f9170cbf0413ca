"""Count the work of the shipped recipes beside GRPOTrainer's: FLOPs, decoding steps and device syncs. Not times."""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from benchmarks import flops, syncs
from benchmarks.flops import Count, Setup, Shape
from benchmarks.measure import print_row
from trl_zvp import ZVPConfig, ZVPTrainer
from trl_zvp.heads.micro_batches import ResponseSize
from trl_zvp.recipe import read_config

CONFIGS = Path(__file__).parents[1] / "configs"
SHAPES = {
    "Qwen/Qwen3-1.7B-Base": Shape(layers=28, hidden=2048, intermediate=6144, heads=16, key_heads=8),
    "Qwen/Qwen3-4B-Base": Shape(layers=36, hidden=2560, intermediate=9728, heads=32, key_heads=8),
    "Qwen/Qwen3-8B-Base": Shape(layers=36, hidden=4096, intermediate=12288, heads=32, key_heads=8),
}
# recipe: the numbers of processes to count it on
RECIPES = dict.fromkeys(["lora_16gb", "qlora_16gb", "lora_24gb", "lora_80gb"], (1,)) | dict.fromkeys(
    ["paper/qwen3_1.7b_math", "paper/qwen3_8b_dapo"], (1, 8)
)
# name: the rule, and the share of groups that it skips
WORKLOADS = {"zvp": ("zvp", 0.0), "grpo, 40% tied": ("grpo", 0.4), "grpo, 75% tied": ("grpo", 0.75)}


def settings_of(recipe: str) -> dict[str, Any]:
    return read_config(CONFIGS / f"{recipe}.yaml")


def setup_of(recipe: str, processes: int = 1) -> Setup:
    """The recipes are written for one process. On more, an update keeps its number of responses."""
    values = settings_of(recipe)
    size = values["per_device_train_batch_size"]
    per_update = size * values["gradient_accumulation_steps"]
    return Setup(
        SHAPES[values["model_name_or_path"]],
        values["lora_r"] if values.get("use_peft") else 0,
        values["num_generations"],
        size,
        per_update,
        values.get("generation_batch_size", per_update),
        values["max_completion_length"],
        processes,
    )


def total(count: Callable[[Setup, list[ResponseSize]], Count], setup: Setup, skipped: float = 0.0) -> Count:
    return Count(*map(sum, zip(*(count(setup, rows) for rows in flops.draw(setup, skipped)), strict=True)))


def print_flops(recipes: list[str]) -> None:
    print("\nFLOPs of an update on the slowest process, over GRPOTrainer's with its best micro-batch size.")
    print("In brackets: the same without the old log-probabilities on either side.\n")
    print_row("recipe", "processes", "GRPOTrainer, PFLOP", "with the recipe's micro-batches", *WORKLOADS, header=True)
    for recipe in recipes:
        for processes in RECIPES[recipe]:
            setup = setup_of(recipe, processes)
            sizes = [size for size in (1, 2, 4, 8, 16) if setup.per_update // processes % size == 0]
            rivals = {size: total(flops.stock, replace(setup, size=size)) for size in sizes}
            best = min(rivals.values(), key=lambda count: count.old + count.loss)
            counts = [rivals[setup.size], *(total(flops.ours, setup, share) for _, share in WORKLOADS.values())]
            cells = [
                f"{(c.old + c.loss) / (best.old + best.loss):.2f}" + f" ({c.loss / best.loss:.2f})" * setup.needs_old
                for c in counts
            ]
            updates = sum(map(len, flops.draw(setup, 0))) // setup.per_update
            print_row(recipe, processes, f"{(best.old + best.loss) / updates / 1e15:.3g}", *cells)


def print_decoding(recipes: list[str]) -> None:
    print("\nDecoding a rollout batch. The recipes with vLLM are left out, since both trainers make the same calls.\n")
    print_row("recipe", "steps, both trainers", "rows in a step, GRPOTrainer", "rows in a step, ours", header=True)
    for recipe in recipes:
        if not settings_of(recipe).get("use_vllm"):
            batches = flops.draw(setup_of(recipe), 0)
            steps, theirs, own = map(sum, zip(*map(flops.decoding, batches), strict=True))
            print_row(recipe, f"{steps / len(batches):.0f}", f"{theirs / steps:.1f}", f"{own / steps:.1f}")


def print_syncs(recipes: list[str]) -> None:
    print("\nDevice syncs of a process in an update, without sampling. One process trains a tiny model on one update's")
    print("share of the responses, at 1/32 of their lengths. Both trainers have the recipe's micro-batch size.\n")
    print_row("recipe", "responses", "GRPOTrainer", *WORKLOADS, header=True)
    for recipe in recipes:
        real = setup_of(recipe)
        share = real.per_update // RECIPES[recipe][-1]
        setup = replace(real, shape=syncs.TINY, per_update=share, per_rollout=share)

        def trainer(skipped: float, *classes: Any, setup: Setup = setup, **settings: Any) -> Any:
            (rows,) = flops.draw(setup, skipped, least=1)
            short = [row._replace(prompt=row.prompt // 32 + 1, response=row.response // 32 + 1) for row in rows]
            return syncs.tiny_trainer(setup, short, *classes, **settings)

        trainers = [trainer(0, GRPOTrainer, GRPOConfig)]
        trainers += [trainer(tied, ZVPTrainer, ZVPConfig, advantage_rule=rule) for rule, tied in WORKLOADS.values()]
        print_row(recipe, share, *(syncs.syncs_in(each, "training_step", each.train) for each in trainers))
    theirs, own = map(syncs.per_decoding_step, trainers[:2])
    print(f"\nDevice syncs in a decoding step without vLLM: {theirs:g} for GRPOTrainer, and {own:g} for ours.")


TABLES = {"flops": print_flops, "decoding": print_decoding, "syncs": print_syncs}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.work", description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the tiny trainers' alarms would land inside a table
    for table in options.tables:
        TABLES[table](options.recipes)
