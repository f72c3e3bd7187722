"""Copies a network without copying its weights."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn


def unwrap_compiled(denoiser: Any) -> Any:
    """Return the module inside the result of `torch.compile`, or `denoiser` itself."""
    return getattr(denoiser, "_orig_mod", denoiser)


def create_frozen_copy(network: Any, dtype: torch.dtype) -> Any:
    """Return a frozen copy of `network` that shares its tensors' memory, unless `dtype` is another one.

    Hooks, modes and gradient checkpointing that are set on the copy leave `network` unchanged.
    """
    network = unwrap_compiled(network)
    shared: dict[int, Any] = {id(buffer): buffer for buffer in network.buffers()}
    for parameter in network.parameters():  # a quantised one has its own class, and is frozen already
        is_plain = type(parameter) is nn.Parameter
        shared[id(parameter)] = nn.Parameter(parameter.detach(), False) if is_plain else parameter
    for hook in filter(None, (getattr(module, "_hf_hook", None) for module in network.modules())):
        # accelerate's offloading hooks hold the pipeline's previous network, or the offloaded weights.
        held_objects = (getattr(hook, name, None) for name in ("prev_module_hook", "weights_map"))
        shared |= {id(held): held for held in held_objects}
    copy = deepcopy(network, shared).eval()
    return copy if copy.dtype == dtype or getattr(copy, "is_quantized", False) else nn.Module.to(copy, dtype)
