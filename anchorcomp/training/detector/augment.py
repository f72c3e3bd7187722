"""Random geometric and photometric augmentation of a batch, computed on its device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from anchorcomp.composition.types import SKYLINE_COLUMNS
from anchorcomp.detectors.skyline import ROWS
from anchorcomp.model.base import Base

# The (height, width) through which each sixth of the augmented images is resampled; None keeps them sharp.
_RESOLUTIONS = (None, None, None, (64, 128), (64, 128), (32, 64))
_RECONSTRUCTED_FRACTION = 1 / 3
_RECONSTRUCTION_SIZE = (64, 128)


def augment_batch(
    images: Tensor, skylines: Tensor, size: int, photometric_fraction: float = 1.0, bases: Sequence[Base] = ()
) -> tuple[Tensor, Tensor]:
    """Return pixels [B, 3, size, size] in 0..1, and sky probabilities [B, ROWS, SKYLINE_COLUMNS].

    `images` is uint8 [B, 3, H, W]. `skylines` is [B, K, W]: K equally likely skylines, with 0 for no sky.
    All images get geometric augmentation, and `photometric_fraction` of them lighting and blur too.
    The last third passes through the VAE of one of `bases`, if there are any.
    """
    pixels, skylines = augment_geometry(images / 255, skylines, size)
    selected = np.s_[: math.ceil(photometric_fraction * len(pixels))]
    pixels[selected] = _augment_sharpness(
        _augment_lighting(pixels[selected], skylines[selected, skylines.shape[1] // 2])
    )
    if bases:
        count = math.ceil(_RECONSTRUCTED_FRACTION * len(pixels))
        pixels[-count:] = _reconstruct_images(pixels[-count:], bases[int(torch.randint(len(bases), ()))])
    pixels = _shade_edges(pixels)
    columns = F.interpolate(skylines, SKYLINE_COLUMNS, mode="nearest-exact")
    return pixels, _compute_sky_coverage(columns, ROWS).mean(1)


def augment_geometry(pixels: Tensor, skylines: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Crop, flip, tilt and add a water reflection. The tilt is a shear, so that columns stay vertical."""
    random = _RandomValues(pixels)
    median_skyline = skylines[:, skylines.shape[1] // 2]
    horizon = (
        median_skyline.where(median_skyline > 0, torch.nan)
        .nanmedian(1)
        .values.nan_to_num(0)[:, None, None, None]
    )

    target = random.sample_uniform(0.05, 0.95)
    max_height = torch.minimum(horizon / target, (1 - horizon) / (1 - target))
    height = (max_height * random.sample_uniform(0.7, 1)).clamp(0.25, 1)
    top = (horizon - target * height).clamp(min=0).minimum(1 - height)
    is_large_crop = random.sample_bernoulli(0.3) | (horizon == 0) | (horizon == 1)
    is_random_crop = random.sample_bernoulli(0.12)
    height = random.sample_uniform(0.3, 0.7).where(
        is_random_crop, random.sample_uniform(0.7, 1.2).clamp(max=1).where(is_large_crop, height)
    )
    top = (random.sample_uniform(0, 1) * (1 - height)).where(is_large_crop | is_random_crop, top)
    width = (height * random.sample_uniform(0.7, 2.2)).clamp(0.35, 1)

    steps = (torch.arange(size, device=pixels.device) + 0.5) / size
    x_offsets = (steps - 0.5) * (1 - 2 * random.sample_bernoulli(0.5).float())  # [B, 1, 1, size]
    x = random.sample_uniform(0, 1) * (1 - width) + width * (0.5 + x_offsets)
    top = top + x_offsets * height * random.sample_uniform(-0.2, 0.2) * random.sample_bernoulli(0.3)
    y = top + height * steps[:, None]  # [B, 1, size, size]
    lowest_edge = median_skyline.amax(1)[:, None, None, None].maximum(top.amax(3, keepdim=True))
    shore = (lowest_edge + random.sample_uniform(0.02, 0.15)).where(
        random.sample_bernoulli(0.1) & (horizon > 0), 2
    )
    grid = torch.stack([x.expand_as(y), y.minimum(2 * shore - y)], -1)[:, 0] * 2 - 1
    pixels = F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    pixels = pixels.where(y < shore, pixels * random.sample_uniform(0.6, 1))

    column = (x[:, 0] * skylines.shape[2]).long().clamp(0, skylines.shape[2] - 1)
    edges = skylines.gather(2, column.expand(-1, skylines.shape[1], -1))
    transformed = ((edges - top[:, 0]) / height[:, 0]).clamp(0, 1)
    return pixels, transformed.where((edges > 0) & (edges < 1), edges)


def _augment_lighting(pixels: Tensor, skyline: Tensor) -> Tensor:
    random, size = _RandomValues(pixels), pixels.shape[2]
    sky = _compute_sky_coverage(skyline[:, None], size)
    y = torch.linspace(0, 1, size, device=pixels.device)[:, None]
    near_horizon = torch.exp(
        -(((y - skyline.mean(1)[:, None, None, None]) / random.sample_uniform(0.1, 0.6)) ** 2)
    )
    warmth = 1 - torch.arange(3.0, device=pixels.device)[:, None, None]  # more red, less blue

    sunset = random.sample_bernoulli(0.15) * random.sample_uniform(0.2, 0.8)
    pixels = pixels * torch.exp(sunset * warmth * near_horizon)
    # Sky and ground lit separately: silhouettes, snow, and floodlit land under a night sky.
    region_log_gamma = random.sample_bernoulli(0.15) * (
        sky * random.sample_uniform(-0.6, 1.2) + (1 - sky) * random.sample_uniform(-0.9, 0.9)
    )
    pixels = pixels.clamp(1e-3, 1) ** torch.exp(region_log_gamma + random.sample_uniform(-0.4, 0.4))
    fog = random.sample_bernoulli(0.12) * random.sample_uniform(0.2, 0.7) * (0.6 + 0.4 * near_horizon)
    pixels = pixels.lerp(random.sample_uniform(0.6, 0.95), fog)

    saturation = random.sample_uniform(0.5, 1.6) * random.sample_bernoulli(0.88)
    pixels = pixels.mean(1, keepdim=True).lerp(pixels, saturation)
    contrast = random.sample_uniform(0.7, 1.3) + random.sample_bernoulli(0.08) * random.sample_uniform(
        0, 0.9
    )  # as with high guidance
    pixels = pixels.mean((1, 2, 3), keepdim=True).lerp(pixels, contrast)
    exposure = random.sample_uniform(0.12, 0.5).where(
        random.sample_bernoulli(0.1), random.sample_uniform(0.75, 1.2)
    )
    return pixels * exposure * random.sample_uniform(0.88, 1.12, channels=3)


def _augment_sharpness(pixels: Tensor) -> Tensor:
    """Add the blur, blotches and grain of small generated images."""
    random, size = _RandomValues(pixels), pixels.shape[2]
    for cells, strength in ((6, 0.05), (24, 0.03)):
        noise = torch.randn(len(pixels), 4, cells, cells, device=pixels.device)
        blotches = F.interpolate(noise[:, :1] + noise[:, 1:] / 2, size, mode="bilinear")
        pixels = pixels * (
            1 + blotches * 2 * random.sample_bernoulli(0.2) * random.sample_uniform(0, strength)
        )
    pixels = pixels + torch.randn_like(pixels) * random.sample_bernoulli(0.3) * random.sample_uniform(0, 0.04)
    parts = []
    for part, resolution in zip(pixels.clamp(0, 1).chunk(len(_RESOLUTIONS)), _RESOLUTIONS, strict=False):
        downscaled = F.interpolate(part, resolution, mode="bilinear", antialias=True) if resolution else part
        parts.append(F.interpolate(downscaled, size, mode="bilinear"))
    return (torch.cat(parts) * 255).round() / 255


@torch.no_grad()
def _reconstruct_images(pixels: Tensor, base: Base) -> Tensor:
    """Decode the latents of `pixels` with added noise, which stands for a denoiser's errors."""
    random = _RandomValues(pixels)
    resized = F.interpolate(pixels, _RECONSTRUCTION_SIZE, mode="bilinear", antialias=True)
    latents, _ = base.family.encode_image(base.vae, 2 * resized - 1)
    latents = latents + random.sample_uniform(0, 0.3) * latents.std() * torch.randn_like(latents)
    decoded = (base.family.decode_latents(base.vae, latents) + 1) / 2
    return F.interpolate(decoded.clamp(0, 1), pixels.shape[2:], mode="bilinear")


def _shade_edges(pixels: Tensor) -> Tensor:
    """Tint the frame's edges, as zero padding does in small generators. A shaded top edge is still sky."""
    random = _RandomValues(pixels)
    steps = (torch.arange(pixels.shape[2], device=pixels.device) + 0.5) / pixels.shape[2]
    distances = steps.minimum(1 - steps)
    opacity = torch.exp(-distances[:, None].minimum(2 * distances) / random.sample_uniform(0.01, 0.06))
    colour = random.sample_uniform(0.1, 0.7) + random.sample_uniform(-0.1, 0.1, channels=3)
    return pixels.lerp(colour, opacity * random.sample_bernoulli(0.3) * random.sample_uniform(0.2, 0.9))


def _compute_sky_coverage(skylines: Tensor, rows: int) -> Tensor:
    """Return the fraction of each cell above `skylines`: [B, K, W] -> [B, K, rows, W]."""
    return (skylines[:, :, None] * rows - torch.arange(rows, device=skylines.device)[:, None]).clamp(0, 1)


class _RandomValues:
    """Samples one value per image, shaped to broadcast over [B, C, H, W]."""

    def __init__(self, batch: Tensor) -> None:
        self._count, self._device = len(batch), batch.device

    def sample_uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        return torch.empty(self._count, channels, 1, 1, device=self._device).uniform_(low, high)

    def sample_bernoulli(self, probability: float) -> Tensor:
        return self.sample_uniform(0, 1) < probability
