"""The interface that hides the differences between model families."""

__lazy_modules__ = ["torch", "anchorcomp.model.schedules", "anchorcomp.model.types"]

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from anchorcomp.config.variants import SamplerSettings, Variant
from anchorcomp.model.schedules import NoiseSchedule
from anchorcomp.model.types import DenoiserCall, PromptEmbeddings

Config = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int]]
Grid = tuple[int, int]  # rows and columns
# How a stock pipeline batches the two predictions of classifier-free guidance (CFG).
CfgLayout = Literal["negative_first", "positive_first", "separate"]


class Site(NamedTuple):
    """A layer to whose output a residual adapter can add."""

    name: str  # as `denoiser.get_submodule` takes it
    channels: int
    # "spatial": [B, C, H, W]. The others are [B, tokens, C], or a tuple that ends with such a tensor.
    layout: Literal["spatial", "image_first", "text_first"]


class ModelFamily(ABC):
    """Encodes, denoises and decodes with the components of one kind of diffusers pipeline.

    In every family, latents are normalised and shaped [B, C, h, w], with one cell for each position of the
    denoiser's finest grid. Predictions have the same shape and follow the family's `NoiseSchedule`.
    """

    name: str  # stored in adapter.json
    title: str
    preset: str  # that has this family's sampler and sizes
    pipeline_classes: tuple[str, ...]  # that `attach` accepts; a base is saved as the first
    denoiser_name: str  # the pipeline's component
    patch_size = 1  # cells of the VAE's output along one side of a latent cell
    has_cross_attention: bool  # whether the decoupled and concat branches, LoRA and the refiner apply
    starts_from_pure_noise: bool  # whether the first timestep has no signal, so that a latent prior is void
    cfg_layout: CfgLayout

    def __init__(self, pipeline_config: Config, scheduler_config: Config) -> None:
        self.pipeline_config, self.scheduler_config = pipeline_config, scheduler_config

    @property
    def uses_cfg(self) -> bool:
        """False for a distilled model, which makes one pass a step."""
        return True

    @classmethod
    def identify_single_file(cls, shapes: Shapes) -> str | None:
        """Return the hub name of the pipeline that a single-file checkpoint belongs to, if of this family.

        `shapes` are the file's tensor shapes by name, without the prefix "model.diffusion_model.".
        """
        return None

    @abstractmethod
    def check_configs(self, denoiser_config: Config, description: str) -> None:
        """Raise UserError, starting with `description`, if this package would misread the base."""

    @abstractmethod
    def check_variant(self, variant: Variant, key: str) -> None:
        """Raise UserError if `variant`, whose settings are under `key`, cannot run on this family."""

    def get_downscale(self, vae_config: Config) -> int:
        """Return the pixels along one side of a latent cell."""
        return int(self.patch_size * 2 ** (len(vae_config["block_out_channels"]) - 1))

    def get_level_count(self, denoiser: Any) -> int:
        """Return the number of resolutions in `denoiser`, each half the one before."""
        return 1

    def get_latent_channels(self, denoiser: Any) -> int:
        return int(denoiser.config.in_channels)

    @abstractmethod
    def get_text_width(self, denoiser: Any) -> int: ...

    @abstractmethod
    def list_sites(self, denoiser: Any) -> list[Site]:
        """Return the layers that a residual adapter may use, in the order in which they run."""

    @abstractmethod
    def create_schedule(self) -> NoiseSchedule: ...

    @abstractmethod
    def create_scheduler(self, settings: SamplerSettings, grid: Grid) -> Any:
        """Return a diffusers scheduler with its timesteps set for `settings` and latents of size `grid`."""

    @abstractmethod
    def create_stock_scheduler(
        self, scheduler_class: Any, config: Config, settings: SamplerSettings, grid: Grid
    ) -> Any:
        """Return a `scheduler_class` for this base with its timesteps set. `config` overrides its options."""

    def check_scheduler(self, scheduler: Any) -> None:  # noqa: B027
        """Raise UserError unless `scheduler` has the timesteps that this family's adapters are trained on."""

    @abstractmethod
    def encode_prompt(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> PromptEmbeddings:
        """Encode `prompts` with `pipeline`, which needs only its text encoders and tokenizers."""

    def get_latent_statistics(self, vae: Any) -> tuple[Any, Any]:
        """Return the mean and standard deviation that normalise `vae`'s patched output."""
        return 0.0, 1 / vae.config.scaling_factor

    def encode_image(self, vae: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the latents' mean and standard deviation for `pixels`, [B, 3, H, W] in [-1, 1]."""
        encoded = vae.encode(pixels.to(vae.dtype))
        if "latent_dist" in encoded:
            moments = encoded.latent_dist.mean, encoded.latent_dist.std
        else:  # AutoencoderTiny is deterministic
            moments = encoded.latents, torch.zeros_like(encoded.latents)
        # Flattening merges a video VAE's frame axis, whose length is 1.
        mean, std = (
            torch.pixel_unshuffle(moment.float().flatten(2, -2), self.patch_size) for moment in moments
        )
        shift, scale = (torch.as_tensor(value).to(mean) for value in self.get_latent_statistics(vae))
        return (mean - shift) / scale, std / scale

    def denormalize_latents(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        shift, scale = (torch.as_tensor(value).to(latents) for value in self.get_latent_statistics(vae))
        return torch.pixel_shuffle(latents * scale + shift, self.patch_size)

    def decode_latents(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        """Return pixels, [B, 3, H, W] in [-1, 1]."""
        return vae.decode(self.denormalize_latents(vae, latents).to(vae.dtype)).sample.float()

    def sample_noise(self, channels: int, grid: Grid, generator: torch.Generator) -> torch.Tensor:
        """Return the noise that the stock pipeline draws from `generator`: [1, channels, *grid]."""
        size = self.patch_size
        noise = torch.randn(1, channels // size**2, size * grid[0], size * grid[1], generator=generator)
        return torch.pixel_unshuffle(noise, size)

    @abstractmethod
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
        """Run `denoiser` once. `timesteps` are [B].

        `guidance` is for a model that takes its guidance scale as an input. `crops`, [B, 6], is for one that
        takes each photo's height and width, then the crop's top, left, height and width, in pixels.
        """

    def rescale_guidance(self, guided: torch.Tensor, conditional: torch.Tensor) -> torch.Tensor:
        """Apply what the stock pipeline always does to a prediction after CFG."""
        return guided

    # The remaining methods read the calls of a stock pipeline, for `attach`.

    def get_cfg_scale(self, pipeline: Any, arguments: Config) -> float:
        """Return `s` of the `negative + s * (positive - negative)` that the running `pipeline` computes."""
        has_cfg = getattr(pipeline, "do_classifier_free_guidance", False)
        return float(pipeline.guidance_scale) if has_cfg else 1.0

    def get_guidance_arguments(self, scale: float) -> dict[str, Any]:
        """Return the stock pipeline's arguments that mean `sampler.text_guidance=scale`."""
        return {"guidance_scale": scale}

    @abstractmethod
    def parse_call(self, args: Sequence[Any], kwargs: Config, grid: Grid | None) -> DenoiserCall:
        """Read the arguments of a denoiser call. `grid` is that of an earlier call in the same run."""

    def parse_prompts(self, args: Sequence[Any], kwargs: Config) -> PromptEmbeddings:
        return PromptEmbeddings.from_tokens(kwargs["encoder_hidden_states"])

    @abstractmethod
    def parse_output(self, output: Any, grid: Grid) -> torch.Tensor:
        """Return the prediction in the first element, `output`, of the denoiser's result."""

    @abstractmethod
    def format_output(self, prediction: torch.Tensor, output: Any) -> Any:
        """Return `output` with its prediction replaced. The inverse of `parse_output`."""
