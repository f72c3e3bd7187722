"""The refiner: one adapted pass of the base over an enlarged tile, then a head that adds fine detail."""

import re
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pixel_shuffle

from anchorcomp.conditions.horizon import HorizonCondition
from anchorcomp.config.refine import NO_ANCHOR, NO_BASE
from anchorcomp.config.variants import AdapterSettings
from anchorcomp.model.base import Base
from anchorcomp.model.families import ModelFamily
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.refine.tiles import NOISE_CHANNELS, TileInputs
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.injection import AdaptedDenoiser
from anchorcomp.steering.serialization import WeightsFormat
from anchorcomp.utils.errors import require

VERSION = 1  # of refiner.json and refiner.safetensors; it also fixes the architecture and the constants below
ADAPTER_SETTINGS = AdapterSettings(  # `places` are fractions of a tile
    frequencies=4, places=[-0.7, -0.24, -0.08, 0.08, 0.24, 0.7], outline=True, blocks=["up"], lora_dropout=0
)
TIMESTEP = 200
PREDICTION_SCALE = 0.25  # of the UNet's prediction, when it is subtracted from the latent
HEAD_WIDTH = 48
HEAD_BLOCK_COUNT = 3
BLUR_SIZES = (3, 7, 15)  # pixels
BAND_COUNT = 12  # four Haar bands for each colour
GAIN_COUNT = 2 * len(BLUR_SIZES)  # for luminance and for chrominance
DETAIL_SCALE = 16  # brings low-amplitude detail to the scale of the head's other inputs
# The inverse of `migrate_weights`: a refiner's file keeps the tensor names of adapter format 2.
_STORED_NAMES = (
    (r"^layers\.(.*)\.attention\.", r"unet.\1.processor."),
    (r"^layers\.", "unet."),
    (r"^encoder\.", "condition."),
    (r"^skyline_prior\.", "condition.outliner."),
    (r"^latent_prior\.", "primer."),
)


@dataclass(frozen=True, kw_only=True)
class RefinerConfig:
    """The content of refiner.json."""

    base: str  # the hub name or directory that it was trained on
    base_digest: str
    tile: int
    ablation: str  # empty for the complete refiner
    photos: int
    steps: int


_FORMAT = WeightsFormat(
    "refiner", RefinerConfig, VERSION, "Train one with `anchorcomp train refine.steps=1000`."
)
write_refiner, read_refiner = _FORMAT.write, _FORMAT.read


def check_refiner_family(family: ModelFamily, base_source: str) -> None:
    """Raise UserError unless the refiner can run on `family`, the family of `base_source`."""
    require(
        family.has_cross_attention,
        f"The refiner needs a UNet base, and base={base_source} is {family.title}. "
        "Use a Stable Diffusion base, or set refine.steps=0 and omit --upscale.",
    )


def compute_haar_bands(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Split [B, C, H, W] into the low band, [B, C, H/2, W/2], and the high bands, [B, 3C, H/2, W/2]."""
    a, b, c, d = (pixels[..., row::2, column::2] for row in (0, 1) for column in (0, 1))
    return (a + b + c + d) / 4, torch.cat([a - b + c - d, a + b - c - d, a - b - c + d], dim=1) / 4


class DetailHead(nn.Module):
    """Predicts a local gain for the existing detail, and new detail. Untrained, it returns zero."""

    def __init__(self, hint_channels: int) -> None:
        super().__init__()
        self.first = _create_conv(2 * BAND_COUNT + 3 * len(BLUR_SIZES) + hint_channels, HEAD_WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                _create_conv(HEAD_WIDTH, HEAD_WIDTH), nn.SiLU(), _create_conv(HEAD_WIDTH, HEAD_WIDTH)
            )
            for _ in range(HEAD_BLOCK_COUNT)
        )
        self.last = _create_conv(HEAD_WIDTH, BAND_COUNT + GAIN_COUNT)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, enlarged: Tensor, base_delta: Tensor, hints: Tensor) -> Tensor:
        """Return the residual for `enlarged`, [B, 3, H, W], which the base's pass changed by `base_delta`.

        `hints`, [B, hint_channels, H/2, W/2], have the resolution at which the head computes.
        """
        pyramid = [enlarged, *(_blur_pixels(enlarged, size) for size in BLUR_SIZES)]
        details = [sharp - blurred for sharp, blurred in pairwise(pyramid)]
        (low, high), (low_delta, high_delta) = compute_haar_bands(enlarged), compute_haar_bands(base_delta)
        pooled_details = avg_pool2d(torch.cat(details, dim=1), 2)
        features = torch.cat(
            [low, DETAIL_SCALE * high, DETAIL_SCALE * pooled_details, 2 * low_delta, 4 * high_delta, hints],
            dim=1,
        )
        hidden = self.first(features.contiguous(memory_format=torch.channels_last))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        new_detail, gains = self.last(hidden).float().split([BAND_COUNT, GAIN_COUNT], dim=1)
        luminances = [detail.mean(1, keepdim=True).expand_as(detail) for detail in details]
        components = torch.stack(
            [*luminances, *map(torch.sub, details, luminances)], dim=1
        )  # [B, G, 3, H, W]
        gains = interpolate(gains.tanh(), scale_factor=2, mode="bilinear")
        return 0.03 * pixel_shuffle(new_detail, 2) + (gains[:, :, None] * components).sum(1)


class RefinerAdapter(Adapter):
    """Every tensor of a refiner: a horizon adapter and the detail head."""

    def __init__(self, shapes: AdapterShapes) -> None:
        super().__init__(HorizonCondition(ADAPTER_SETTINGS), shapes)
        self.head = DetailHead(NOISE_CHANNELS + self.condition.region_type_count + 1)

    def export_weights(self) -> dict[str, Tensor]:
        """Return the tensors under the names of refiner.safetensors, which `load_weights` accepts."""
        weights = {}
        for name, tensor in self.get_weights().items():
            for pattern, replacement in _STORED_NAMES:
                name = re.sub(pattern, replacement, name)
            weights[name] = tensor
        return weights


class Refiner:
    """An untrained `adapter` on the frozen UNet and VAE of `base`. The UNet and head compute in `dtype`."""

    def __init__(self, base: Base, ablation: str, dtype: torch.dtype) -> None:
        check_refiner_family(base.family, base.source)
        unet = base.load_denoiser(dtype)
        shapes = AdapterShapes.from_denoiser(base.family, unet, ADAPTER_SETTINGS)
        if ablation == NO_BASE:
            shapes = AdapterShapes(shapes.text_width, shapes.latent_channels)
        self.adapter = RefinerAdapter(shapes)
        if ablation == NO_BASE:
            self.adapter.requires_grad_(False).head.requires_grad_(True)
        self.model = AdaptedDenoiser(base.family, unet, self.adapter, base.device).eval()
        self.family, self.vae, self.ablation = base.family, base.vae, ablation

    def upscale_tiles(self, inputs: TileInputs, prompts: PromptEmbeddings) -> Tensor:
        """Return a batch of tiles at twice their size: [B, 3, 2 * size, 2 * size], about -1 to 1."""
        inputs = self.apply_ablation(inputs)
        enlarged = interpolate(inputs.pixels, scale_factor=2, mode="bicubic")
        base_delta = torch.zeros_like(enlarged)
        if self.ablation != NO_BASE:
            latents = self.encode_pixels(enlarged)
            timesteps = torch.full((len(latents),), TIMESTEP, device=latents.device)
            prediction = self.model(
                latents, timesteps, prompts, inputs.condition, inputs.condition_mask, inputs.crop
            )
            base_delta = self.decode_latents(latents - PREDICTION_SCALE * prediction) - enlarged
        source_sign = (2.0 * inputs.is_generated - 1)[:, None, None, None].expand_as(inputs.noise[:, :1])
        hints = torch.cat([inputs.noise / 2, self.rasterize_regions(inputs), source_sign], dim=1)
        dtype = self.model.compute_dtype
        with torch.autocast(enlarged.device.type, dtype, enabled=dtype != torch.float32):
            return enlarged + self.adapter.head(enlarged, base_delta, hints)

    def rasterize_regions(self, inputs: TileInputs) -> Tensor:
        """Return each region's weight at each pixel, [B, regions, size, size], or zero without a horizon."""
        grid = inputs.pixels.shape[2], inputs.pixels.shape[3]
        weights = self.adapter.condition.rasterize_regions(inputs.condition, grid)
        return weights.movedim(-1, 1) * inputs.condition_mask[:, None, None, None]

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.family.encode_image(self.vae, pixels.contiguous(memory_format=torch.channels_last))[0]

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.family.decode_latents(self.vae, latents.contiguous(memory_format=torch.channels_last))

    def apply_ablation(self, inputs: TileInputs) -> TileInputs:
        """Return `inputs`, with the condition dropped if this is the refiner without an anchor."""
        return inputs._replace(condition_mask=inputs.condition_mask & (self.ablation != NO_ANCHOR))


def _blur_pixels(pixels: Tensor, size: int) -> Tensor:
    for shape in ((size, 1), (1, size)):
        pixels = avg_pool2d(pixels, shape, 1, (shape[0] // 2, shape[1] // 2), count_include_pad=False)
    return pixels


def _create_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)
