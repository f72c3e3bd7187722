"""What the Stable Diffusion families share: a UNet with cross-attention and a discrete noise schedule."""

__lazy_modules__ = ["diffusers", "torch", "anchorcomp.model.schedules", "anchorcomp.model.types"]

from collections.abc import Sequence
from typing import Any

import diffusers
import torch

from anchorcomp.config.variants import SamplerSettings, Variant
from anchorcomp.model.families.base import Config, Grid, ModelFamily, Shapes, Site
from anchorcomp.model.schedules import (
    EpsilonSchedule,
    NoiseSchedule,
    VelocitySchedule,
    select_training_options,
)
from anchorcomp.model.types import DenoiserCall, PromptEmbeddings
from anchorcomp.utils.errors import require

_DPM_ALGORITHMS = {"dpm++": "dpmsolver++", "sde-dpm++": "sde-dpmsolver++"}


def is_plain_single_file(shapes: Shapes) -> bool:
    """Return False for a checkpoint that inpaints or is marked for velocity prediction or EDM."""
    return shapes.get("input_blocks.0.0.weight") == [320, 4, 3, 3] and not {"v_pred", "edm_mean"} & {*shapes}


class UNetFamily(ModelFamily):
    denoiser_name = "unet"
    has_cross_attention = True
    starts_from_pure_noise = False
    cfg_layout = "negative_first"

    @property
    def prediction_type(self) -> str:
        return str(self.scheduler_config.get("prediction_type", "epsilon"))

    def check_configs(self, denoiser_config: Config, description: str) -> None:
        config = self.scheduler_config
        require(
            {"beta_schedule", "trained_betas"} & config.keys() != set()
            and not config.get("use_flow_sigmas")
            and config.get("timestep_type") != "continuous",
            f"{description} has an EDM or flow schedule ({config.get('_class_name', 'its scheduler')}), "
            f"which is not supported for {self.title}. Use a base trained with discrete betas.",
        )
        require(
            self.prediction_type in ("epsilon", "v_prediction"),
            f"{description} has prediction_type={self.prediction_type}. Use a base with epsilon or "
            "v_prediction.",
        )
        require(
            denoiser_config.get("time_cond_proj_dim") is None
            and denoiser_config.get("in_channels") == denoiser_config.get("out_channels"),
            f"{description} has a UNet with further inputs (a guidance embedding or an inpainting mask). "
            "Use a plain text-to-image base.",
        )

    def check_variant(self, variant: Variant, key: str) -> None:
        require(
            variant.sampler.solver != "native",
            f"{key}.sampler.solver=native is for flow-matching bases, and this one is {self.title}. "
            "Use ddim, dpm++ or sde-dpm++.",
        )

    def get_level_count(self, denoiser: Any) -> int:
        return len(denoiser.config.block_out_channels)

    def get_latent_channels(self, denoiser: Any) -> int:
        return int(denoiser.config.out_channels)  # an inpainting UNet takes further input channels

    def get_text_width(self, denoiser: Any) -> int:
        return int(denoiser.config.cross_attention_dim)

    def list_sites(self, denoiser: Any) -> list[Site]:
        """Return the up blocks' ResNets, which keeps the down blocks out of the backward pass."""
        return [
            Site(f"up_blocks.{block_index}.resnets.{index}", resnet.out_channels, "spatial")
            for block_index, block in enumerate(denoiser.up_blocks)
            for index, resnet in enumerate(block.resnets)
        ]

    def create_schedule(self) -> NoiseSchedule:
        schedule_class = EpsilonSchedule if self.prediction_type == "epsilon" else VelocitySchedule
        return schedule_class.from_config(self.scheduler_config)

    def create_scheduler(self, settings: SamplerSettings, grid: Grid) -> Any:
        options = select_training_options(self.scheduler_config)
        if settings.spacing == "karras":
            options["use_karras_sigmas"] = True
        else:
            options["timestep_spacing"] = settings.spacing
        if settings.solver == "ddim":
            scheduler = diffusers.DDIMScheduler.from_config(options, clip_sample=False)
        else:
            scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
                options, algorithm_type=_DPM_ALGORITHMS[settings.solver]
            )
        scheduler.set_timesteps(settings.steps)
        return scheduler

    def create_stock_scheduler(
        self, scheduler_class: Any, config: Config, settings: SamplerSettings, grid: Grid
    ) -> Any:
        spacing = "leading" if settings.spacing == "leading" else "trailing"
        options = {"timestep_spacing": spacing, "clip_sample": False, "skip_prk_steps": True}
        scheduler = scheduler_class.from_config(
            {**select_training_options(self.scheduler_config), **options, **config}
        )
        self.check_scheduler(scheduler)
        scheduler.set_timesteps(settings.steps)
        return scheduler

    def check_scheduler(self, scheduler: Any) -> None:
        require(
            hasattr(scheduler, "alphas_cumprod"),
            f"An adapter cannot guide {type(scheduler).__name__}, which lacks the timesteps that it was "
            "trained on. Use a scheduler such as DDIM, Euler or DPM-Solver.",
        )

    def get_added_conditions(
        self, latents: torch.Tensor, prompts: PromptEmbeddings, crops: torch.Tensor | None
    ) -> dict[str, torch.Tensor] | None:
        """Return the UNet's `added_cond_kwargs`."""
        return None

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
        return denoiser(
            latents,
            timesteps,
            encoder_hidden_states=prompts.tokens,
            added_cond_kwargs=self.get_added_conditions(latents, prompts, crops),
            return_dict=False,
        )[0]

    def parse_call(self, args: Sequence[Any], kwargs: Config, grid: Grid | None) -> DenoiserCall:
        return DenoiserCall(args[0], args[1].to(args[0].device))

    def parse_output(self, output: Any, grid: Grid) -> torch.Tensor:
        return output

    def format_output(self, prediction: torch.Tensor, output: Any) -> Any:
        return prediction.to(output.dtype)
