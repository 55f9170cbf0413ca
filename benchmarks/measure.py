"""Time and peak memory, each measurement apart from the others. CPU memory is read from Linux's /proc."""

import gc
import multiprocessing
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def apart(device: str, function: Callable[..., T], *arguments: Any) -> T:
    """So that the peak memory is the call's own. A GPU's allocator counts it, and needs no fresh process."""
    if device != "cuda":
        return in_fresh_process(function, *arguments)
    gc.collect()
    torch.cuda.empty_cache()
    reset_peak(device)
    return function(*arguments)


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_mib(device: str) -> float:
    """The most resident memory on a CPU, or the most allocated on a GPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def reset_peak(device: str) -> float:
    """Start the peak anew, and return the memory in use."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return peak_mib(device)


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_row(*cells: object, header: bool = False) -> None:
    """A row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if header:
        print_row(*["---"] * len(cells))
