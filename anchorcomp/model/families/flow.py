"""What the flow-matching transformers share. A latent cell is one token: 2x2 cells of the VAE's output."""

__lazy_modules__ = ["diffusers", "numpy", "torch", "anchorcomp.model.schedules", "anchorcomp.model.types"]

import inspect
import math
from collections.abc import Sequence
from typing import Any

import diffusers
import numpy as np
import torch

from anchorcomp.config.variants import SamplerSettings, Variant
from anchorcomp.model.families.base import CfgLayout, Config, Grid, ModelFamily, Site
from anchorcomp.model.schedules import FlowSchedule, NoiseSchedule
from anchorcomp.model.types import DenoiserCall
from anchorcomp.utils.errors import require

PATCH_SIZE = 2


class FlowFamily(ModelFamily):
    denoiser_name = "transformer"
    has_cross_attention = False
    starts_from_pure_noise = True
    cfg_layout: CfgLayout = "separate"
    patch_size = PATCH_SIZE

    def check_configs(self, denoiser_config: Config, description: str) -> None:
        config = self.scheduler_config
        require(
            "shift" in config and not config.get("invert_sigmas") and config["num_train_timesteps"] == 1000,
            f"{description} has a {config.get('_class_name', 'scheduler')} that is not supported for "
            f"{self.title}. Use a FlowMatchEulerDiscreteScheduler with 1000 timesteps, not inverted.",
        )

    def check_variant(self, variant: Variant, key: str) -> None:
        adapter, advice = variant.adapter, f"Use preset={self.preset}, or set"
        require(
            adapter.branch in ("residual", "none") and not adapter.lora_rank,
            f"{key} has adapter.branch={adapter.branch} and adapter.lora_rank={adapter.lora_rank}, which "
            f"need a UNet, and this base is {self.title}. {advice} branch=residual and lora_rank=0.",
        )
        require(
            variant.sampler.solver == "native",
            f"{key}.sampler.solver={variant.sampler.solver} needs a UNet, and this base is {self.title}. "
            f"{advice} solver=native.",
        )

    def get_text_width(self, denoiser: Any) -> int:
        return int(denoiser.config.joint_attention_dim)

    def list_sites(self, denoiser: Any) -> list[Site]:
        return [
            Site(f"{stack}.{index}", denoiser.inner_dim, "image_first")
            for stack in ("transformer_blocks", "single_transformer_blocks")
            for index in range(len(getattr(denoiser, stack, ())))
        ]

    def create_schedule(self) -> NoiseSchedule:
        return FlowSchedule()

    def compute_log_shift(self, scheduler_config: Config, token_count: int, step_count: int) -> float:
        """Return the scheduler's `mu`, which is linear in `token_count`."""
        low, high = scheduler_config["base_image_seq_len"], scheduler_config["max_image_seq_len"]
        start, end = scheduler_config["base_shift"], scheduler_config["max_shift"]
        return float(start + (end - start) * (token_count - low) / (high - low))

    def create_scheduler(self, settings: SamplerSettings, grid: Grid) -> Any:
        """Return Euler's method with the saved timestep shift, and none of the other saved options."""
        options = {
            key: value for key, value in self.scheduler_config.items() if "shift" in key or "seq_len" in key
        }
        if settings.steps == 1:  # stretching a single sigma of 1 to `shift_terminal` divides 0 by 0
            options.pop("shift_terminal", None)
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(options)
        scheduler.set_timesteps(
            sigmas=np.linspace(1, 1 / settings.steps, settings.steps),
            mu=self.compute_log_shift(scheduler.config, grid[0] * grid[1], settings.steps),
        )
        scheduler.set_begin_index(0)
        return scheduler

    def create_stock_scheduler(
        self, scheduler_class: Any, config: Config, settings: SamplerSettings, grid: Grid
    ) -> Any:
        if scheduler_class in (diffusers.EulerDiscreteScheduler, diffusers.FlowMatchEulerDiscreteScheduler):
            family = type(self)(self.pipeline_config, {**self.scheduler_config, **config})
            return family.create_scheduler(settings, grid)
        require(
            "use_flow_sigmas" in inspect.signature(scheduler_class).parameters
            and not config.get("use_karras_sigmas"),
            f"This {scheduler_class.__name__} cannot sample {self.title}, a flow-matching model. "
            "Use scheduler=euler, dpm++, sde-dpm++ or unipc.",
        )
        native = self.create_scheduler(settings, grid).config
        log_shift = self.compute_log_shift(native, grid[0] * grid[1], settings.steps)
        shift = math.exp(log_shift) if native["use_dynamic_shifting"] else native["shift"]
        options = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
        scheduler = scheduler_class.from_config({**options, **config})
        scheduler.set_timesteps(settings.steps)
        return scheduler

    def get_latent_statistics(self, vae: Any) -> tuple[Any, Any]:
        return vae.config.shift_factor, 1 / vae.config.scaling_factor

    def parse_grid(self, kwargs: Config) -> Grid:
        """Return the token grid of a call, from the position of the last token that is not a reference's."""
        positions = kwargs["img_ids"].flatten(0, -2)
        rows, columns = positions[positions[:, 0] == 0][-1, 1:3].long().tolist()
        return rows + 1, columns + 1

    def parse_call(self, args: Sequence[Any], kwargs: Config, grid: Grid | None) -> DenoiserCall:
        tokens, grid = kwargs["hidden_states"], grid or self.parse_grid(kwargs)
        timestep = kwargs["timestep"][0].float() * FlowSchedule.timestep_count
        return DenoiserCall(self.parse_output(tokens, grid), timestep, tokens.shape[1] - grid[0] * grid[1])

    def parse_output(self, output: Any, grid: Grid) -> torch.Tensor:
        return output[:, : grid[0] * grid[1]].transpose(1, 2).unflatten(2, grid)

    def format_output(self, prediction: torch.Tensor, output: Any) -> Any:
        tokens = flatten_latents(prediction).to(output.dtype)
        return torch.cat([tokens, output[:, tokens.shape[1] :]], dim=1)


def flatten_latents(latents: torch.Tensor) -> torch.Tensor:
    """Convert [B, C, h, w] to tokens in row-major order, [B, h * w, C]."""
    return latents.flatten(2).transpose(1, 2)


def create_position_ids(sizes: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return every coordinate of a grid whose axes have `sizes`, in row-major order: [N, len(sizes)]."""
    return torch.cartesian_prod(*(torch.arange(size, device=device) for size in sizes))


def get_true_cfg_scale(arguments: Config) -> float:
    """Return the CFG scale of a pipeline whose `true_cfg_scale` acts only with a negative prompt."""
    has_negative = any(
        arguments.get(key) is not None for key in ("negative_prompt", "negative_prompt_embeds")
    )
    return max(float(arguments.get("true_cfg_scale", 1)), 1.0) if has_negative else 1.0
