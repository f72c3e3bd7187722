"""Trains the segmenter on the training photos and their masks. Its cost depends only on its step count."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import cv2
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from anchorcomp.composition.class_maps import UNLABELLED, compute_class_map
from anchorcomp.composition.types import Layout, compute_central_window
from anchorcomp.config.evaluation import AUTO, SKY
from anchorcomp.config.settings import Settings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.annotations.store import Annotations, read_experiment_photos
from anchorcomp.data.images import read_trimmed_image
from anchorcomp.detectors.saliency import resize_image
from anchorcomp.detectors.segmenter import SegmenterNetwork, compute_cell_centres
from anchorcomp.detectors.segmenter_config import (
    DINOV2,
    PIXELS,
    SKY_CLASSES,
    SKY_MAP,
    WEIGHTS_FILE,
    SegmenterConfig,
    require_sky_classes,
)
from anchorcomp.training.muon import Muon
from anchorcomp.training.runs import TrainingRun
from anchorcomp.training.trainer import OptimizationConfig, Trainer
from anchorcomp.utils.errors import require
from anchorcomp.utils.progress import Progress

MAX_GRID_SIDE = 256
_BATCH_SIZE = 12
_LEARNING_RATE = 2e-2
_WEIGHT_DECAY = 0.01
_POINT_COUNT = 1024  # labelled pixels in one example
_MAX_ZOOM = 1.3  # half of the crops are not zoomed
_PHOTO_CACHE_SIZE = 256  # decoded photos, so that a small data set is read once

type SegmentationExample = tuple[Tensor, Tensor, Tensor]  # pixels, points, and the class at each point


def train_segmenter(
    settings: Settings, annotations: Annotations, run: TrainingRun, progress: Progress
) -> None:
    """Write the segmenter's config as `run`'s result, with trained weights unless the evaluator's apply."""
    generate, steps = settings.generate, settings.evaluate.segmenter_steps
    scale = min(MAX_GRID_SIDE / max(generate.width, generate.height), 1)
    size = round(generate.width * scale), round(generate.height * scale)
    classes = annotations.classes
    kind = _select_kind(settings, classes)
    if kind == SKY_MAP:
        with run.write_result() as directory:
            SegmenterConfig(kind, classes, *size).write(directory)
        return
    photos = [photo for photo in read_experiment_photos(settings) if photo.split == "train"]
    require(bool(photos), "There are no training photos for the segmenter. See audit.html.")
    photo_count = min(len(photos), steps * _BATCH_SIZE)
    config = SegmenterConfig(kind, classes, *size, photo_count, steps, annotations.things_only)
    optimization = OptimizationConfig(
        steps=steps, batch_size=_BATCH_SIZE, learning_rate=_LEARNING_RATE, warmup_steps=steps // 20
    )
    trainer = Trainer.from_run(run, settings.train, progress)
    trainer.log_message(f"Training on {photo_count} of {len(photos)} photos.")
    torch.manual_seed(optimization.seed)
    network = SegmenterNetwork(config).to(memory_format=torch.channels_last)
    trainer.fit(
        network,
        partial(_compute_loss, network),
        Muon(network.parameters(), _WEIGHT_DECAY),
        SegmentationDataset(
            settings, sorted(photos, key=lambda photo: photo.sha), annotations.read_layout, config
        ),
        optimization,
    )
    with run.write_result() as directory:
        config.write(directory)
        weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
        save_file(weights, directory / WEIGHTS_FILE)


def _select_kind(settings: Settings, classes: list[str]) -> str:
    evaluate, is_sky_only = settings.evaluate, tuple(sorted(classes)) == SKY_CLASSES
    if evaluate.segmenter == SKY:
        require_sky_classes(classes)
    if evaluate.judge != "dinov2":
        return PIXELS
    return SKY_MAP if is_sky_only and evaluate.segmenter in (AUTO, SKY) else DINOV2


def _compute_loss(network: SegmenterNetwork, batch: SegmentationExample) -> Tensor:
    pixels, points, labels = batch
    logits = network(pixels.contiguous(memory_format=torch.channels_last), points).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten(), ignore_index=UNLABELLED, reduction="none").mean()


class SegmentationDataset(Dataset[SegmentationExample]):
    """Augmented crops of `photos`, in order, at the size of `config`. Each depends only on its index."""

    def __init__(
        self,
        settings: Settings,
        photos: Sequence[Photo],
        read_layout: Callable[[Photo], Layout | None],
        config: SegmenterConfig,
    ) -> None:
        min_side = round(_MAX_ZOOM * max(config.width, config.height))

        @lru_cache(_PHOTO_CACHE_SIZE)
        def read_photo(photo: Photo) -> tuple[np.ndarray, Layout | None]:
            return read_trimmed_image(settings.photo_directory / photo.file, min_side=min_side), read_layout(
                photo
            )

        self._photos, self._config, self._read_photo = photos, config, read_photo

    def __getitem__(self, index: int) -> SegmentationExample:
        config, rng = self._config, np.random.default_rng(index)
        rgb, layout = self._read_photo(self._photos[index % len(self._photos)])
        size = np.array(rgb.shape[1::-1])
        corners = np.reshape(compute_central_window(size[0], size[1], config.width, config.height), (2, 2))
        zoom = max(rng.uniform(2 - _MAX_ZOOM, _MAX_ZOOM), 1)
        extent = ((corners[1] - corners[0]) * size / zoom).round().astype(int).clip(min=1)
        start = rng.integers(size - extent + 1)
        (left, top), (right, bottom) = start, start + extent
        rgb = resize_image(rgb[top:bottom, left:right], config.width, config.height)
        labels = np.full(rgb.shape[:2], UNLABELLED)
        if layout is not None:
            window = (left / size[0], top / size[1], right / size[0], bottom / size[1])
            cropped_layout = layout.crop(window, config.width, config.height)
            labels = compute_class_map(cropped_layout, config.classes, config.background)
        if rng.uniform() < 0.5:
            rgb, labels = rgb[:, ::-1], labels[:, ::-1]
        labelled_indices = np.flatnonzero(labels != UNLABELLED)
        indices = rng.choice(labelled_indices if len(labelled_indices) else [0], _POINT_COUNT)
        pixels = torch.from_numpy(_augment_image(rgb, rng)).permute(2, 0, 1)
        return pixels, compute_cell_centres(indices, config), torch.from_numpy(labels.ravel()[indices])


def _augment_image(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `rgb` as float32 in [0, 1], with the blur, colour shifts and noise of generated images."""
    pixels: np.ndarray = rgb.astype(np.float32) / 255
    if (blur := rng.uniform(-0.5, 1.8)) > 0.2:
        pixels = cv2.GaussianBlur(pixels, (0, 0), blur)
    saturation, contrast = rng.uniform(0.8, 1.25, 2)
    mixing = (saturation * np.eye(3) + (1 - saturation) / 3) * contrast * rng.normal(1, 0.03, (3, 1))
    offset = np.full((3, 1), (1 - contrast) * pixels.mean() + rng.normal(0, 0.03))
    pixels = cv2.transform(pixels, np.hstack([mixing, offset]))
    noise = rng.standard_normal((*rgb.shape[:2], 1), np.float32) * (0.03 * rng.uniform() ** 2)
    return (pixels + noise).clip(0, 1)
