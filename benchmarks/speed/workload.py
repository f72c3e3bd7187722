"""The workload that every contestant runs, and how it is timed."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from anchorcomp.utils.device import get_default_device, select_dtype
from anchorcomp.utils.progress import Progress

TRAIN_BATCH_SIZE = 4
PROMPT = "a mountain lake at dawn"
DEVICE = get_default_device()
DTYPE = select_dtype(DEVICE)
META = torch.device("meta")
IS_GPU = DEVICE.type == "cuda"
MATRIX_SIZE = 8192 if IS_GPU else 2048


@dataclass(frozen=True)
class Workload:
    base: Path
    scratch_directory: Path
    train_size: tuple[int, int]  # width and height
    sample_size: tuple[int, int]
    sample_batch_size: int
    repeat_count: int
    compile_mode: str  # a value of the setting `compile`, for us and the tuned peers


def uses_cpu_time() -> bool:
    """Return whether durations are CPU time, which excludes other processes on a shared core."""
    return not IS_GPU and torch.get_num_threads() == 1


def read_clock() -> float:
    """Return the time in seconds, once the device has finished its queued work."""
    if uses_cpu_time():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime
    if IS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class ProgressTimer(Progress):
    """Records the time of each progress report of a stage, and prints nothing."""

    def __init__(self) -> None:
        super().__init__("bench")
        self.timestamps: list[float] = []
        self.total = 0

    def __call__(self, unit: str, done: int, total: int, **values: float) -> None:
        self.timestamps.append(read_clock())
        self.total = total

    def log(self, text: str) -> None:
        pass

    def compute_median_interval(self) -> float:
        return median(later - earlier for earlier, later in pairwise(self.timestamps))


def measure_seconds(action: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median duration of `repeat_count` calls of `action`."""
    durations = []
    for _ in range(repeat_count):
        start = read_clock()
        action()
        durations.append(read_clock() - start)
    return median(durations)


def measure_interleaved(actions: list[Callable[[], object]], round_count: int) -> list[float]:
    """Return each action's shortest duration over `round_count` rounds that run them all in turn."""
    rounds = [[measure_seconds(action) for action in actions] for _ in range(round_count)]
    return [*map(min, zip(*rounds, strict=True))]


def measure_matrix_product() -> float:
    """Return the floating-point operations a second of a large matrix product in the working precision."""
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, device=DEVICE, dtype=DTYPE)
    return 2 * MATRIX_SIZE**3 / measure_seconds(lambda: matrix @ matrix, 5)


def count_operations(action: Callable[[], object]) -> int:
    """Return the floating-point operations of `action`. Attention is not counted on a CPU: use `META`."""
    with FlopCounterMode(display=False) as counter:
        action()
    return int(counter.get_total_flops())


def run_in_new_process(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return the result of `function` in a new process, and its peak memory on the device in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_with_peak_memory, function, *args).result()


def read_peak_memory() -> float:
    """Return this process's peak memory on the device so far, in GB."""
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_reserved() if IS_GPU else host_bytes) / 1e9


def _run_with_peak_memory(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    return function(*args), read_peak_memory()
