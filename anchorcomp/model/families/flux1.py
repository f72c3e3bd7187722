"""FLUX.1, dev and schnell. Both are distilled; dev takes its guidance scale as an input."""

__lazy_modules__ = ["torch", "anchorcomp.model.types"]

from collections.abc import Sequence
from typing import Any

import torch

from anchorcomp.model.families.base import Config, Shapes
from anchorcomp.model.families.flow import (
    FlowFamily,
    create_position_ids,
    flatten_latents,
    get_true_cfg_scale,
)
from anchorcomp.model.types import PromptEmbeddings


class Flux1(FlowFamily):
    name, title, preset = "flux1", "FLUX.1", "flux1"
    pipeline_classes = (
        "FluxPipeline",
        "FluxImg2ImgPipeline",
        "FluxInpaintPipeline",
        "FluxFillPipeline",
        "FluxKontextPipeline",
        "FluxKontextInpaintPipeline",
        "FluxControlPipeline",
        "FluxControlNetPipeline",
        "FluxControlNetImg2ImgPipeline",
        "FluxControlNetInpaintPipeline",
    )

    @property
    def uses_cfg(self) -> bool:
        return False

    @classmethod
    def identify_single_file(cls, shapes: Shapes) -> str | None:
        if shapes.get("img_in.weight") != [3072, 64] or "vector_in.in_layer.weight" not in shapes:
            return None
        return f"black-forest-labs/FLUX.1-{'dev' if 'guidance_in.in_layer.weight' in shapes else 'schnell'}"

    def get_latent_channels(self, denoiser: Any) -> int:
        return int(denoiser.out_channels)  # the Fill and Control models take further input channels

    def encode_prompt(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> PromptEmbeddings:
        tokens, pooled, _ = pipeline.encode_prompt(list(prompts), device=device)
        return PromptEmbeddings.from_tokens(tokens, pooled)

    def predict(
        self,
        denoiser: Any,
        latents: torch.Tensor,
        timesteps: torch.Tensor,
        prompts: PromptEmbeddings,
        *,
        guidance: float = 1.0,
        crops: torch.Tensor | None = None,
    ) -> torch.Tensor:
        grid = latents.shape[2], latents.shape[3]
        scales = torch.full_like(timesteps, guidance, dtype=torch.float32)
        (output,) = denoiser(
            hidden_states=flatten_latents(latents),
            encoder_hidden_states=prompts.tokens,
            pooled_projections=prompts.pooled,
            timestep=timesteps.to(latents.dtype) / 1000,
            guidance=scales if denoiser.config.guidance_embeds else None,
            img_ids=create_position_ids((1, *grid), latents.device),
            txt_ids=latents.new_zeros(prompts.tokens.shape[1], 3, dtype=torch.long),
            return_dict=False,
        )
        return self.parse_output(output, grid)

    def get_cfg_scale(self, pipeline: Any, arguments: Config) -> float:
        return get_true_cfg_scale(arguments)


FAMILY = Flux1
