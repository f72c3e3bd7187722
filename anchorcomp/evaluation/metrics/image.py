"""Metrics of one uint8 [H, W, 3] image that need no weights."""

import math
from itertools import product

import cv2
import numpy as np
from PIL import Image

from anchorcomp.detectors.saliency import compute_spectral_residual, find_salient_regions

PAPER_SIZE = (1024, 536)  # the paper's metrics depend on the image size, so they are computed at this one
THIRDS_RADIUS = 0.15  # as a fraction of the frame; the four discs cover 28% of it
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_CLIPPING_MARGIN = 2  # of 255 levels; a decoder rarely outputs exactly 0 or 255


def resize_to_paper_size(rgb: np.ndarray, *, smooth: bool = False) -> np.ndarray:
    """Resize `rgb`. Unless `smooth`, enlarge by nearest neighbour: Canny misses interpolated edges."""
    use_nearest = not smooth and rgb.shape[0] < PAPER_SIZE[1]
    method = Image.Resampling.NEAREST if use_nearest else Image.Resampling.LANCZOS
    return np.array(Image.fromarray(rgb).resize(PAPER_SIZE, method))


def compute_thirds_score(rgb: np.ndarray) -> float:
    """Return 1 if the most salient region is centred near an intersection of the thirds lines, else 0."""
    regions = find_salient_regions(compute_spectral_residual(rgb))
    if not regions:
        return 0.0
    left, top, right, bottom = regions[0].box
    centre = ((left + right) / 2, (top + bottom) / 2)
    intersections = product((1 / 3, 2 / 3), repeat=2)
    return float(any(math.dist(centre, point) <= THIRDS_RADIUS for point in intersections))


def compute_sharpness(rgb: np.ndarray) -> float:
    """Return the variance of the Laplacian of `rgb` in 8-bit greyscale."""
    return float(cv2.Laplacian(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.CV_64F).var())


def compute_tone(rgb: np.ndarray) -> dict[str, float]:
    """Return the standard deviation of luma in 0..1, and the fraction of pixels with a clipped channel."""
    clipped = (rgb <= _CLIPPING_MARGIN) | (rgb >= 255 - _CLIPPING_MARGIN)
    contrast = (rgb @ _LUMA_WEIGHTS).std() / 255
    return {"contrast": float(contrast), "clipped": float(clipped.any(axis=2).mean())}
