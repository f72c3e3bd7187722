"""Trains the small base on an experiment's photos: the autoencoder, then the denoiser."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from anchorcomp.config.settings import Settings
from anchorcomp.config.variants import RecipeSettings
from anchorcomp.data.annotations.store import read_experiment_photos
from anchorcomp.model.base import convert_to_pixels
from anchorcomp.model.families import ModelFamily, list_families
from anchorcomp.training.datasets import DenoisingDataset, DenoisingLoss
from anchorcomp.training.muon import Muon
from anchorcomp.training.runs import TrainingRun
from anchorcomp.training.small_base import components
from anchorcomp.training.small_base.denoisers import SmallTransformer, SmallUNet
from anchorcomp.training.trainer import OptimizationConfig, Trainer
from anchorcomp.training.views import read_views
from anchorcomp.utils.errors import require
from anchorcomp.utils.progress import Progress

MAX_PHOTOS = 20_000  # all are held in memory
MAX_SCALING_PHOTOS = 256  # that determine the latents' scaling factor
PATCH_SIZE = 32
VAE_BATCH_SIZE = 16
VAE_LEARNING_RATE = 2e-3
LATENT_NOISE_STD = 0.03  # makes the decoder robust to the denoiser's errors
LATENT_PENALTY = 0.02  # keeps the encoder from scaling its output up to evade that noise
WEIGHT_DECAY = 0.01
# Most crops show a horizon, at any height. A model this small learns no layout from sky or ground alone.
RECIPE = RecipeSettings(crop="random", even_share=0.75, min_confidence=0.5)
_MODEL_CLASSES: dict[str, type[SmallUNet | SmallTransformer]] = {
    "sd1": SmallUNet,
    "z-image": SmallTransformer,
}


class PatchDataset(Dataset[Tensor]):
    """Random square patches of uint8 `images`, as [3, size, size] in [-1, 1]."""

    def __init__(self, images: Sequence[np.ndarray], seed: int) -> None:
        self._images, self._seed = images, seed
        self._size = min(PATCH_SIZE, *(min(image.shape[:2]) for image in images))

    def __getitem__(self, index: int) -> Tensor:
        rng = np.random.default_rng([self._seed, index])
        image = self._images[int(rng.integers(len(self._images)))]
        top, left = (rng.integers(length - self._size + 1) for length in image.shape[:2])
        return convert_to_pixels(image[None, top : top + self._size, left : left + self._size])[0]


def train_small_base(settings: Settings, run: TrainingRun, progress: Progress) -> None:
    """Train the base of `settings.small_base` and write it, as a diffusers directory, as `run`'s result."""
    small_base = settings.small_base
    all_photos = [photo for photo in read_experiment_photos(settings) if photo.split == "train"]
    require(bool(all_photos), "There are no training photos for the small base. See audit.html.")
    photos = sorted(all_photos, key=lambda photo: photo.sha)[:MAX_PHOTOS]
    trainer = Trainer.from_run(run, settings.train, progress)
    trainer.log_message(f"Training on {len(photos)} of {len(all_photos)} photos.")
    views, downscale = {}, components.DOWNSCALE * list_families()[small_base.family].patch_size
    for done, photo in enumerate(photos, 1):
        views[photo.sha] = read_views(settings.photo_directory, photo, settings.train, downscale)
        progress("photos read", done, len(photos))

    tokenizer = components.create_tokenizer(photo.caption for photo in photos)
    torch.manual_seed(small_base.seed)
    vae = components.create_vae().to(memory_format=torch.channels_last)
    model = _MODEL_CLASSES[small_base.family](small_base, tokenizer, vae, trainer.device)
    family, encode_caption = model.family, cache(model.encode_caption)
    config = OptimizationConfig(
        steps=small_base.steps,
        batch_size=small_base.batch,
        learning_rate=small_base.learning_rate,
        warmup_steps=min(small_base.steps, small_base.vae_steps) // 20,
        seed=small_base.seed,
    )

    trainer.fit(
        vae,
        partial(compute_reconstruction_loss, vae),
        Muon(vae.parameters()),
        PatchDataset([images[0] for images in views.values()], small_base.seed),
        replace(
            config, steps=small_base.vae_steps, batch_size=VAE_BATCH_SIZE, learning_rate=VAE_LEARNING_RATE
        ),
        checkpoint_name="vae",
        unit="autoencoder steps",
    )
    latents = _calibrate_and_encode(family, vae, views, small_base.latent_deviation)
    dataset = DenoisingDataset(
        photos,
        lambda photo, view_index: latents[photo.sha][view_index],
        lambda photo: encode_caption(photo.caption if photo else ""),
        settings.train,
        RECIPE,
        downscale=downscale,
        seed=small_base.seed,
    )
    trainer.fit(
        model,
        DenoisingLoss(model, family.create_schedule().to(trainer.device), small_base.noise_weight),
        Muon([weight for weight in model.parameters() if weight.requires_grad], WEIGHT_DECAY),
        dataset,
        config,
        checkpoint_name="unet",
        unit="denoiser steps",
    )

    vae.to(memory_format=torch.contiguous_format)
    with run.write_result() as directory:
        model.pipeline.save_pretrained(directory)


def compute_reconstruction_loss(vae: Any, patches: Tensor) -> Tensor:
    """Return the loss of `vae` on `patches`, [B, 3, H, W] in [-1, 1]."""
    patches = patches.contiguous(memory_format=torch.channels_last)
    latents = vae.encoder(patches)
    error = vae.decoder(latents + LATENT_NOISE_STD * torch.randn_like(latents)) - patches
    return error.abs().mean() + LATENT_PENALTY * latents.square().mean()


@torch.no_grad()
def _calibrate_and_encode(
    family: ModelFamily, vae: Any, views: Mapping[str, Sequence[np.ndarray]], latent_rms: float
) -> dict[str, list[Tensor]]:
    """Set the scaling factor of `vae` so that latents have `latent_rms`, then encode each photo's `views`."""

    def encode_view(image: np.ndarray) -> Tensor:
        return torch.cat(family.encode_image(vae, convert_to_pixels(image[None]).to(vae.device))).cpu()

    calibration_views = list(views.values())[:MAX_SCALING_PHOTOS]
    means = torch.cat([encode_view(images[0])[0].flatten() for images in calibration_views])
    vae.register_to_config(scaling_factor=latent_rms / means.square().mean().sqrt().item())
    return {sha: [encode_view(image) for image in images] for sha, images in views.items()}
