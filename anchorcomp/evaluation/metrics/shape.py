"""The requested skylines of the evaluation, and measurements of skyline shape and camera roll."""

import cv2
import numpy as np
import pandas as pd

from anchorcomp.evaluation.metrics.horizon import MISSED_ERROR
from anchorcomp.evaluation.statistics import Estimate, estimate_median
from anchorcomp.evaluation.suites import EvaluationSample

MISSED_TILT_ERROR = 45.0

_HARMONIC_COUNT = 4
_RELIEF_RANGE = (0.04, 0.09)  # the standard deviation of a requested skyline
_SHAPE_POINTS = 256
_TEXTURE_MARGIN = 0.1  # below the skyline, so that the line's own edge is not counted as texture


def sample_skyline(sample: EvaluationSample, count: int) -> np.ndarray:
    """Return `count` heights of a smooth ridge that depends on the seed, and whose median is target_y."""
    rng, harmonics = np.random.default_rng([sample.seed, 1]), np.arange(1, _HARMONIC_COUNT + 1)
    positions = (np.arange(_SHAPE_POINTS) + 0.5) / _SHAPE_POINTS
    shape = np.cos(np.pi * harmonics * positions[:, None]) @ rng.standard_normal(_HARMONIC_COUNT)
    heights = sample.target_y + (shape - np.median(shape)) / shape.std() * rng.uniform(*_RELIEF_RANGE)
    return np.interp((np.arange(count) + 0.5) / count, positions, heights).astype(np.float32)


def compute_skyline_error(measured: np.ndarray, requested: np.ndarray) -> float:
    """Return the mean error of the columns. One with no sky counts as `MISSED_ERROR`."""
    return float(np.nan_to_num(np.abs(measured - requested), nan=MISSED_ERROR).mean())


def compute_median_tilt_error(rows: pd.DataFrame) -> Estimate:
    """Return the median error of the skyline's tilt in `rows` of the tilt suite, in degrees."""
    errors = (rows["tilt"].astype(float) - rows["level"]).abs().fillna(MISSED_TILT_ERROR)
    return estimate_median(errors, rows["series"])


def measure_texture_tilt(rgb: np.ndarray, skyline: np.ndarray) -> float | None:
    """Return the dominant direction of the ground's texture, from its structure tensor, or None without one.

    The result is from -45 to 45 degrees, so that trunks and waves give the same camera roll.
    """
    height, width = rgb.shape[:2]
    edges = skyline[np.arange(width) * len(skyline) // width]
    is_ground = ((np.arange(height)[:, None] + 0.5) / height > edges + _TEXTURE_MARGIN)[1:-1, 1:-1]
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    dx, dy = (cv2.Scharr(grey, cv2.CV_64F, *order)[1:-1, 1:-1][is_ground] for order in ((1, 0), (0, 1)))
    sine, cosine = -2 * dx @ dy, dy @ dy - dx @ dx  # of twice the angle
    return float((np.degrees(np.arctan2(sine, cosine)) / 2 + 45) % 90 - 45) if sine or cosine else None
