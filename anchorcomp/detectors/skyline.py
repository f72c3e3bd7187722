"""The default horizon detector, and the decoding of sky maps, which the evaluator also uses.

A sky map is float32 [ROWS, SKYLINE_COLUMNS]: the logit that each cell lies above the skyline.
"""

from pathlib import Path

import cv2
import numpy as np

from anchorcomp.composition.types import (
    NO_HORIZON_Y,
    SKYLINE_COLUMNS,
    Anchor,
    Detection,
    compute_crop_horizon,
)
from anchorcomp.detectors.saliency import compute_average_saliency, compute_foreground_ratio, resize_image

ROWS = 128
SIZE = 128  # of the square input image

_MAX_LOGIT = 4.0  # so that a few very confident cells cannot dominate a column
_REFINED_ROWS = 2
_MIN_SKY_HEIGHT = 0.01
_LOGIT_OFFSET = 1.5  # added and subtracted to measure how far the horizon moves
_HALF_CONFIDENCE_SPREAD = 0.06
_MIN_CONFIDENCE = 0.05


def compute_sky_edges(sky_map: np.ndarray) -> np.ndarray:
    """Return the most likely sky-to-ground edge of each column of `sky_map`, or 0 where it has no sky.

    Leading dimensions are kept. The sky probability around the edge gives its position between rows.
    """
    step = _sum_rows_above(sky_map.clip(-_MAX_LOGIT, _MAX_LOGIT)).argmax(-2, keepdims=True)
    sky = _sum_rows_above((1 + np.tanh(sky_map / 2)) / 2)
    above, below = (step - _REFINED_ROWS).clip(min=0), (step + _REFINED_ROWS).clip(max=ROWS)
    rows = above + np.take_along_axis(sky, below, -2) - np.take_along_axis(sky, above, -2)
    return (np.where(step > 0, rows, 0) / ROWS).squeeze(-2).astype(np.float32)


def decode_sky_map(sky_map: np.ndarray, rgb: np.ndarray) -> Detection:
    """Return the detection for the image `rgb` from its `sky_map`."""
    edges = compute_sky_edges(np.stack([sky_map - _LOGIT_OFFSET, sky_map, sky_map + _LOGIT_OFFSET]))
    high, skyline, low = edges
    has_sky = skyline > _MIN_SKY_HEIGHT
    skyline = np.where(has_sky, skyline, np.nan)
    horizon_y, confidence = compute_crop_horizon(skyline, 0, 0, 1, 1), 0.0
    if horizon_y is not None:
        spread = np.median(low[has_sky]) - np.median(high[has_sky])
        confidence = float(1 / (1 + (spread / _HALF_CONFIDENCE_SPREAD) ** 2))
    if horizon_y is None or confidence < _MIN_CONFIDENCE:
        horizon_y, confidence, skyline = NO_HORIZON_Y, 0.0, np.full(SKYLINE_COLUMNS, np.nan, np.float32)
    resized = resize_image(rgb, SIZE, SIZE)
    return Detection(
        Anchor(horizon_y, confidence, compute_average_saliency(resized), compute_foreground_ratio(resized)),
        skyline,
    )


def _sum_rows_above(cells: np.ndarray) -> np.ndarray:
    """Return the sum of `cells` above each row boundary: [..., ROWS + 1, SKYLINE_COLUMNS]."""
    return np.concatenate([np.zeros_like(cells[..., :1, :]), cells.cumsum(-2)], -2)


class SkylineDetector:
    """Runs the packaged network with OpenCV, so that extraction workers need no torch."""

    min_side: int | None = SIZE

    def __init__(self, weights_path: Path) -> None:
        self._network = cv2.dnn.readNetFromONNX(np.fromfile(weights_path, np.uint8))

    def __call__(self, rgb: np.ndarray) -> Detection:
        resized = resize_image(rgb, SIZE, SIZE)
        self._network.setInput(cv2.dnn.blobFromImage(resized, 1 / 255))
        return decode_sky_map(self._network.forward()[0], resized)
