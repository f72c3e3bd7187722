"""The device and precision in which networks compute. Importing this module loads torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anchorcomp.utils.errors import UserError


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def select_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype for `precision`. "auto" is bf16 on a GPU that supports it, otherwise float32."""
    if precision == "fp16":
        return torch.float16
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and has_bf16) else torch.float32


@contextmanager
def translate_oom_error(activity: str, advice: str) -> Iterator[None]:
    """Turn CUDA's out-of-memory error into a UserError that names `activity` and gives `advice`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"CUDA ran out of memory while {activity}. {advice}") from error
