"""FLUX.2 klein, base and distilled."""

__lazy_modules__ = ["diffusers.pipelines.flux2.pipeline_flux2_klein", "torch", "anchorcomp.model.types"]

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

from anchorcomp.model.families.base import Config, Grid, Shapes, Site
from anchorcomp.model.families.flow import FlowFamily, create_position_ids, flatten_latents
from anchorcomp.model.types import DenoiserCall, PromptEmbeddings


class Flux2Klein(FlowFamily):
    name, title, preset = "flux2", "FLUX.2 klein", "flux2-klein"
    pipeline_classes = (
        "Flux2KleinPipeline",
        "Flux2KleinInpaintPipeline",
        "Flux2KleinKVPipeline",
    )

    @property
    def uses_cfg(self) -> bool:
        return not self.pipeline_config.get("is_distilled", False)

    @classmethod
    def identify_single_file(cls, shapes: Shapes) -> str | None:
        size = {3072: "4B", 4096: "9B"}.get(shapes.get("single_stream_modulation.lin.weight", [0])[-1])
        return size and f"black-forest-labs/FLUX.2-klein-base-{size}"

    def list_sites(self, denoiser: Any) -> list[Site]:
        return [
            site._replace(layout="text_first") if site.name.startswith("single") else site
            for site in super().list_sites(denoiser)
        ]

    def compute_log_shift(self, scheduler_config: Config, token_count: int, step_count: int) -> float:
        return float(compute_empirical_mu(token_count, step_count))

    def get_latent_statistics(self, vae: Any) -> tuple[Any, Any]:
        std = (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()
        return vae.bn.running_mean[:, None, None], std[:, None, None]

    def sample_noise(self, channels: int, grid: Grid, generator: torch.Generator) -> torch.Tensor:
        """Draw the noise already patched, unlike the other transformers."""
        return torch.randn(1, channels, *grid, generator=generator)

    def encode_prompt(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> PromptEmbeddings:
        return PromptEmbeddings.from_tokens(pipeline.encode_prompt(list(prompts), device)[0])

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
        (output,) = denoiser(
            hidden_states=flatten_latents(latents),
            encoder_hidden_states=prompts.tokens,
            timestep=timesteps.to(latents.dtype) / 1000,
            img_ids=create_position_ids((1, *grid, 1), latents.device),
            txt_ids=create_position_ids((1, 1, 1, prompts.tokens.shape[1]), latents.device),
            return_dict=False,
        )
        return self.parse_output(output, grid)

    def parse_call(self, args: Sequence[Any], kwargs: Config, grid: Grid | None) -> DenoiserCall:
        """The KV pipeline's first call has the reference tokens first, and predicts nothing for them."""
        count = kwargs.get("num_ref_tokens", 0)
        call = super().parse_call(args, {**kwargs, "hidden_states": kwargs["hidden_states"][:, count:]}, grid)
        return call._replace(leading_token_count=count)


FAMILY = Flux2Klein
