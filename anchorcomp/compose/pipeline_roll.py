"""Applies a camera roll to the images of an attached pipeline."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from anchorcomp.compose.call_request import IMAGE_ARGUMENTS, find_image_size
from anchorcomp.composition.roll import LevelFrame
from anchorcomp.sampling.pipeline_guidance import BuildCompositions

type RunPipeline = Callable[[Mapping[str, Any], BuildCompositions], Any]


def run_with_roll(
    run_pipeline: RunPipeline,
    downscale: int,
    arguments: Mapping[str, Any],
    build_compositions: BuildCompositions,
) -> Any:
    """Return the output of `run_pipeline`, whose images share the level frame of the largest tilt.

    If `arguments` fix the frame by an input image or by latents, only the skyline is tilted.
    """
    size = find_image_size(arguments)
    has_inputs = any(arguments.get(name) is not None for name in (*IMAGE_ARGUMENTS, "latents"))
    if size is None or has_inputs:
        return run_pipeline(arguments, build_compositions)
    compositions = build_compositions(size[0] / size[1])
    tilts = [composition.tilt for composition in compositions]
    frame = LevelFrame.from_tilt(*size, max(map(abs, tilts)), downscale)
    output = run_pipeline(
        {**arguments, "width": frame.width, "height": frame.height},
        lambda _: [frame.convert_composition(composition) for composition in compositions],
    )
    images = _rotate_images(frame, output[0], tilts)
    if isinstance(output, tuple):
        return (images, *output[1:])
    output.images = images
    return output


def _rotate_images(frame: LevelFrame, images: Any, tilts: list[float]) -> Any:
    """Rotate `images` of the `output_type` "pil", "np" or "pt", and keep that type."""
    if isinstance(images, torch.Tensor):
        arrays = _rotate_images(frame, images.float().permute(0, 2, 3, 1).cpu().numpy(), tilts)
        return torch.from_numpy(arrays).permute(0, 3, 1, 2).to(images)
    height, width = np.shape(images[0])[:2]  # FLUX.1 Kontext scales every requested size to its `max_area`
    frame = LevelFrame(
        width,
        height,
        round(frame.image_width * width / frame.width),
        round(frame.image_height * height / frame.height),
    )
    rotated = [frame.rotate_image(np.asarray(image), tilt) for image, tilt in zip(images, tilts, strict=True)]
    return np.clip(rotated, 0, 1) if isinstance(images, np.ndarray) else [*map(Image.fromarray, rotated)]
