"""Naming the device that a task computes on."""

import platform
import re
from functools import cache
from pathlib import Path

import torch


@cache
def describe_hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search(r"^model name\s*: (.+)$", info.read_text() if info.exists() else "", re.MULTILINE)
    return f"{name[1] if name else platform.machine()} (CPU)"
