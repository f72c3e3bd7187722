"""Stable Diffusion 1.x."""

__lazy_modules__ = ["torch", "anchorcomp.model.types"]

from collections.abc import Sequence
from typing import Any

import torch

from anchorcomp.model.families.base import Shapes
from anchorcomp.model.families.unet import UNetFamily, is_plain_single_file
from anchorcomp.model.types import PromptEmbeddings


class StableDiffusion(UNetFamily):
    name, title, preset = "sd1", "Stable Diffusion 1.x", "sd15"
    pipeline_classes = (
        "StableDiffusionPipeline",
        "StableDiffusionImg2ImgPipeline",
        "StableDiffusionInpaintPipeline",
        "StableDiffusionControlNetPipeline",
        "StableDiffusionControlNetImg2ImgPipeline",
        "StableDiffusionControlNetInpaintPipeline",
        "StableDiffusionPAGPipeline",
        "StableDiffusionPAGImg2ImgPipeline",
        "StableDiffusionPAGInpaintPipeline",
        "StableDiffusionControlNetPAGPipeline",
        "StableDiffusionControlNetPAGInpaintPipeline",
    )

    @classmethod
    def identify_single_file(cls, shapes: Shapes) -> str | None:
        text_keys = shapes.get("input_blocks.2.1.transformer_blocks.0.attn2.to_k.weight")
        is_match = text_keys == [320, 768] and is_plain_single_file(shapes)
        return "stable-diffusion-v1-5/stable-diffusion-v1-5" if is_match else None

    def encode_prompt(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> PromptEmbeddings:
        tokens, _ = pipeline.encode_prompt(list(prompts), device, 1, do_classifier_free_guidance=False)
        return PromptEmbeddings.from_tokens(tokens)


FAMILY = StableDiffusion
