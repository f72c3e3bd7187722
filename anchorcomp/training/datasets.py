"""Denoising examples and their loss. Each example is a pure function of the seed and its index.

A resumed run, or one on more processes, therefore sees the same crops, noise and dropout in the same order,
and a checkpoint needs no loader state.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from anchorcomp.composition.regions import rasterize_bands
from anchorcomp.composition.types import (
    LAYOUT_SIZE,
    NO_HORIZON_Y,
    Anchor,
    Composition,
    Layout,
    Window,
    compute_crop_horizon,
    compute_outline,
)
from anchorcomp.conditions.base import Inputs
from anchorcomp.config.training import TrainSettings
from anchorcomp.config.variants import RecipeSettings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.annotations.store import Annotations
from anchorcomp.model.schedules import NoiseSchedule
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.training.views import View, list_views
from anchorcomp.utils.errors import require

EVEN_HORIZON_RANGE = (0.08, 0.92)
MAX_EVEN_CROP_ATTEMPTS = 64
MAX_REPEATS = 50  # of one photo in an epoch, however small its category
# `recipe.preserve_ground` fades in over these distances below the skyline, and this range of noise.
_GROUND_OFFSETS, _PRESERVATION_RAMP = (0.04, 0.12), 0.25
_DROP_BOTH, _DROP_PROMPT, _DROP_CONDITION = range(3)  # indices in `recipe.dropout`


class DenoisingExample(NamedTuple):
    """One example. A batch has the same fields, each with a leading batch dimension."""

    latent: Tensor  # [C, h, w]
    noise: Tensor
    noise_level: Tensor  # in [0, 1)
    prompt: PromptEmbeddings
    inputs: Inputs  # of the condition
    condition_mask: Tensor  # false where the condition is dropped
    crop: Tensor  # one row of the `crops` of `ModelFamily.predict`


@dataclass(frozen=True)
class DenoisingLoss:
    """The squared error of `model`, which has the arguments of `AdaptedDenoiser.forward`."""

    model: Callable[..., Tensor]
    schedule: NoiseSchedule
    noise_weight: float
    preserve_ground: float = 0.0

    def __call__(self, batch: DenoisingExample) -> Tensor:
        schedule = self.schedule
        timesteps = schedule.get_timesteps(batch.noise_level)
        noisy = schedule.add_noise(batch.latent, batch.noise, timesteps)
        target = schedule.get_target(batch.latent, batch.noise, timesteps)
        if self.preserve_ground:
            with torch.no_grad():
                base_prediction = self.model(
                    noisy, timesteps, batch.prompt, {}, batch.condition_mask, batch.crop
                )
            target = target.lerp(base_prediction, self._compute_preservation_weights(batch))
        # This call is last, because gradient checkpointing repeats layers with the last call's control.
        prediction = self.model(
            noisy, timesteps, batch.prompt, batch.inputs, batch.condition_mask, batch.crop
        )
        return (
            (prediction - target).square() * schedule.get_loss_weight(timesteps, self.noise_weight)
        ).mean()

    def _compute_preservation_weights(self, batch: DenoisingExample) -> Tensor:
        """Return the weight of the base's prediction in the target of each cell: [B, 1, h, w]."""
        offsets = torch.tensor(_GROUND_OFFSETS).to(batch.latent.device, non_blocking=True)
        grid = batch.latent.shape[2], batch.latent.shape[3]
        ground = rasterize_bands(batch.inputs["outline"], offsets, grid)[:, None, :, :, -1]
        ramp = ((self.preserve_ground - batch.noise_level) / _PRESERVATION_RAMP).clamp(0, 1)
        return ground * ramp.float().view(-1, 1, 1, 1)


class Crop(NamedTuple):
    photo: Photo
    view_index: int
    left: int  # in latent cells
    top: int
    anchor: Anchor  # relative to the crop
    window: Window  # in fractions of the photo


def select_horizon_photos(photos: Sequence[Photo], recipe: RecipeSettings) -> list[Photo]:
    """Return the `photos` that have a horizon of at least `recipe.min_confidence`."""
    return [photo for photo in photos if 0 < photo.anchor.horizon_conf >= recipe.min_confidence]


def select_usable_photos(photos: Sequence[Photo], recipe: RecipeSettings) -> list[Photo]:
    """Return the `photos` that `recipe` can sample. Raise UserError if it needs horizons and has none."""
    horizon_photos = select_horizon_photos(photos, recipe)
    require(
        bool(horizon_photos) or not recipe.even_share,
        f"None of the {len(photos)} training photos has a horizon with recipe.min_confidence="
        f"{recipe.min_confidence}. See audit.html, then add photos with sky or lower that setting.",
    )
    return horizon_photos if recipe.even_share == 1 else list(photos)


def oversample_categories(photos: Sequence[Photo], balance: float) -> list[Photo]:
    """Repeat the photos of small categories. A `balance` of 1 equalises them, and 0 repeats nothing."""
    counts = Counter(photo.category for photo in photos)
    repeats = {name: round((max(counts.values()) / count) ** balance) for name, count in counts.items()}
    return [photo for photo in photos for _ in range(min(repeats[photo.category], MAX_REPEATS))]


class DenoisingDataset(Dataset[DenoisingExample]):
    """Crops of the latents of `photos`, with the frame, zoom and balance of `train`.

    `read_latent` returns a view's mean and standard deviation, [2, C, h, w]. `read_prompt` returns a photo's
    caption embedding, or the empty prompt's for None. Without `encode_composition`, `inputs` are empty.
    """

    def __init__(
        self,
        photos: Sequence[Photo],
        read_latent: Callable[[Photo, int], Tensor],
        read_prompt: Callable[[Photo | None], PromptEmbeddings],
        train: TrainSettings,
        recipe: RecipeSettings,
        *,
        downscale: int,
        seed: int,
        encode_composition: Callable[[Composition], Inputs] | None = None,
        annotations: Annotations | None = None,
    ) -> None:
        self._read_latent, self._read_prompt = read_latent, read_prompt
        self._train, self._recipe, self._downscale, self._seed = train, recipe, downscale, seed
        self._encode_composition, self._annotations = encode_composition, annotations
        self._row_count, self._column_count = train.height // downscale, train.width // downscale
        self._photos = oversample_categories(photos, train.balance)
        self._horizon_photos = oversample_categories(
            select_horizon_photos(photos, recipe), max(train.balance, recipe.balance)
        )
        self._epoch, self._permutation = -1, np.arange(0)

    def __getitem__(self, index: int) -> DenoisingExample:
        recipe, rng = self._recipe, np.random.default_rng([self._seed, 0, index])
        crop = self.sample_crop(index, rng)
        cells = np.s_[..., crop.top : crop.top + self._row_count, crop.left : crop.left + self._column_count]
        mean, deviation = self._read_latent(crop.photo, crop.view_index)[cells].float()
        posterior_noise, noise = torch.from_numpy(rng.standard_normal((2, *mean.shape), np.float32))
        dropout = bisect([*accumulate(recipe.dropout)], rng.random())
        noise_level = 1 - rng.random() ** recipe.high_noise
        inputs: Inputs = {}
        if self._encode_composition:
            composition = self._crop_composition(crop)
            if rng.random() < recipe.partial_share:
                composition = _drop_parts(composition, rng)
            inputs = self._encode_composition(composition)
        corner = (crop.top * self._downscale, crop.left * self._downscale)
        geometry = (crop.photo.height, crop.photo.width, *corner, self._train.height, self._train.width)
        return DenoisingExample(
            latent=mean + deviation * posterior_noise,
            noise=noise,
            noise_level=torch.tensor(noise_level),
            prompt=self._read_prompt(None if dropout in (_DROP_BOTH, _DROP_PROMPT) else crop.photo),
            inputs=inputs,
            condition_mask=torch.tensor(dropout not in (_DROP_BOTH, _DROP_CONDITION)),
            crop=torch.tensor(geometry, dtype=torch.float32),
        )

    def sample_compositions(self, count: int) -> tuple[list[Composition], Tensor]:
        """Return the compositions of `count` crops, and the mean token of each one's caption: [count, D]."""
        rng = np.random.default_rng([self._seed, 2])
        crops = [self.sample_crop(index, rng) for index in range(count)]
        mean_tokens = torch.cat([self._read_prompt(crop.photo).compute_mean_tokens() for crop in crops])
        return [self._crop_composition(crop) for crop in crops], mean_tokens

    def sample_crop(self, index: int, rng: np.random.Generator) -> Crop:
        if self._horizon_photos and rng.random() < self._recipe.even_share:
            return self._sample_even_crop(rng)
        photo = self._get_epoch_photo(index)
        if self._recipe.crop == "centre":
            view = list_views(photo, self._train, self._downscale)[0]
            max_left, max_top = self._compute_max_offsets(view)
            return self._create_crop(photo, 0, view, max_left // 2, max_top // 2)
        view_index, view = self._sample_view(photo, rng)
        left, top = (int(rng.integers(limit + 1)) for limit in self._compute_max_offsets(view))
        return self._create_crop(photo, view_index, view, left, top)

    def _sample_even_crop(self, rng: np.random.Generator) -> Crop:
        """Sample a horizon height, then sample photos until one can be cropped to that height."""
        target_y = rng.uniform(*EVEN_HORIZON_RANGE)
        candidates = []
        for _ in range(MAX_EVEN_CROP_ATTEMPTS):
            photo = self._horizon_photos[rng.integers(len(self._horizon_photos))]
            view_index, view = self._sample_view(photo, rng)
            max_left, max_top = self._compute_max_offsets(view)
            horizon_row = view.to_view_y(photo.anchor.horizon_y) * view.height / self._downscale
            top, left = round(horizon_row - target_y * self._row_count), int(rng.integers(max_left + 1))
            crop = self._create_crop(photo, view_index, view, left, min(max(top, 0), max_top))
            if crop.anchor.horizon_conf > 0 and crop.top == top:
                return crop
            candidates.append(crop)
        return min(
            candidates,
            key=lambda crop: (crop.anchor.horizon_conf == 0, abs(crop.anchor.horizon_y - target_y)),
        )

    def _get_epoch_photo(self, index: int) -> Photo:
        epoch, offset = divmod(index, len(self._photos))
        if epoch != self._epoch:
            rng = np.random.default_rng([self._seed, 1, epoch])
            self._epoch, self._permutation = epoch, rng.permutation(len(self._photos))
        return self._photos[self._permutation[offset]]

    def _sample_view(self, photo: Photo, rng: np.random.Generator) -> tuple[int, View]:
        views = list_views(photo, self._train, self._downscale)
        view_index = int(rng.integers(len(views)))
        return view_index, views[view_index]

    def _compute_max_offsets(self, view: View) -> tuple[int, int]:
        """Return the largest `left` and `top` of a crop of `view`."""
        cell_size = self._downscale
        return view.width // cell_size - self._column_count, view.height // cell_size - self._row_count

    def _create_crop(self, photo: Photo, view_index: int, view: View, left: int, top: int) -> Crop:
        cell_width, cell_height = self._downscale / view.width, self._downscale / view.height
        right, bottom = left + self._column_count, top + self._row_count
        window = view.to_photo_window(
            left * cell_width, top * cell_height, right * cell_width, bottom * cell_height
        )
        horizon_y = compute_crop_horizon(photo.skyline, *window) if photo.anchor.horizon_conf else None
        if horizon_y is None:
            return Crop(photo, view_index, left, top, _remove_horizon(photo.anchor), window)
        return Crop(photo, view_index, left, top, replace(photo.anchor, horizon_y=horizon_y), window)

    def _crop_composition(self, crop: Crop) -> Composition:
        subject = self._annotations and self._annotations.get_subject(crop.photo)
        layout = self._annotations and self._annotations.read_layout(crop.photo)
        return Composition(
            crop.anchor,
            subject.crop(crop.window) if subject else None,
            layout.crop(crop.window, LAYOUT_SIZE, LAYOUT_SIZE) if layout else None,
            compute_outline(crop.photo.skyline, *crop.window),
        )


def _remove_horizon(anchor: Anchor) -> Anchor:
    return replace(anchor, horizon_y=NO_HORIZON_Y, horizon_conf=0.0)


def _drop_parts(composition: Composition, rng: np.random.Generator) -> Composition:
    """Drop each part and region with probability 0.5, so that the adapter learns partial requests."""
    layout = composition.layout
    if layout:
        labels = np.arange(len(layout.classes) + 1, dtype=np.uint8)
        layout = Layout((labels * (rng.random(len(labels)) < 0.5))[layout.regions], layout.classes)
    subject = composition.subject if rng.random() < 0.5 else None
    if composition.anchor and rng.random() < 0.5:
        return Composition(_remove_horizon(composition.anchor), subject, layout)
    return replace(composition, subject=subject, layout=layout)
