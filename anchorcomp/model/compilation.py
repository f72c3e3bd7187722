"""Regional compilation of a denoiser, and the file through which tasks share its kernels."""

__lazy_modules__ = ["torch", "anchorcomp.utils.hardware"]

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from anchorcomp.config.settings import Settings
from anchorcomp.utils.hardware import describe_hardware
from anchorcomp.utils.io import atomic_write, compute_digest

# Images times steps. On a CPU and the small flow base, compiling is repaid after about this many.
MIN_COMPILED_IMAGE_STEPS = 10_000
# All blocks of a class share one function, which compiles for each width, batch size and gradient mode.
_RECOMPILE_LIMIT = 128


def compile_denoiser(denoiser: Any, mode: str, image_step_count: int = MIN_COMPILED_IMAGE_STEPS) -> None:
    """Apply the setting `compile=mode` to `denoiser` in place, if `image_step_count` can repay it."""
    if mode == "none":
        return
    if image_step_count < MIN_COMPILED_IMAGE_STEPS:
        print(
            f"Ignoring compile={mode}: this task's images times steps are {image_step_count:,}, and "
            f"compiling is repaid from {MIN_COMPILED_IMAGE_STEPS:,}.",
            file=sys.stderr,
        )
        return
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _RECOMPILE_LIMIT)
    denoiser.compile_repeated_blocks(mode="reduce-overhead" if mode == "cuda_graphs" else None)
    if mode == "cuda_graphs":  # otherwise each block would begin a step, which frees the previous outputs
        denoiser.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())


@contextmanager
def share_compiled_kernels(settings: Settings, stage: str, variant: str) -> Iterator[None]:
    """Load the kernels that earlier tasks of `stage` and `variant` compiled, and save them on exit.

    Each task compiles in its own directory, so only this one file is shared. It is replaced atomically, and
    torch checks every entry's key, so tasks need no lock, and a stale file costs only a compilation.
    """
    if settings.compile == "none":
        yield
        return
    key = compute_digest(variant, settings.compile, torch.__version__, describe_hardware())
    path = settings.output_directory / "kernels" / f"{stage}-{key}.bin"
    if path.is_file():
        torch.compiler.load_cache_artifacts(path.read_bytes())
    try:
        yield
    finally:  # a preempted task reuses them too
        if artifacts := torch.compiler.save_cache_artifacts():
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(artifacts[0])
