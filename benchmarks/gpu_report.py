"""In under ten minutes and with no network: time a step beside GRPOTrainer's, run the GPU tests, and write one page.

Each part runs in a process of its own, so one that fails, hangs or runs out of memory costs only its own row.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS, SECONDS_A_PART = 570, 120  # the tests get what the other parts leave
# name: the trainer, and the updates that a rollout batch serves
STEPS = {"GRPOTrainer": ("GRPO", 1), "ZVPTrainer": ("ZVP", 1), "ZVPTrainer, sampling for four updates": ("ZVP", 4)}
MEDIANS = {"cuda": 128, "cpu": 4}  # tokens in a response
TESTS = ["-m", "pytest", "-m", "gpu", "-v", "-rfE", "--tb=no", "--color=no", "--continue-on-collection-errors"]
# The other files import packages that a bare image lacks. The trainers and the heads go before the slow commands.
_FILES = sorted(ROOT.glob("tests/**/test_*.py"), reverse=True)
TESTS += [str(file) for file in _FILES if "mark.gpu" in file.read_text("utf-8")]


class Outcome(NamedTuple):
    output: str
    failure: str | None


def run(arguments: list[str], seconds: float) -> Outcome:
    """Python with these arguments. After `seconds` it is ended, with every process that it started."""
    settings = {"HF_HUB_OFFLINE": "1", "TRL_EXPERIMENTAL_SILENCE": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "250"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command, env = [sys.executable, *arguments], os.environ | settings
        with subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=env, start_new_session=True) as child:
            try:
                code: int | None = child.wait(seconds)
            except subprocess.TimeoutExpired:
                code = None
            finally:
                if child.returncode is None:
                    os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    if code is None:
        return Outcome(output, f"it was stopped after {seconds:.0f} s")
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", output, re.MULTILINE) or [f"it ended with status {code}"]
    return Outcome(output, errors[-1][:250] if code else None)


def run_part(name: str, device: str, seconds: float) -> dict | str:
    """What `measure` gives in another process, or why it gave nothing."""
    print(f"Measuring: {name}", flush=True)
    output, failure = run(["-m", "benchmarks.gpu_report", "--device", device, "--part", name], seconds)
    return failure or json.loads(re.findall(r"^RESULT (.*)", output, re.MULTILINE)[-1])


def measure(name: str, device: str) -> dict:
    import torch

    if name == "machine":
        if device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("torch finds no CUDA device. `make gpu-report DEVICE=cpu` rehearses the report.")
        packages = [f"{each} {version(each)}" for each in ("torch", "transformers", "trl", "peft", "liger-kernel")]
        card = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on a CPU"
        return {"description": f"{card}, with {', '.join(packages)}."}

    from benchmarks import step
    from benchmarks.workload import QWEN3_1_7B, TINY_QWEN3, Work

    method, updates = STEPS[name]
    work = Work(device, MEDIANS[device], QWEN3_1_7B if device == "cuda" else TINY_QWEN3, sampled=True, updates=updates)
    return step.measure(work, method, {"per_device_train_batch_size": 4, "activation_checkpointing": True})._asdict()


def step_table(costs: dict[str, dict | str]) -> list[str]:
    stock = costs["GRPOTrainer"]
    lines = [
        "| trainer | sampling, s | update, s | step, s | over GRPOTrainer's | sampling, MiB | update, MiB | path |"
    ]
    lines.append("| --- " * 8 + "|")
    for name, cost in costs.items():
        if isinstance(cost, str):
            cells = [*[""] * 6, "failed: " + cost.replace("|", "/")]
        else:
            cells = [f"{cost[part]:.2f}" for part in ("sampling", "update", "step")]
            cells.append("" if isinstance(stock, str) else f"{cost['step'] / stock['step']:.2f}")
            cells += [f"{cost['sampling_memory']:,.0f}", f"{cost['update_memory']:,.0f}", cost["path"]]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return lines


def summary_of_tests(outcome: Outcome) -> list[str]:
    """From pytest's line for each test, which a run that was stopped has too."""
    results = dict(re.findall(r"^(tests/\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED)\b", outcome.output, re.MULTILINE))
    counts = [f"{count} {result.lower()}" for result, count in sorted(Counter(results.values()).items())]
    lines = [f"`pytest -m gpu`: {', '.join(counts) or 'no test ran'}."]
    if outcome.failure:
        lines[0] += f" It failed: {outcome.failure}."
    failures = re.findall(r"^(?:FAILED|ERROR) (tests/.*)", outcome.output, re.MULTILINE)
    failures = failures or [test for test, result in results.items() if result in ("FAILED", "ERROR")]
    return lines + [f"- `{failure}`" for failure in failures[:20]]


def report(device: str, path: Path) -> bool:
    """Whether every part worked. The page is written anew after each."""
    deadline = time.monotonic() + SECONDS
    machine = run_part("machine", device, SECONDS_A_PART / 2)
    if isinstance(machine, str):
        sys.exit(f"The report can't start: {machine}")
    shape = "Qwen3-1.7B's shape" if device == "cuda" else "a tiny shape"
    page = [
        "# GPU report",
        "",
        machine["description"],
        "",
        f"LoRA on random weights of {shape}, in micro-batches of 4 with activation checkpointing. A step has 4 prompts",
        f"of 128 tokens and 8 responses to each, of median {MEDIANS[device]} tokens and at most four times that.",
        "The times are for one step, from one rollout batch after a warm-up. The memory is each part's peak.",
        "",
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    costs = {}
    for name in STEPS:
        costs[name] = run_part(name, device, SECONDS_A_PART)
        path.write_text("\n".join([*page, *step_table(costs), ""]))
    print("Running the GPU tests", flush=True)
    tests = run(TESTS, deadline - time.monotonic())
    path.write_text("\n".join([*page, *step_table(costs), "", *summary_of_tests(tests), ""]))
    print(f"\n{path.read_text()}\nThis is in {path}.")
    return not tests.failure and not any(isinstance(cost, str) for cost in costs.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--device", choices=list(MEDIANS), default="cuda", help="cpu rehearses it on a tiny shape")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-report.md"))
    parser.add_argument("--part", choices=["machine", *STEPS], help="measure only this, and print it as JSON")
    options = parser.parse_args()
    if options.part:
        print(f"\nRESULT {json.dumps(measure(options.part, options.device))}")
    elif not report(options.device, options.output):
        sys.exit(1)
