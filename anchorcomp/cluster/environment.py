"""Environment variables that a process sets before it imports torch: thread limits and kernel caches."""

__lazy_modules__ = ["joblib"]  # imports NumPy

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
KERNEL_CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


def count_cpus(process_count: int = 1) -> int:
    """Return the CPUs for each of `process_count` processes, within affinity, cgroup and Slurm limits.

    SLURM_CPUS_PER_TASK matters on clusters that do not confine jobs, where all the node's CPUs are visible.
    """
    available_count = joblib.cpu_count()
    allocated_count = int(os.environ.get("SLURM_CPUS_PER_TASK", available_count))
    return max(min(available_count, allocated_count) // process_count, 1)


def compute_thread_limits(cpu_count: int) -> dict[str, str]:
    """Return THREAD_VARIABLES capped at `cpu_count`, keeping any lower value that is already set.

    An unset variable follows OMP_NUM_THREADS, because torch prefers MKL_NUM_THREADS when both are set.
    """
    default_limit = _read_thread_limit("OMP_NUM_THREADS") or cpu_count
    return {name: str(min(_read_thread_limit(name) or default_limit, cpu_count)) for name in THREAD_VARIABLES}


def _read_thread_limit(name: str) -> int:
    """Return the value of the variable `name`, or 0. OpenMP accepts a list, outermost level first."""
    value = os.environ.get(name, "").partition(",")[0].strip()
    return int(value) if value.isdecimal() else 0


@contextmanager
def isolate_kernel_caches() -> Iterator[None]:
    """In a Slurm job, point unset kernel caches at node-local storage, so jobs do not contend for $HOME."""
    names = [
        name for name in KERNEL_CACHE_VARIABLES if name not in os.environ and "SLURM_JOB_ID" in os.environ
    ]
    with TemporaryDirectory(prefix="anchorcomp-", ignore_cleanup_errors=True) as directory:
        for name in names:
            Path(directory, name).mkdir()
            os.environ[name] = str(Path(directory, name))
        try:
            yield
        finally:
            for name in names:
                del os.environ[name]
