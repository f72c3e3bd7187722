"""ControlNet and GLIGEN through their diffusers pipelines, with the interface of `Sampler`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image, ImageColor
from scipy.ndimage import find_objects

from anchorcomp.composition.types import Composition, Layout
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.data.images import FULL_WINDOW
from anchorcomp.evaluation.baselines import CONTROLNET, MAX_GLIGEN_BOXES, BaselineModel, check_palette
from anchorcomp.model.checkpoint import NO_SAFETY_CHECKER, Checkpoint
from anchorcomp.model.families import list_families
from anchorcomp.utils.device import get_default_device, select_dtype, translate_oom_error
from anchorcomp.utils.errors import require


class BaselineSampler(ABC):
    """Generates images with a `pipeline_class` loaded from `directory`, whose model family is `family`."""

    def __init__(
        self, baseline: BaselineModel, family: str, pipeline_class: Any, directory: Path, **options: Any
    ) -> None:
        self._baseline, device = baseline, get_default_device()
        self._pipeline = pipeline_class.from_pretrained(directory, use_safetensors=True, **options)
        self._pipeline.to(device, select_dtype(device)).set_progress_bar_config(disable=True)
        self._family = list_families()[family](self._pipeline.config, self._pipeline.scheduler.config)

    def create_composition(self, *, layout: Layout) -> Composition:
        return Composition(layout=layout)

    @translate_oom_error("generating baseline images", "Lower generate.width and generate.height.")
    def generate_images(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        compositions: Sequence[Composition],
        *,
        width: int,
        height: int,
        settings: SamplerSettings,
    ) -> np.ndarray:
        """Return uint8 [B, height, width, 3]. Images are not batched: GLIGEN takes one layout per call."""
        native_width, native_height = self._compute_native_size(width, height)
        downscale = self._pipeline.vae_scale_factor
        grid = (native_height // downscale, native_width // downscale)
        self._pipeline.scheduler = self._family.create_scheduler(settings, grid)
        images = []
        for prompt, seed, composition in zip(prompts, seeds, compositions, strict=True):
            assert composition.layout is not None
            layout = composition.layout.crop(FULL_WINDOW, native_width, native_height)
            (pixels,) = self._pipeline(
                prompt,
                width=native_width,
                height=native_height,
                num_inference_steps=settings.steps,
                guidance_scale=settings.text_guidance,
                negative_prompt=settings.negative_prompt or None,  # SDXL uses zero embeddings only for None
                generator=torch.Generator().manual_seed(seed),
                output_type="np",
                **self._encode_layout(layout),
            ).images
            require(
                bool(np.isfinite(pixels).all()),
                f"generate.{self._baseline.name}={self._baseline.source} produced NaN or infinite pixels for "
                f"seed {seed}. Check its weights.",
            )
            image = Image.fromarray((pixels * 255).round().astype(np.uint8))
            images.append(np.array(image.resize((width, height), Image.Resampling.LANCZOS)))
        return np.stack(images)

    def _compute_native_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size to generate at: for another backbone, the aspect ratio at its training area."""
        if not self._baseline.backbone:
            return width, height
        area = np.broadcast_to(self._pipeline.unet.config.sample_size, 2).prod()
        scale = self._pipeline.vae_scale_factor * math.sqrt(area / (width * height)) / 8
        return 8 * max(round(scale * width), 1), 8 * max(round(scale * height), 1)

    @abstractmethod
    def _encode_layout(self, layout: Layout) -> dict[str, Any]:
        """Return the pipeline arguments that request `layout`."""


class ControlNetSampler(BaselineSampler):
    def __init__(
        self, baseline: BaselineModel, base: str, classes: list[str], palette: dict[str, str]
    ) -> None:
        check_palette(palette, classes)
        self._colours = {name: ImageColor.getrgb(palette[name.lower()]) for name in classes}
        library: Any = diffusers
        controlnet = library.ControlNetModel.from_pretrained(baseline.check_weights(), use_safetensors=True)
        checkpoint = Checkpoint.find(baseline.backbone or base)
        family = checkpoint.family.name
        options: dict[str, Any] = {"controlnet": controlnet}
        options["variant"] = checkpoint.find_variant(checkpoint.networks)
        if family == "sdxl":
            pipeline_class = library.StableDiffusionXLControlNetPipeline
            options["add_watermarker"] = False
        else:
            pipeline_class = library.StableDiffusionControlNetPipeline
            options |= NO_SAFETY_CHECKER
        super().__init__(baseline, family, pipeline_class, checkpoint.directory, **options)

    def _encode_layout(self, layout: Layout) -> dict[str, Any]:
        return {"image": Image.fromarray(layout.paint_classes(self._colours))}


class GligenSampler(BaselineSampler):
    def __init__(self, baseline: BaselineModel) -> None:
        pipeline_class = diffusers.StableDiffusionGLIGENPipeline
        super().__init__(baseline, "sd1", pipeline_class, baseline.check_weights(), **NO_SAFETY_CHECKER)

    def _encode_layout(self, layout: Layout) -> dict[str, Any]:
        layout = layout.select_largest(MAX_GLIGEN_BOXES)
        height, width = layout.regions.shape
        return {
            "gligen_scheduled_sampling_beta": 1.0,  # the default applies the boxes in only 30% of the steps
            "gligen_phrases": [name.replace("_", " ").replace("-", " ") for name in layout.classes],
            "gligen_boxes": [
                [columns.start / width, rows.start / height, columns.stop / width, rows.stop / height]
                for rows, columns in find_objects(layout.regions)
            ],
        }


def load_baseline(
    baseline: BaselineModel, base: str, classes: list[str], palette: dict[str, str]
) -> BaselineSampler:
    """Load `baseline`. A ControlNet also needs the experiment's `base` and a `palette` for `classes`."""
    if baseline.name == CONTROLNET:
        return ControlNetSampler(baseline, base, classes, palette)
    return GligenSampler(baseline)
