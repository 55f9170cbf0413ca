"""Count the work of the shipped recipes beside GRPOTrainer's: FLOPs, decoding steps, memory and device syncs."""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from benchmarks import decoding, flops, syncs
from benchmarks.decoding import Decoding
from benchmarks.flops import Count, Setup, Shape
from benchmarks.measure import print_row
from benchmarks.memory import GIB, Memory
from trl_zvp import ZVPConfig, ZVPTrainer
from trl_zvp.generation.cache import CacheBudget
from trl_zvp.heads.micro_batches import ResponseSize
from trl_zvp.recipe_file import read_config

CONFIGS = Path(__file__).parents[1] / "configs"
SHAPES = {
    "Qwen/Qwen3-1.7B-Base": Shape(layers=28, hidden=2048, intermediate=6144, heads=16, key_heads=8),
    "Qwen/Qwen3-4B-Base": Shape(layers=36, hidden=2560, intermediate=9728, heads=32, key_heads=8),
    "Qwen/Qwen3-8B-Base": Shape(layers=36, hidden=4096, intermediate=12288, heads=32, key_heads=8, tied=False),
}
# recipe: the GiB that torch finds on its card
CARDS = {"lora_16gb": 15, "qlora_16gb": 15, "lora_24gb": 22, "lora_80gb": 79}
# recipe: the numbers of processes to count it on
RECIPES = dict.fromkeys(CARDS, (1,)) | dict.fromkeys(["paper/qwen3_1.7b_math", "paper/qwen3_8b_dapo"], (1, 8))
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


def memory_of(recipe: str) -> Memory:
    values = settings_of(recipe)
    share = values["vllm_gpu_memory_utilization"] if values.get("use_vllm") else 0.0
    return Memory(setup_of(recipe), CARDS[recipe] * GIB, values.get("load_in_4bit", False), share)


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
            cells = [f"{(c.old + c.loss) / (best.old + best.loss):.2f} ({c.loss / best.loss:.2f})" for c in counts]
            updates = sum(map(len, flops.draw(setup, 0))) // setup.per_update
            print_row(recipe, processes, f"{(best.old + best.loss) / updates / 1e15:.3g}", *cells)


def decoding_of(recipe: str, setup: Setup) -> Decoding:
    """In all of the drawn rollout batches, within the cache of the recipe's card."""
    memory = memory_of(recipe)
    batches = flops.draw(setup, 0)
    if memory.vllm_share:
        capacity = int(memory.for_sampling) // setup.shape.cache_per_token
        counts = [decoding.with_vllm(rows, capacity) for rows in batches]
    else:
        budget = CacheBudget.of(setup.shape.config(), itemsize=2, free=int(memory.for_sampling))
        counts = [decoding.with_generate(rows, setup.limit, budget) for rows in batches]
    return Decoding(*map(sum, zip(*counts, strict=True)))


def print_decoding(recipes: list[str]) -> None:
    print("\nDecoding steps for each response, when a rollout batch serves one update and as the recipe samples.")
    print("What that costs: tokens read again over those sampled, and the old log-probabilities over the update.\n")
    titles = ("one update", "the recipe", "ratio", "rows in a step", "read again", "old log-probabilities")
    print_row("recipe", *titles, header=True)
    for recipe in recipes:
        if recipe in CARDS:
            setup = setup_of(recipe)
            narrow, wide = decoding_of(recipe, replace(setup, per_rollout=setup.per_update)), decoding_of(recipe, setup)
            lengths = [row.response for rows in flops.draw(setup, 0) for row in rows]
            count = total(flops.ours, setup)
            print_row(
                recipe,
                f"{narrow.steps / len(lengths):.1f}",
                f"{wide.steps / len(lengths):.1f}",
                f"{wide.steps / narrow.steps:.2f}",
                f"{sum(lengths) / wide.steps:.0f}",
                f"{wide.read_again / sum(lengths):.2f}",
                f"{count.old / count.loss:.2f}",
            )


def print_memory(recipes: list[str]) -> None:
    print("\nEstimated GiB. The update's is for the longest rows.\n")
    print_row("recipe", "card", "weights and optimiser", "update", "vLLM", "peak", "for sampling", header=True)
    for recipe in recipes:
        if recipe in CARDS:
            m = memory_of(recipe)
            sizes = (m.card, m.held, m.update, m.vllm, m.held + m.update + m.vllm, m.for_sampling)
            print_row(recipe, *(f"{size / GIB:.1f}" for size in sizes))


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


TABLES = {"flops": print_flops, "decoding": print_decoding, "memory": print_memory, "syncs": print_syncs}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.work", description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the tiny trainers' alarms would land inside a table
    for table in options.tables:
        TABLES[table](options.recipes)
