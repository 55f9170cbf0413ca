"""Sampling without vLLM, with each saving that transformers, PEFT and this package offer."""

import argparse
import tempfile
from typing import Any

from transformers import CompileConfig

from benchmarks.measure import apart, clock, peak_mib, print_row
from benchmarks.step import TRAINERS
from benchmarks.workload import GROUP, QWEN3_1_7B, Work, make_trainer

MERGED = {"merge_adapter_for_sampling": True}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "GRPOTrainer": ("GRPO", {}),
    "ZVPTrainer": ("ZVP", {}),
    "merged adapter": ("ZVP", MERGED),
    "merged, static cache": ("ZVP", MERGED | {"cache_implementation": "static"}),
    "merged, static cache, compiled": ("ZVP", MERGED | {"cache_implementation": "static"}),
    "continuous batching": ("ZVP", {"use_transformers_continuous_batching": True}),
}


def measure(work: Work, name: str) -> tuple[float, float, list[list[int]]]:
    """Seconds for a rollout batch, the peak memory, and the samples."""
    method, settings = VARIANTS[name]
    if name == "continuous batching" and work.device == "cpu":  # its cache would take half of the machine's memory
        settings = settings | {"transformers_continuous_batching_config": {"num_blocks": 64, "max_batch_tokens": 256}}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(work, *TRAINERS[method], scratch, **settings)
    if "compiled" in name:  # TRL turns compilation off, and transformers leaves it off on a CPU
        trainer.generation_config.disable_compile, trainer.generation_config.compile_config = False, CompileConfig()
        trainer.generation_config.compile_config._compile_all_devices = True
    prompts = [prompt for prompt in trainer.train_dataset["prompt"][work.prompts :] for _ in range(GROUP)]
    for trainer.state.global_step in (0, 1):
        start = clock(work.device)
        samples = trainer._generate(prompts)[1]
    return clock(work.device) - start, peak_mib(work.device), samples


def compare(work: Work, names: list[str]) -> None:
    """Continuous batching ends its responses by itself, so compare its time with its number of tokens in mind."""
    print_row("sampler", "time over GRPOTrainer's", "peak memory, MiB", "tokens", "same samples", header=True)
    stock = apart(work.device, measure, work, "GRPOTrainer")
    for name in names:
        seconds, memory, samples = stock if name == "GRPOTrainer" else apart(work.device, measure, work, name)
        same = sum(a == b for a, b in zip(samples, stock[2], strict=True))
        print_row(
            name, f"{seconds / stock[0]:.2f}", f"{memory:,.0f}", sum(map(len, samples)), f"{same} of {len(samples)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", help="a file of GSM8K for the CPU's work (default: from the Hub)")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    if options.device == "cpu":
        compare(Work("cpu", 25, data=options.data, sampled=True), options.variants)
    else:
        compare(Work("cuda", 256, QWEN3_1_7B, sampled=True), options.variants)
