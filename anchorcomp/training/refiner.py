"""Trains a refiner on an experiment's photos. It needs the base, and no other adapter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, mse_loss, normalize
from torch.utils.data import Dataset

from anchorcomp.conditions.base import EncodePrompt
from anchorcomp.config.refine import MSE, RefineSettings
from anchorcomp.config.settings import Settings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.annotations.store import read_experiment_photos
from anchorcomp.data.images import read_trimmed_image
from anchorcomp.evaluation.refiner import halve_image
from anchorcomp.model.base import Base, convert_to_pixels
from anchorcomp.model.checkpoint import compute_base_digest
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.refine.model import (
    ADAPTER_SETTINGS,
    Refiner,
    RefinerConfig,
    compute_haar_bands,
    write_refiner,
)
from anchorcomp.refine.tiles import Tile, TileInputs, TileSource
from anchorcomp.training.muon import Muon
from anchorcomp.training.runs import TrainingRun
from anchorcomp.training.trainer import OptimizationConfig, Trainer
from anchorcomp.utils.device import select_dtype, translate_oom_error
from anchorcomp.utils.errors import require
from anchorcomp.utils.hub import to_portable_path
from anchorcomp.utils.progress import Progress

WEIGHT_DECAY = 0.01
# Examples cycle TILES_PER_PHOTO times through PHOTO_POOL_SIZE decoded photos, which saves most decoding.
PHOTO_POOL_SIZE = 64
TILES_PER_PHOTO = 4
MAX_LATENT_NOISE_STD = 0.2  # of the noise that simulates a sampler's errors
SKYLINE_WEIGHT = 2.0  # added to the fidelity loss's weight of 1 along the skyline
TEXTURE_FILTER_COUNT = 48
TEXTURE_KERNEL_SIZE = 3
TEXTURE_WINDOW = 4  # wavelet coefficients; the loss ignores where detail lies within this window
TEXTURE_EPSILON = 1e-3  # under the square root that makes faint ripples in a clear sky count
_FIRST_GROUND_REGION = len(ADAPTER_SETTINGS.places) // 2


@translate_oom_error(
    "training the refiner",
    "Lower train.micro_batch or refine.tile, or set train.gradient_checkpointing=true.",
)
def train_refiner(settings: Settings, ablation: str, run: TrainingRun, progress: Progress) -> None:
    """Train the refiner with `ablation` and write it as the result of `run`. Every process calls this."""
    train, refine = settings.train, settings.refine
    tile_size = refine.compute_tile_size(train.width, train.height)
    all_photos = [photo for photo in read_experiment_photos(settings) if photo.split == "train"]
    photos = [photo for photo in all_photos if min(photo.width, photo.height) >= tile_size]
    require(
        bool(photos),
        f"None of the {len(all_photos)} training photos contains a tile of {tile_size}x{tile_size}, and the "
        "refiner cannot learn from enlarged photos. Lower refine.tile, or add larger photos.",
    )
    trainer = Trainer.from_run(run, train, progress)  # DeepSpeed would flatten the matrices that Muon needs
    trainer.log_message(
        f"Training on {len(photos)} of {len(all_photos)} photos: those of at least {tile_size}x{tile_size}."
    )
    base = Base(settings.base_source, trainer.device, quantization=settings.quantization)
    torch.manual_seed(train.seed)
    refiner = Refiner(base, ablation, select_dtype(trainer.device, refine.precision))
    refiner.adapter.initialize_from_base(refiner.model.denoiser)
    if train.gradient_checkpointing:
        refiner.model.denoiser.enable_gradient_checkpointing()
        refiner.vae.enable_gradient_checkpointing()
    base.encode_prompt([""])  # loads the text encoder before the prefetch thread needs it
    trainer.fit(
        refiner.adapter,
        RefinerLoss(refiner, refine),
        Muon([tensor for tensor in refiner.adapter.parameters() if tensor.requires_grad], WEIGHT_DECAY),
        TileDataset(photos, settings, tile_size, base.encode_prompt),
        OptimizationConfig(
            steps=refine.steps,
            batch_size=refine.batch,
            learning_rate=refine.learning_rate,
            warmup_steps=refine.steps // 20,
            max_micro_batch_size=train.micro_batch,
            seed=train.seed,
        ),
        hyperparameters={"ablation": ablation, "tile": tile_size, "texture": refine.texture},
    )
    if trainer.is_main_process:
        config = RefinerConfig(
            base=to_portable_path(settings.base_source, run.install_directory),
            base_digest=compute_base_digest(settings.base_source),
            tile=tile_size,
            ablation=ablation,
            photos=len(photos),
            steps=refine.steps,
        )
        with run.write_result() as directory:
            write_refiner(directory, config, refiner.adapter.export_weights())
    trainer.wait_for_processes()


class TileExample(NamedTuple):
    inputs: TileInputs
    target: Tensor  # [3, tile_size, tile_size]
    prompt: PromptEmbeddings
    example_index: int


class TileDataset(Dataset[TileExample]):
    """Random tiles of `photos`, whose short sides must be at least `tile_size`, with half-size inputs."""

    def __init__(
        self, photos: Sequence[Photo], settings: Settings, tile_size: int, encode_prompt: EncodePrompt
    ) -> None:
        self._photos, self._settings, self._tile_size = photos, settings, tile_size
        self._encode_prompt = encode_prompt
        self._permutation = np.random.default_rng(settings.train.seed).permutation(len(photos))
        self._load_cached: Callable[[int], tuple[np.ndarray, TileSource, PromptEmbeddings]]
        self._load_cached = lru_cache(PHOTO_POOL_SIZE)(self._load_photo)

    def __getitem__(self, index: int) -> TileExample:
        pool_index, input_size = index // (PHOTO_POOL_SIZE * TILES_PER_PHOTO), self._tile_size // 2
        rgb, source, prompt = self._load_cached(pool_index * PHOTO_POOL_SIZE + index % PHOTO_POOL_SIZE)
        rng = np.random.default_rng([self._settings.train.seed, index])
        top, left = (int(rng.integers(length - input_size + 1)) for length in source.rgb.shape[:2])
        target = convert_to_pixels(Tile(2 * left, 2 * top, self._tile_size).crop_array(rgb)[None])[0]
        return TileExample(source.create_inputs(Tile(left, top, input_size)), target, prompt, index)

    def _load_photo(self, photo_index: int) -> tuple[np.ndarray, TileSource, PromptEmbeddings]:
        """Return a photo at the scale of an upscaled image (never enlarged), its input and its caption."""
        photo = self._photos[int(self._permutation[photo_index % len(self._photos)])]
        generate, short_side = self._settings.generate, min(photo.width, photo.height)
        cover_scale = 2 * max(generate.width / photo.width, generate.height / photo.height)
        scale = min(max(cover_scale, self._tile_size / short_side), 1)
        decoded = read_trimmed_image(self._settings.photo_directory / photo.file, round(short_side * scale))
        width, height = round(photo.width * scale), round(photo.height * scale)
        resized = Image.fromarray(decoded).resize((width, height), Image.Resampling.LANCZOS)
        rgb = np.array(resized)[: height // 2 * 2, : width // 2 * 2]
        source = TileSource(halve_image(rgb), photo_index, is_generated=photo_index % 2 == 1)
        return rgb, source, self._encode_prompt([photo.caption]).to(torch.device("cpu"))


@dataclass(frozen=True)
class RefinerLoss:
    """Fidelity on the low Haar band and texture on the high bands, or squared error for that ablation."""

    refiner: Refiner
    settings: RefineSettings

    def __call__(self, batch: tuple[TileInputs, Tensor, PromptEmbeddings, Sequence[int]]) -> Tensor:
        """Return the loss of `batch`, which has the collated fields of `TileExample`."""
        refiner, (inputs, target, prompts, example_indices) = self.refiner, batch
        sky = refiner.rasterize_regions(inputs)[:, : _FIRST_GROUND_REGION - 1].sum(1, keepdim=True)
        degraded = self._simulate_sampling_errors(inputs.pixels, example_indices)
        inputs = inputs._replace(
            pixels=inputs.pixels.lerp(degraded, sky * inputs.is_generated[:, None, None, None])
        )
        prediction = refiner.upscale_tiles(inputs, prompts)
        if refiner.ablation == MSE:
            return mse_loss(prediction, target)
        regions = refiner.rasterize_regions(refiner.apply_ablation(inputs))
        skyline = regions[:, _FIRST_GROUND_REGION - 1 : _FIRST_GROUND_REGION + 1].sum(1, keepdim=True)
        weights = 1 + SKYLINE_WEIGHT * interpolate(skyline, scale_factor=2)
        step_index = example_indices[0] // self.settings.batch
        fidelity, texture = compute_wavelet_losses(prediction, target, weights, seed=step_index)
        return fidelity + self.settings.texture * texture

    @torch.no_grad()
    def _simulate_sampling_errors(self, pixels: Tensor, seeds: Sequence[int]) -> Tensor:
        """Return `pixels` decoded from latents with added white and low-pass noise.

        Only the sky of the result is used. On the ground such errors resemble texture, and a refiner that
        learns to remove them there oversmooths.
        """
        latents = self.refiner.encode_pixels(pixels)
        errors = []
        for seed in seeds:
            generator = torch.Generator().manual_seed(seed)
            fine, coarse = torch.randn(2, *latents.shape[1:], generator=generator)
            amplitudes = torch.rand(2, generator=generator)
            errors.append(amplitudes[0] * fine + amplitudes[1] * 2 * avg_pool2d(coarse, 3, 1, 1))
        noise = MAX_LATENT_NOISE_STD * torch.stack(errors).to(latents, non_blocking=True)
        return self.refiner.decode_latents(latents + noise).clamp(-1, 1)


def compute_wavelet_losses(
    prediction: Tensor, target: Tensor, fidelity_weights: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the fidelity and texture losses of two [B, 3, H, W]. `fidelity_weights` are [B, 1, H, W].

    Texture is the local mean of random filters' rectified responses to the high bands (Ustyuzhaninov et al.,
    2016). The filters also see the low band's edges, which ties the detail's sign to them. `seed` selects the
    filters and the grid's offset: with a fixed grid or plain energies, a checkerboard would pass as texture.
    """
    generator = torch.Generator().manual_seed(seed)
    top, left = torch.randint(2, (2,), generator=generator).tolist()
    window = (..., slice(top, prediction.shape[2] - top), slice(left, prediction.shape[3] - left))
    filters = normalize(torch.randn(TEXTURE_FILTER_COUNT, 12 * TEXTURE_KERNEL_SIZE**2, generator=generator))
    filters = filters.to(prediction, non_blocking=True)
    filters = filters.unflatten(1, (-1, TEXTURE_KERNEL_SIZE, TEXTURE_KERNEL_SIZE))

    def compute_texture(low: Tensor, high: Tensor) -> Tensor:
        edges = low - avg_pool2d(low, 3, 1, 1, count_include_pad=False)
        bands = torch.cat([high, edges], dim=1).contiguous(memory_format=torch.channels_last)
        responses = conv2d(bands, filters, padding="same").relu()
        return (avg_pool2d(responses, TEXTURE_WINDOW, ceil_mode=True) + TEXTURE_EPSILON).sqrt()

    predicted_bands, target_bands = compute_haar_bands(prediction[window]), compute_haar_bands(target[window])
    fidelity = (avg_pool2d(fidelity_weights[window], 2) * (predicted_bands[0] - target_bands[0]).abs()).mean()
    return fidelity, (compute_texture(*predicted_bands) - compute_texture(*target_bands)).abs().mean()
