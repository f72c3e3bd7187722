"""Stable Diffusion XL."""

__lazy_modules__ = ["torch", "anchorcomp.model.types"]

from collections.abc import Sequence
from typing import Any

import torch

from anchorcomp.model.families.base import Shapes
from anchorcomp.model.families.unet import UNetFamily, is_plain_single_file
from anchorcomp.model.types import PromptEmbeddings

_DOWNSCALE = 8


class StableDiffusionXL(UNetFamily):
    name, title, preset = "sdxl", "Stable Diffusion XL", "sdxl"
    pipeline_classes = (
        "StableDiffusionXLPipeline",
        "StableDiffusionXLImg2ImgPipeline",
        "StableDiffusionXLInpaintPipeline",
        "StableDiffusionXLControlNetPipeline",
        "StableDiffusionXLControlNetImg2ImgPipeline",
        "StableDiffusionXLControlNetInpaintPipeline",
        "StableDiffusionXLPAGPipeline",
        "StableDiffusionXLPAGImg2ImgPipeline",
        "StableDiffusionXLPAGInpaintPipeline",
        "StableDiffusionXLControlNetPAGPipeline",
        "StableDiffusionXLControlNetPAGImg2ImgPipeline",
        "StableDiffusionXLControlNetUnionPipeline",
        "StableDiffusionXLControlNetUnionImg2ImgPipeline",
        "StableDiffusionXLControlNetUnionInpaintPipeline",
    )

    @classmethod
    def identify_single_file(cls, shapes: Shapes) -> str | None:
        text_keys = shapes.get("input_blocks.4.1.transformer_blocks.0.attn2.to_k.weight")
        is_match = text_keys == [640, 2048] and is_plain_single_file(shapes)
        return "stabilityai/stable-diffusion-xl-base-1.0" if is_match else None

    def encode_prompt(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> PromptEmbeddings:
        """Encode `prompts`. An empty one becomes zeros, as the pipeline's missing negative prompt does."""
        tokens, _, pooled, _ = pipeline.encode_prompt(
            list(prompts), device=device, do_classifier_free_guidance=False
        )
        zeroes_empty = self.pipeline_config.get("force_zeros_for_empty_prompt", True)
        mask = tokens.new_tensor([bool(prompt) or not zeroes_empty for prompt in prompts])
        return PromptEmbeddings.from_tokens(tokens * mask[:, None, None], pooled * mask[:, None])

    def get_latent_statistics(self, vae: Any) -> tuple[Any, Any]:
        mean, std = vae.config.get("latents_mean"), vae.config.get("latents_std")
        if mean is None or std is None:
            return super().get_latent_statistics(vae)
        shift, scale = torch.tensor([mean, std])[..., None, None]
        return shift, scale / vae.config.scaling_factor

    def get_added_conditions(
        self, latents: torch.Tensor, prompts: PromptEmbeddings, crops: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        if crops is None:  # the image is its own, uncropped photo
            crops = latents.new_zeros(len(latents), 6, dtype=torch.float32)
            crops[:, 0::4].fill_(_DOWNSCALE * latents.shape[2])
            crops[:, 1::4].fill_(_DOWNSCALE * latents.shape[3])
        return {"text_embeds": prompts.pooled, "time_ids": crops}


FAMILY = StableDiffusionXL
