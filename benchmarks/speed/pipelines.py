"""diffusers' ControlNet, T2I-Adapter and stock pipelines for a Stable Diffusion 1.x base."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from anchorcomp.config.variants import SamplerSettings
from anchorcomp.model.base import convert_to_channels_last
from anchorcomp.model.families.sd1 import StableDiffusion
from anchorcomp.model.types import PromptEmbeddings
from benchmarks.speed.workload import DEVICE, DTYPE

CONTROLNET, T2I_ADAPTER, STOCK = "ControlNet", "T2I-Adapter", "stock"
_PIPELINES = {  # the class, and its component that holds the network
    CONTROLNET: ("StableDiffusionControlNetPipeline", "controlnet"),
    T2I_ADAPTER: ("StableDiffusionAdapterPipeline", "adapter"),
}
_CONTROLNET_EMBEDDING_CHANNELS = (16, 32, 96, 256)  # diffusers' default; each after the first halves the size


@dataclass(frozen=True)
class PipelineOptions:
    steps: int
    guidance: float
    solver: str = "sde-dpm++"
    guided_fraction: float = 1.0  # of the steps; the T2I-Adapter pipeline has no callback to end guidance
    conditioning_scale: float = 1.0
    guess_mode: bool = False  # ControlNet runs only in the prompted pass, so guidance amplifies it
    guides_control: bool = False  # as guess_mode, for both methods and without its scaling of layers

    @property
    def guided_step_count(self) -> int:
        return math.ceil(self.guided_fraction * self.steps) if self.guidance > 1 else 0

    @property
    def name(self) -> str:
        steps = f"{self.solver}-steps={self.steps}-guided={self.guided_step_count}"
        modes = "-guess" * self.guess_mode + "-control" * self.guides_control
        return f"{steps}-guidance={self.guidance:g}-scale={self.conditioning_scale:g}{modes}"


def create_control_network(method: str, unet: Any, downscale: int) -> Any:
    """Return an untrained, channels-last float32 network of `method` that takes a one-channel mask."""
    if method == CONTROLNET:
        channels = _CONTROLNET_EMBEDDING_CHANNELS[: downscale.bit_length()]
        network = diffusers.ControlNetModel.from_unet(
            unet, conditioning_embedding_out_channels=channels, conditioning_channels=1
        )
    elif hasattr(unet.down_blocks[0], "attentions"):
        network = diffusers.T2IAdapter(1, list(unet.config.block_out_channels), downscale_factor=downscale)
    else:  # as in SDXL, the UNet adds the first feature map after downsampling, and one to the mid block
        widths = [*unet.config.block_out_channels, unet.config.block_out_channels[-1]]
        network = diffusers.T2IAdapter(
            1, widths, downscale_factor=2 * downscale, adapter_type="full_adapter_xl"
        )
    convert_to_channels_last(network)
    return network.to(DEVICE)


def predict_with_control(
    unet: Any, network: Any, latents: Tensor, timesteps: Tensor, prompts: PromptEmbeddings, masks: Tensor
) -> Tensor:
    """Return the prediction of `unet` with `network`, in mixed precision as diffusers' scripts train."""
    with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
        if isinstance(network, diffusers.T2IAdapter):
            residuals = {"down_intrablock_additional_residuals": network(masks)}
        else:
            down, mid = network(latents, timesteps, prompts.tokens, masks, return_dict=False)
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
        return unet(latents, timesteps, prompts.tokens, **residuals).sample.float()


def load_pipeline(base: Path, dtype: torch.dtype = DTYPE) -> Any:
    """Load the frozen stock pipeline. The VAE is in `dtype` too."""
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(base, dtype=dtype).to(DEVICE)
    for network in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        network.requires_grad_(False)
    return pipeline


def load_tuned_pipeline(base: Path, method: str, weights_path: Path | None = None) -> Any:
    """Load the channels-last pipeline of `method`. Without `weights_path`, its network is untrained."""
    pipeline = load_pipeline(base)
    convert_to_channels_last(pipeline.unet)
    convert_to_channels_last(pipeline.vae)
    if method != STOCK:
        network = create_control_network(method, pipeline.unet, pipeline.vae_scale_factor)
        if weights_path:
            network.load_state_dict(load_file(weights_path))
        pipeline_class, name = _PIPELINES[method]
        components = {**pipeline.components, name: nn.Module.to(network, DTYPE).eval()}
        del components["image_encoder"]
        pipeline = getattr(diffusers, pipeline_class)(**components, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_images(
    pipeline: Any, options: PipelineOptions, prompts: Sequence[str], seeds: Sequence[int], masks: Tensor
) -> list[np.ndarray]:
    """Return uint8 images of the size of `masks`, [B, 1, H, W]. The stock pipeline uses only that size."""
    settings: Any = {"solver": options.solver, "spacing": "trailing", "steps": options.steps}
    family = StableDiffusion(pipeline.config, pipeline.scheduler.config)
    pipeline.scheduler = family.create_scheduler(SamplerSettings(**settings), (1, 1))

    def end_guidance(_: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Keep the prompted half of each batch, as diffusers' SDCFGCutoffCallback does for one image."""
        if index + 1 != options.guided_step_count:
            return {}
        pipeline._guidance_scale = 1.0
        return {name: tensor[-len(prompts) :] for name, tensor in tensors.items()}

    arguments: dict[str, Any] = {
        "callback_on_step_end": end_guidance,
        "callback_on_step_end_tensor_inputs": ["prompt_embeds"],
    }
    if "adapter" in pipeline.components:
        arguments = {"image": masks, "adapter_conditioning_scale": options.conditioning_scale}
    elif "controlnet" in pipeline.components:
        arguments["callback_on_step_end_tensor_inputs"].append("image")
        arguments |= {
            "image": masks,
            "controlnet_conditioning_scale": float(options.conditioning_scale),
            "guess_mode": options.guess_mode,
        }

    def remove_negative_control(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Zero the residuals in the negative half of the batch, for which the pipelines have no option."""
        if options.guides_control and len(args[0]) > len(prompts):
            for residuals in (value for name, value in kwargs.items() if "additional_residual" in name):
                for residual in [residuals] if isinstance(residuals, Tensor) else residuals:
                    residual[: len(prompts)] = 0

    with pipeline.unet.register_forward_pre_hook(remove_negative_control, with_kwargs=True):
        output = pipeline(
            list(prompts),
            height=masks.shape[2],
            width=masks.shape[3],
            num_inference_steps=options.steps,
            guidance_scale=options.guidance,
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            **arguments,
        )
    return [np.asarray(image) for image in output.images]
