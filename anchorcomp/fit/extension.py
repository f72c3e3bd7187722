"""Extends a few images so that crops can put each one's horizon anywhere, without enlarging it.

No image is discarded. Those with a clear horizon are the smooth ones, and alone they would teach the adapter
blur and never show it a forest under a wide sky. So each other image gets a sky from one of them.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from anchorcomp.composition.types import SKYLINE_COLUMNS, Anchor
from anchorcomp.data.anchor_table import Photo
from anchorcomp.sampling.metadata import write_image
from anchorcomp.utils.fingerprint import compute_file_sha

MIN_IMAGE_COUNT = 96  # below which each source is also used mirrored
_MIN_STRIP_HEIGHT = 0.12  # of pure sky and of pure ground, for a clear horizon
_VERTICAL_MARGIN = 0.5  # on each side, as a fraction of the frame
_MAX_RELIEF = 0.14  # of an added skyline: the standard deviation of its heights
_ROUGH_GRADIENT = 9  # the mean difference of neighbouring pixels at which ground gets that relief
_HARMONIC_COUNT = 12
_SKY_CANDIDATE_COUNT = 3  # the most distinct is used; a random sky would lower the contrast


class SourceImage(NamedTuple):
    pixels: np.ndarray  # uint8 [H, W, 3], which covers the training frame
    caption: str
    category: str
    anchor: Anchor
    skyline: np.ndarray

    def has_clear_horizon(self, min_confidence: float) -> bool:
        sky_end, ground_start = find_strips(self.skyline)
        is_confident = self.anchor.horizon_conf >= min_confidence
        return is_confident and min(sky_end, 1 - ground_start) >= _MIN_STRIP_HEIGHT

    def find_strip_rows(self) -> tuple[int, int]:
        """Return the end of the rows that are all sky, and the start of those that are all ground."""
        (sky_end, ground_start), height = find_strips(self.skyline), len(self.pixels)
        return round(sky_end * height), round(min(ground_start, 1 - _MIN_STRIP_HEIGHT) * height)


def write_extended_images(
    sources: Sequence[SourceImage], directory: Path, frame_height: int, min_confidence: float
) -> list[Photo]:
    """Write each of `sources` extended to `directory`. At least one must have a clear horizon."""
    if len(sources) < MIN_IMAGE_COUNT:
        mirrored = [
            entry._replace(pixels=entry.pixels[:, ::-1], skyline=entry.skyline[::-1]) for entry in sources
        ]
        sources = [*sources, *mirrored]
    skies = cycle(
        entry.pixels[: entry.find_strip_rows()[0]]
        for entry in sources
        if entry.has_clear_horizon(min_confidence)
    )
    photos = []
    for index, source in enumerate(sources):
        sky_row, ground_row = source.find_strip_rows()
        if source.has_clear_horizon(min_confidence):
            pixels = extend_image(source.pixels, sky_row, ground_row)
            skyline = 0.5 + (source.skyline - 0.5) * len(source.pixels) / len(pixels)
        else:
            ground = source.pixels[ground_row:]
            sky = max(
                islice(skies, _SKY_CANDIDATE_COUNT), key=lambda strip: abs(strip.mean() - ground.mean())
            )
            pixels, skyline = join_strips(sky, ground, frame_height, np.random.default_rng(index))
        path = directory / f"{index:03d}.png"
        write_image(path, pixels, {})
        anchor = replace(source.anchor, horizon_y=float(np.nanmedian(skyline)), horizon_conf=1.0)
        (height, width), sha = pixels.shape[:2], compute_file_sha(path)
        photos.append(
            Photo(path.name, sha, width, height, source.caption, source.category, "train", anchor, skyline)
        )
    return photos


def find_strips(skyline: np.ndarray) -> tuple[float, float]:
    """Return the height above which there is only sky, and that below which there is only ground."""
    highest, lowest = np.quantile(np.nan_to_num(skyline), [0.05, 0.95])
    return 0.8 * highest, lowest and lowest + 0.1 * (1 - lowest)


def extend_image(image: np.ndarray, sky_row: int, ground_row: int) -> np.ndarray:
    """Double the height of `image` by reflecting the rows above `sky_row` and those from `ground_row`."""
    count, height = round(_VERTICAL_MARGIN * len(image)), len(image)
    above = np.pad(np.arange(sky_row), (count, 0), "symmetric")[:count]
    below = np.pad(np.arange(ground_row, height), (0, count), "symmetric")[-count:]
    return image[np.concatenate([above, np.arange(height), below])]


def join_strips(
    sky: np.ndarray, ground: np.ndarray, frame_height: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return two frames of `sky` over `ground`, and their random skyline, which is as rough as `ground`."""
    height, width = 2 * frame_height, ground.shape[1]
    harmonics = np.arange(1, _HARMONIC_COUNT + 1)
    shape = np.cos(np.pi * harmonics * np.linspace(0, 1, width)[:, None]) @ (
        rng.standard_normal(_HARMONIC_COUNT) / harmonics
    )
    roughness = min(np.abs(np.diff(ground.astype(float), axis=1)).mean() / _ROUGH_GRADIENT, 1)
    edges = frame_height * (1 + _MAX_RELIEF * roughness * (shape - np.median(shape)) / shape.std())
    top, bottom = int(edges.min()), int(edges.max()) + 1
    ground_layer = np.pad(ground, ((top, height), (0, 0), (0, 0)), "symmetric")[:height]
    stretched = np.asarray(Image.fromarray(sky).resize((width, bottom), Image.Resampling.BICUBIC))
    sky_layer = np.pad(stretched, ((0, height - bottom), (0, 0), (0, 0)))
    coverage = (edges - np.arange(height)[:, None]).clip(0, 1)[..., None]
    pixels = (coverage * sky_layer + (1 - coverage) * ground_layer).round().astype(np.uint8)
    columns = ((np.arange(SKYLINE_COLUMNS) + 0.5) * width / SKYLINE_COLUMNS).astype(int)
    return pixels, (edges[columns] / height).astype(np.float32)
