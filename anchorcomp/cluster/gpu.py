"""Verifies that torch can use the GPUs allocated to this process.

`python -m anchorcomp.cluster.gpu` is the probe that `anchorcomp doctor --gpu` runs on a compute node.
"""

__lazy_modules__ = ["torch"]

import os
import platform
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress

import torch

from anchorcomp.config.settings import SMALL, Settings
from anchorcomp.utils.errors import UserError

PROBE_SUCCESS_PREFIX = "GPU check passed: "
NVIDIA_SMI_TIMEOUT_SECONDS = 30
# environment variable -> its values that mean "no GPU"
ALLOCATION_VARIABLES = {
    "SLURM_JOB_GPUS": ("",),
    "SLURM_STEP_GPUS": ("",),
    "SLURM_GPUS_ON_NODE": ("", "0"),
    "CUDA_VISIBLE_DEVICES": ("", "-1", "NoDevFiles"),
}


def find_gpu_allocation() -> str:
    """Return the environment variable that assigns GPUs to this process as NAME=value, or ""."""
    for name, empty_values in ALLOCATION_VARIABLES.items():
        if (value := os.environ.get(name, "")) not in empty_values:
            return f"{name}={value}"
    return ""


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def is_gpu_required(settings: Settings) -> bool:
    """Return whether this process was allocated a GPU, and so must not fall back to CPUs.

    The small base is exempt on nodes without an NVIDIA driver: it is sized for CPUs, and test clusters
    schedule placeholder GPUs.
    """
    return bool(find_gpu_allocation()) and (settings.base != SMALL or has_nvidia_driver())


def check_gpu() -> str:
    """Run a kernel on this rank's GPU and return its name and versions. Raise UserError if that fails."""
    device_index = int(os.environ.get("LOCAL_RANK", "0"))
    cause = "torch.cuda.is_available() is False"
    # torch reports a driver that is too old only as a warning.
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            if torch.cuda.is_available():
                torch.ones(1, device=f"cuda:{device_index}").add(1).item()
                return f"{torch.cuda.get_device_name(device_index)} on {_describe_versions()}"
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
    allocation = find_gpu_allocation()
    raise UserError(
        f"Cannot use the GPU{f' ({allocation})' * bool(allocation)} on {_describe_versions()}. "
        "Install a torch build for a CUDA version that the driver supports, update the driver, or request "
        f"no GPU. Cause: {caught_warnings[0].message if caught_warnings else cause}"
    )


def _describe_versions() -> str:
    return (
        f"{platform.node()}: NVIDIA driver {_read_driver_version()}, "
        f"torch {torch.__version__} built for CUDA {torch.version.cuda or 'none'}"
    )


def _read_driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.TimeoutExpired):
        result = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_TIMEOUT_SECONDS)
        if first_line := result.stdout.strip().partition("\n")[0]:
            return first_line if result.returncode == 0 else f"unavailable ({first_line[:80]})"
    return "not found"


def main() -> None:
    try:
        print(PROBE_SUCCESS_PREFIX + check_gpu())
    except UserError as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    main()
