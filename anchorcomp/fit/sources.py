"""The images that a fit starts from: the user's photos, or else images that the base generates."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

from anchorcomp.composition.types import Composition
from anchorcomp.config.settings import MIXED, Settings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.images import read_image, read_trimmed_image
from anchorcomp.detectors.registry import load_detector
from anchorcomp.evaluation.prompts import read_prompts
from anchorcomp.fit.extension import SourceImage
from anchorcomp.fit.recipe import MODEL
from anchorcomp.model.base import Base
from anchorcomp.sampling.metadata import write_image
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.utils.progress import Progress

IMAGE_COUNT = 96
FIRST_SEED = 10**6  # above those of validation and evaluation
MAX_PHOTOS = 400  # more would lengthen the fit and not change it
DEFAULT_CAPTION = "landscape"


def read_source_images(settings: Settings, photos: Sequence[Photo]) -> list[SourceImage]:
    """Return up to MAX_PHOTOS of `photos`, each resized to just cover the training frame."""
    train, sources = settings.train, []
    for photo in sorted(photos, key=lambda photo: photo.sha)[:MAX_PHOTOS]:
        scale = max(train.width / photo.width, train.height / photo.height)
        size = round(scale * photo.width), round(scale * photo.height)
        image = Image.fromarray(read_trimmed_image(settings.photo_directory / photo.file, min(size)))
        pixels = np.asarray(image.resize(size, Image.Resampling.LANCZOS))
        caption = photo.caption or DEFAULT_CAPTION
        sources.append(SourceImage(pixels, caption, photo.category, photo.anchor, photo.skyline))
    return sources


def generate_source_images(settings: Settings, base: Base, progress: Progress) -> list[SourceImage]:
    """Return images of `base` for `generate.prompts`. They are kept in `data=`, so a fit can resume."""
    prompts = read_prompts(settings.generate.prompts).select_prompts(MIXED)
    texts = [prompts[index % len(prompts)].text for index in range(IMAGE_COUNT)]
    paths = [settings.photo_directory / f"{index:03d}.png" for index in range(IMAGE_COUNT)]
    _generate_missing_images(settings, base, texts, paths, progress)
    sources = []
    for text, pixels in zip(texts, map(read_image, paths), strict=True):
        detection = load_detector(settings.extract.detector)(pixels)
        sources.append(SourceImage(pixels, text, "", detection.anchor, detection.skyline))
    return sources


def _generate_missing_images(
    settings: Settings, base: Base, prompts: list[str], paths: list[Path], progress: Progress
) -> None:
    batches = [
        indices
        for indices in batched(range(len(paths)), settings.generate.batch)
        if not paths[indices[-1]].exists()
    ]
    if not batches:
        return
    sampler = Sampler.load(base, precision=settings.train.precision)
    for indices in batches:
        progress("training images", indices[0], len(paths))
        images = sampler.generate_images(
            [prompts[index] for index in indices],
            [FIRST_SEED + index for index in indices],
            [Composition()] * len(indices),
            width=settings.train.width,
            height=settings.train.height,
            settings=settings.variants[MODEL.variant].sampler,
        )
        for index, image in zip(indices, images, strict=True):
            write_image(paths[index], image, {})
