"""Overlapping tiles of an image: their positions, their blending and the refiner's inputs for each."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchorcomp.composition.types import OUTLINE_POINTS, SKYLINE_COLUMNS, Detection
from anchorcomp.conditions.base import Inputs
from anchorcomp.detectors.registry import load_detector
from anchorcomp.model.base import convert_to_pixels

MIN_OVERLAP = 0.25  # of adjacent tiles, as a fraction of a tile
FALLBACK_CONFIDENCE = 0.9  # of a horizon that was requested and not detected
NOISE_CHANNELS = 4
NOISE_PERIOD = 251  # pixels; the noise repeats, so that its memory does not grow with the image


@dataclass(frozen=True, slots=True)
class Tile:
    """A square in pixels of the input image. It extends past an image that is smaller than `size`."""

    left: int
    top: int
    size: int

    def crop_array(self, array: np.ndarray, mode: Literal["clip", "wrap"] = "clip") -> np.ndarray:
        """Crop [H, W, C] to [size, size, C]. Past the edge, "clip" repeats the edge and "wrap" the array."""
        rows, columns = (
            np.arange(length).take(np.arange(start, start + self.size), mode=mode)
            for start, length in zip((self.top, self.left), array.shape, strict=False)
        )
        return array[rows[:, None], columns]


def iter_tiles(width: int, height: int, size: int) -> Iterator[tuple[Tile, np.ndarray]]:
    """Yield tiles that cover `width` x `height`, each with its alpha at output resolution.

    Alpha is the tile's weight divided by the total weight so far. Blending the tiles in order therefore gives
    their weighted mean without an accumulation buffer.
    """
    ramp = np.minimum(np.arange(2 * size), np.arange(2 * size)[::-1]) + 0.5
    ramp = np.sin(np.pi / 2 * (ramp / (2 * size * MIN_OVERLAP)).clip(max=1)) ** 2
    weight, columns = np.outer(ramp, ramp), _list_spans(width, size, ramp)
    for top, earlier_rows, _ in _list_spans(height, size, ramp):
        for left, earlier_columns, all_columns in columns:
            total_weight = weight + np.outer(earlier_rows, all_columns) + np.outer(ramp, earlier_columns)
            yield Tile(left, top, size), weight / total_weight


def blend_tile(output: np.ndarray, tile: Tile, alpha: np.ndarray, pixels: np.ndarray) -> None:
    """Blend `pixels`, the upscaled `tile` in 0 to 255, into the uint8 image `output`."""
    region = output[2 * tile.top : 2 * (tile.top + tile.size), 2 * tile.left : 2 * (tile.left + tile.size)]
    inside = np.s_[: region.shape[0], : region.shape[1]]
    region[:] = (region + alpha[inside][..., None] * (pixels[inside].clip(0, 255) - region)).round()


def _list_spans(length: int, size: int, ramp: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Return each tile's start along one axis, and within it the weight of earlier tiles and of all tiles."""
    max_start = max(length - size, 0)
    tile_count = math.ceil(max_start / (size * (1 - MIN_OVERLAP))) + 1
    total_weight, spans = np.zeros(2 * (max_start + size)), []
    for start in np.linspace(0, max_start, tile_count).round().astype(int).tolist():
        window = total_weight[2 * start : 2 * (start + size)]  # a view, to which later tiles add
        spans.append((start, window.copy(), window))
        window += ramp
    return spans


class TileInputs(NamedTuple):
    """The refiner's inputs for one tile. A batch has the same fields, each with a leading batch dimension."""

    pixels: Tensor  # [3, size, size] in [-1, 1]
    noise: Tensor  # [NOISE_CHANNELS, size, size]
    condition: Inputs  # the whole image's anchor, and its skyline's heights in fractions of the tile
    condition_mask: Tensor  # false if the image has no horizon
    is_generated: Tensor  # false for a photo, which has no sampling artefacts to remove
    crop: Tensor  # one row of the `crops` of `ModelFamily.predict`


class TileSource:
    """An input image with one skyline and one noise field, so that overlapping tiles get consistent inputs.

    `fallback_horizon` is used if no horizon is detected in `rgb`.
    """

    def __init__(
        self, rgb: np.ndarray, seed: int, *, is_generated: bool, fallback_horizon: float | None = None
    ) -> None:
        self.rgb, self._is_generated = rgb, is_generated
        self._detection = load_detector("skyline")(rgb)
        if fallback_horizon is not None and not self._detection.anchor.horizon_conf:
            anchor = replace(
                self._detection.anchor, horizon_y=fallback_horizon, horizon_conf=FALLBACK_CONFIDENCE
            )
            self._detection = Detection(anchor, np.full(SKYLINE_COLUMNS, fallback_horizon, np.float32))
        noise_shape = [min(side, NOISE_PERIOD) for side in rgb.shape[:2]]
        self._noise = np.random.default_rng(seed).standard_normal((*noise_shape, NOISE_CHANNELS), np.float32)

    def create_inputs(self, tile: Tile) -> TileInputs:
        height, width = self.rgb.shape[:2]
        anchor, skyline = self._detection.anchor, self._detection.skyline
        # `compute_outline` would clip and smooth the skyline differently in each tile.
        x_fractions = (tile.left + tile.size * (np.arange(OUTLINE_POINTS) + 0.5) / OUTLINE_POINTS) / width
        y_fractions = np.interp(
            x_fractions * len(skyline) - 0.5, np.arange(len(skyline)), np.nan_to_num(skyline, nan=-1)
        )
        outline = (y_fractions * height - tile.top) / tile.size
        return TileInputs(
            pixels=convert_to_pixels(tile.crop_array(self.rgb)[None])[0],
            noise=torch.from_numpy(tile.crop_array(self._noise, "wrap")).permute(2, 0, 1),
            condition={
                "anchor": torch.tensor(astuple(anchor), dtype=torch.float32),
                "outline": torch.tensor(outline, dtype=torch.float32),
            },
            condition_mask=torch.tensor(anchor.horizon_conf > 0),
            is_generated=torch.tensor(self._is_generated),
            crop=2.0 * torch.tensor([height, width, tile.top, tile.left, tile.size, tile.size]),
        )
