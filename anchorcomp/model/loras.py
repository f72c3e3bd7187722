"""A user's LoRA files, which diffusers converts and merges into a base."""

__lazy_modules__ = ["safetensors"]

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from anchorcomp.utils.errors import UserError, require


class Lora(NamedTuple):
    path: str
    scale: float = 1.0


def parse_lora(text: str) -> Lora:
    """Parse FILE or FILE:SCALE, and check that FILE is a complete safetensors file."""
    name, separator, scale_text = text.rpartition(".safetensors:")
    path = Path(f"{name}.safetensors" if separator else text).expanduser()
    require(path.is_file(), f"lora={path} is not a file. Name a downloaded .safetensors file.")
    require(path.suffix == ".safetensors", f"lora={path} must be a .safetensors file.")
    try:
        scale = float(scale_text) if separator else 1.0
        with safe_open(path, "numpy"):
            pass
    except (ValueError, SafetensorError) as error:
        raise UserError(
            f"lora={text} must be a safetensors file, then optionally :SCALE ({error})."
        ) from error
    require(math.isfinite(scale), f"lora={text} must have a finite scale.")
    return Lora(str(path.absolute()), scale)


def merge_loras(pipeline: Any, loras: Sequence[Lora]) -> None:
    """Add `loras` to the weights of the denoiser and the text encoders of `pipeline`."""
    for lora in loras:
        path, problem = Path(lora.path), f"lora={lora.path} does not fit this base"
        try:
            pipeline.load_lora_weights(
                str(path.parent), weight_name=path.name, adapter_name="merged", use_safetensors=True
            )
        except (KeyError, OSError, RuntimeError, ValueError) as error:
            raise UserError(f"{problem}: {str(error)[:300]}") from error
        components = list(pipeline.get_list_adapters())
        require(bool(components), f"{problem}: none of its tensors names a layer. Use a LoRA of this family.")
        pipeline.fuse_lora(components=components, lora_scale=lora.scale)
        pipeline.unload_lora_weights()
