"""Z-Image and Z-Image-Turbo. The transformer takes `1 - sigma` and predicts `clean - noise`."""

__lazy_modules__ = ["torch", "anchorcomp.model.types"]

from collections.abc import Sequence
from typing import Any

import torch

from anchorcomp.model.families.base import Config, Grid, Shapes, Site
from anchorcomp.model.families.flow import PATCH_SIZE, FlowFamily
from anchorcomp.model.types import DenoiserCall, PromptEmbeddings


class ZImage(FlowFamily):
    name, title, preset = "z-image", "Z-Image", "z-image"
    pipeline_classes = (
        "ZImagePipeline",
        "ZImageImg2ImgPipeline",
        "ZImageInpaintPipeline",
        "ZImageControlNetPipeline",
        "ZImageControlNetInpaintPipeline",
    )
    cfg_layout = "positive_first"

    @classmethod
    def identify_single_file(cls, shapes: Shapes) -> str | None:
        return "Tongyi-MAI/Z-Image" if shapes.get("cap_embedder.1.weight") == [3840, 2560] else None

    def get_latent_channels(self, denoiser: Any) -> int:
        return PATCH_SIZE**2 * super().get_latent_channels(denoiser)

    def get_text_width(self, denoiser: Any) -> int:
        return int(denoiser.config.cap_feat_dim)

    def list_sites(self, denoiser: Any) -> list[Site]:
        channels = denoiser.config.dim
        return [Site(f"layers.{index}", channels, "image_first") for index in range(len(denoiser.layers))]

    def encode_prompt(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> PromptEmbeddings:
        tokens, _ = pipeline.encode_prompt(list(prompts), device, do_classifier_free_guidance=False)
        return PromptEmbeddings.from_tokens(tokens)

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
        times = (1000 - timesteps) / 1000
        (output,) = denoiser(_split_latents(latents), times, prompts.list_tokens(), return_dict=False)
        return -_stack_latents(output)

    def get_cfg_scale(self, pipeline: Any, arguments: Config) -> float:
        """Return `guidance_scale + 1`: this pipeline adds its guidance to the positive prediction."""
        return max(float(pipeline.guidance_scale), 0.0) + 1

    def get_guidance_arguments(self, scale: float) -> dict[str, Any]:
        return {"guidance_scale": scale - 1}

    def parse_call(self, args: Sequence[Any], kwargs: Config, grid: Grid | None) -> DenoiserCall:
        return DenoiserCall(_stack_latents(args[0]), 1000 * (1 - args[1][0].float()))

    def parse_prompts(self, args: Sequence[Any], kwargs: Config) -> PromptEmbeddings:
        return PromptEmbeddings.from_tokens(args[2])

    def parse_output(self, output: Any, grid: Grid) -> torch.Tensor:
        return -_stack_latents(output)

    def format_output(self, prediction: torch.Tensor, output: Any) -> Any:
        return _split_latents(-prediction)


def _split_latents(latents: torch.Tensor) -> list[torch.Tensor]:
    """Convert [B, 4 C, h, w] to the transformer's list of [C, 1, 2 h, 2 w]."""
    return list(torch.pixel_shuffle(latents, PATCH_SIZE)[:, :, None])


def _stack_latents(images: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.pixel_unshuffle(torch.stack(list(images))[:, :, 0], PATCH_SIZE)


FAMILY = ZImage
