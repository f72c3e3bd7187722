"""Stable Diffusion 1.5 and FLUX.2 klein 4B with random weights, and their presets' default adapters."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from anchorcomp.composition.types import Grid
from anchorcomp.conditions import get_condition
from anchorcomp.config.loader import load_settings
from anchorcomp.config.settings import Settings
from anchorcomp.model.families import ModelFamily
from anchorcomp.model.families.flux2 import Flux2Klein
from anchorcomp.model.families.sd1 import StableDiffusion
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.injection import AdaptedDenoiser
from benchmarks.speed.workload import DTYPE, META

KLEIN_4B: dict[str, Any] = {
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "joint_attention_dim": 7680,
    "guidance_embeds": False,
}
KLEIN_TOKEN_SIZE, KLEIN_TEXT_LENGTH = 16, 512
KLEIN_REDUCTION = 4  # of each side of the frame in the reduced form; the text shrinks by its square
ATTENTION_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out.0")


@dataclass(frozen=True)
class Architecture:
    title: str
    family: ModelFamily
    settings: Settings
    create_denoiser: Callable[[torch.device], Any]
    lora_layers: tuple[str, ...]  # the attention projections, as peft's `target_modules`
    text_length: int
    train_grid: Grid
    sample_grid: Grid
    batch_size: int  # of one training pass

    def create_model(self, denoiser: Any) -> AdaptedDenoiser:
        """Return `denoiser` with an untrained default adapter, which costs the same as a trained one."""
        condition = get_condition("horizon", self.settings.variants["placed"].adapter)
        adapter = Adapter(condition, AdapterShapes.from_denoiser(self.family, denoiser, condition.settings))
        return AdaptedDenoiser(self.family, denoiser, adapter, denoiser.device)

    def create_prompts(self, denoiser: Any, count: int, device: torch.device) -> PromptEmbeddings:
        shape = (count, self.text_length, self.family.get_text_width(denoiser))
        return PromptEmbeddings.from_tokens(torch.randn(shape, device=device))


def describe_sd15(
    config_directory: Path, train_size: tuple[int, int], sample_size: tuple[int, int]
) -> Architecture:
    """The sizes are a width and a height in pixels."""
    config = diffusers.UNet2DConditionModel.load_config(config_directory / "unet")
    family = StableDiffusion({}, diffusers.DDIMScheduler.load_config(config_directory / "scheduler"))
    settings = _load_preset(family.preset)
    return Architecture(
        "SD 1.5",
        family,
        settings,
        partial(_create_unet, config),
        ATTENTION_PROJECTIONS,
        text_length=77,
        train_grid=(train_size[1] // 8, train_size[0] // 8),
        sample_grid=(sample_size[1] // 8, sample_size[0] // 8),
        batch_size=settings.train.micro_batch,
    )


def describe_klein(*, is_reduced: bool) -> Architecture:
    """Return the distilled model at its preset's sizes, or a reduced form that a CPU can run.

    The reduced form has every block at its real width, but the blocks of a stack share one block's weights.
    It has a sixteenth of the image and text tokens, at the training frame and a batch of one.
    """
    settings = _load_preset("flux2-klein-distilled")
    reduction = KLEIN_REDUCTION if is_reduced else 1
    train_grid, sample_grid = (
        (frame.height // KLEIN_TOKEN_SIZE // reduction, frame.width // KLEIN_TOKEN_SIZE // reduction)
        for frame in (settings.train, settings.train if is_reduced else settings.generate)
    )
    output_layers = (
        f"single_transformer_blocks.{index}.attn.to_out" for index in range(KLEIN_4B["num_single_layers"])
    )
    return Architecture(
        f"klein 4B{' (reduced)' * is_reduced}",
        Flux2Klein({"is_distilled": True}, {"use_dynamic_shifting": True}),
        settings,
        partial(_create_klein, is_reduced),
        (*ATTENTION_PROJECTIONS, "to_qkv_mlp_proj", *output_layers),
        text_length=KLEIN_TEXT_LENGTH // reduction**2,
        train_grid=train_grid,
        sample_grid=sample_grid,
        batch_size=1 if is_reduced else settings.train.micro_batch,
    )


def _load_preset(name: str) -> Settings:
    with tempfile.TemporaryDirectory() as directory:
        return load_settings([f"preset={name}", f"out={directory}"])


def _create_unet(config: dict[str, Any], device: torch.device) -> Any:
    with device:
        return nn.Module.to(diffusers.UNet2DConditionModel.from_config(config), DTYPE).eval()


def _create_klein(shares_weights: bool, device: torch.device) -> Any:
    with META:
        denoiser = diffusers.Flux2Transformer2DModel(**KLEIN_4B)
    weights: dict[str, torch.Tensor] = {}
    tensors: dict[str, torch.Tensor] = {}
    for name, parameter in denoiser.named_parameters():
        key = re.sub(r"blocks\.\d+", "blocks", name) if shares_weights else name
        if key not in tensors:
            tensor = torch.empty(parameter.shape, dtype=DTYPE, device=device)
            tensors[key] = tensor.uniform_(-0.02, 0.02) if tensor.ndim > 1 else tensor.fill_(1)
        weights[name] = tensors[key]
    denoiser.load_state_dict(weights, assign=True)
    return denoiser.eval()
