"""A training step of stock GRPOTrainer and of ZVPTrainer, in turns, on the same work."""

import argparse
import os
import tempfile
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.measure import apart, clock, peak_mib, print_row, reset_peak, spread
from benchmarks.workload import GROUP, QWEN3_1_7B, Work, make_trainer
from trl_zvp import ZVPConfig, ZVPTrainer

TRAINERS = {"GRPO": (GRPOTrainer, GRPOConfig), "ZVP": (ZVPTrainer, ZVPConfig)}
PARTS = ["rival", "short", "long", "growth"]


class Cost(NamedTuple):
    """Seconds for one step, and the process's MiB. The update is all of a step but its sampling."""

    step: float
    sampling: float
    update: float
    idle_memory: float
    sampling_memory: float
    update_memory: float
    path: str

    @property
    def memory(self) -> float:
        return max(self.sampling_memory, self.update_memory)


class _Stopwatch(TrainerCallback):
    """Watches the last rollout batch, from the start of its sampling to the end of its last update."""

    def __init__(self, trainer: GRPOTrainer, device: str) -> None:
        self._device, generate = device, trainer._generate

        def timed(prompts: list[object]) -> object:
            reset_peak(device)
            self.started = clock(device)
            responses = generate(prompts)
            self.sampled, self.sampling_memory = clock(device), peak_mib(device)
            reset_peak(device)
            return responses

        trainer._generate = timed

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ended, self.update_memory = clock(self._device), peak_mib(self._device)


def measure(work: Work, method: str, settings: dict[str, Any]) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(work, *TRAINERS[method], scratch, **{"activation_checkpointing": False} | settings)
        trainer.add_callback(watch := _Stopwatch(trainer, work.device))
        idle = peak_mib(work.device)
        trainer.train()
    sampling, update = (watch.sampled - watch.started) / work.updates, (watch.ended - watch.sampled) / work.updates
    path = "trl, padded"
    if method == "ZVP":
        path = f"{trainer.entropy_backend}, {'packed' if trainer.path.packed else 'padded'}"
    return Cost(sampling + update, sampling, update, idle, watch.sampling_memory, watch.update_memory, path)


def search(work: Work) -> None:
    """The LoRA update under the settings that decide its speed."""
    print_row("trainer", "micro-batch", "checkpointing", "update, s", "MiB before training", "peak MiB", header=True)
    for size, checkpointing in [(1, False), (2, False), (4, False), (GROUP, False), (GROUP, True)]:
        settings = {"per_device_train_batch_size": size, "activation_checkpointing": checkpointing}
        for method in TRAINERS:
            cost = apart(work.device, measure, work, method, settings)
            memory = f"{cost.idle_memory:,.0f}", f"{cost.memory:,.0f}"
            print_row(method, size, "on" if checkpointing else "off", f"{cost.update:.1f}", *memory)


def compare(work: Work, repeats: int, rival: dict[str, Any]) -> None:
    """The update on scripted responses, and the whole step on sampled ones."""
    print(f"\n{work.device}, {work.prompts} prompts, responses of median {work.median}\n")
    titles = ("GRPO, s", "ZVP, s", "time ratio", "GRPO, MiB", "ZVP, MiB", "memory ratio")
    print_row("weights", "part", *titles, header=True)
    for lora in (True, False):
        for part in ("update", "step"):
            case = replace(work, lora=lora, sampled=part == "step")
            pairs = [
                (apart(work.device, measure, case, "GRPO", rival), apart(work.device, measure, case, "ZVP", {}))
                for _ in range(repeats if lora and part == "update" else 1)
            ]
            cells = []
            for name, form in ((part, ".1f"), ("memory", ",.0f")):
                cells += [
                    format(median(getattr(cost, name) for cost in costs), form) for costs in zip(*pairs, strict=True)
                ]
                cells.append(spread([getattr(ours, name) / getattr(theirs, name) for theirs, ours in pairs]))
            print_row("LoRA" if lora else "all", part, *cells)


def growth(work: Work) -> None:
    """Ten times the tokens in a step, as ten times the prompts and as ten times the length."""
    works = {"prompts": replace(work, prompts=10 * work.prompts), "length": replace(work, median=10 * work.median)}
    base = apart(work.device, measure, work, "ZVP", {})
    print_row("ten times the", "update time", "peak memory", header=True)
    for name, larger in works.items():
        cost = apart(work.device, measure, larger, "ZVP", {})
        print_row(name, f"{cost.update / base.update:.1f}", f"{cost.memory / base.memory:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", help="a file of GSM8K for the CPU's work (default: from the Hub)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs for the LoRA update on short responses")
    parser.add_argument("--rival_micro_batch", type=int, help="the fastest in the part `rival` (CPU: 1; GPU: 8)")
    options = parser.parse_args()
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    short = Work("cpu", 50, data=options.data) if options.device == "cpu" else Work("cuda", 256, QWEN3_1_7B)
    best = {"per_device_train_batch_size": options.rival_micro_batch or (1 if options.device == "cpu" else GROUP)}
    actions = {
        "rival": lambda: search(short),
        "short": lambda: compare(short, options.repeats, best),
        "long": lambda: compare(replace(short, median=3 * short.median), 1, best),
        "growth": lambda: growth(replace(short, median=short.median // 2, prompts=1)),
    }
    for chosen in options.parts:
        actions[chosen]()
