"""A training step of stock GRPOTrainer and of ZVPTrainer, in turns, each in a fresh process, on the same work."""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, PrinterCallback, Qwen3Config, TrainerCallback
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer

from benchmarks.characters import character_tokenizer
from benchmarks.measure import clock, in_fresh_process, peak_mib, print_row, spread
from trl_zvp import ZVPTrainer, load_problems, math_reward

QWEN3_1_7B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
PARTS = ("generation", "scoring", "update")


@dataclass(frozen=True)
class Work:
    """With a `shape`, weights and responses are random: generating 4,096 tokens would hide all else, and take long."""

    device: str
    tokens: int
    shape: dict[str, Any] | None = None
    data: str | None = None
    steps: int = 2  # after one that warms up


def _smollm2(work: Work) -> dict[str, Any]:
    options = {} if work.data else {"config_name": "main"}
    return {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "reward_funcs": math_reward,
        "train_dataset": load_problems(work.data or "openai/gsm8k", **options).select(range(work.steps + 1)),  # type: ignore[arg-type]
        "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    }


def _random_model(work: Work) -> dict[str, Any]:
    torch.manual_seed(0)
    config, tokenizer = Qwen3Config(**work.shape or {}), character_tokenizer()
    with torch.device(work.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        responses = torch.randint(3, len(tokenizer), (len(prompts), work.tokens)).tolist()
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": responses, "logprobs": None}

    def all_wrong(completions: list[str], **_: Any) -> list[float]:
        return [0.0] * len(completions)

    data = Dataset.from_dict({"prompt": ["?" * 128] * (work.steps + 1)})
    return {
        "model": model,
        "reward_funcs": all_wrong,
        "train_dataset": data,
        "processing_class": tokenizer,
        "rollout_func": rollout,
    }


class _Stopwatch(TrainerCallback):
    def __init__(self, trainer: GRPOTrainer, device: str) -> None:
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self._device = device
        for name in ("_generate", "_generate_and_score_completions"):
            setattr(trainer, name, self._timed(name, getattr(trainer, name)))

    def _timed(self, name: str, method: Any) -> Any:
        def timed(*arguments: Any) -> Any:
            self.seconds[name] -= clock(self._device)
            result = method(*arguments)
            self.seconds[name] += clock(self._device)
            return result

        return timed

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            self.seconds.clear()
        self.seconds["step"] -= clock(self._device)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds["step"] += clock(self._device)


def measure(work: Work, method: str) -> dict[str, Any]:
    """Seconds a step, in all and for each part, and the process's peak memory."""
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        args = GRPOConfig(
            scratch,
            use_cpu=work.device == "cpu",
            bf16=work.shape is not None,
            max_steps=work.steps + 1,
            num_generations=8,
            per_device_train_batch_size=8,
            max_completion_length=work.tokens,
            generation_kwargs={"min_new_tokens": work.tokens},
            shuffle_dataset=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer_class = {"GRPO": GRPOTrainer, "ZVP": ZVPTrainer}[method]
        trainer = trainer_class(args=args, **(_random_model if work.shape else _smollm2)(work))
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(watch := _Stopwatch(trainer, work.device))
        trainer.train()
    step, rollout, generation = (
        watch.seconds[name] / work.steps for name in ("step", "_generate_and_score_completions", "_generate")
    )
    parts = dict(zip(PARTS, (generation, rollout - generation, step - rollout), strict=True))
    return {"step": step, **parts, "memory": peak_mib(work.device), "head": getattr(trainer, "entropy_backend", "trl")}


def compare(work: Work, repeats: int) -> None:
    turns = [{method: in_fresh_process(measure, work, method) for method in ("GRPO", "ZVP")} for _ in range(repeats)]
    print(f"\n{work.device}, 8 responses of {work.tokens} tokens; median (range) of {repeats} pairs\n")
    print_row("trainer", "head", "step, s", *(f"{part}, s" for part in PARTS), "peak memory, MiB", header=True)
    for method, first in turns[0].items():
        seconds = [f"{median(turn[method][name] for turn in turns):.2f}" for name in ("step", *PARTS)]
        print_row(method, first["head"], *seconds, f"{median(turn[method]['memory'] for turn in turns):,.0f}")
    step, update, memory = (spread([t["ZVP"][n] / t["GRPO"][n] for t in turns]) for n in ("step", "update", "memory"))
    print_row("ZVP / GRPO", "", step, "", "", update, memory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", help="a file of GSM8K for the CPU's work (default: from the Hub)")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.device == "cpu":
        compare(Work("cpu", 48, data=options.data), options.repeats)
    else:
        for length in (1024, 4096):
            compare(Work("cuda", length, QWEN3_1_7B), options.repeats)
