"""The anchor paper's detector: the horizontal Hough line nearest to 0.30 of the image height."""

import cv2
import numpy as np

from anchorcomp.composition.types import NO_HORIZON_Y, SKYLINE_COLUMNS, Anchor, Detection
from anchorcomp.detectors.saliency import compute_average_saliency

_SEARCHED_FRACTION = 0.6
_MAX_TILT_DEGREES = 5


def detect_hough_horizon(rgb: np.ndarray) -> tuple[float, float]:
    """Return (horizon_y, confidence). The confidence comes from the longest horizontal line."""
    height, width = rgb.shape[:2]
    band = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[: max(int(_SEARCHED_FRACTION * height), 1)]
    edges = cv2.Canny(band, 50, 150, apertureSize=3)
    lines = cv2.HoughLinesP(edges, 1, np.pi / 180, 80, minLineLength=int(0.4 * width), maxLineGap=30)
    # OpenCV 4 returns None or [N, 1, 4]; OpenCV 5 returns [N, 4].
    x1, y1, x2, y2 = np.reshape([] if lines is None else lines, (-1, 4)).T
    is_horizontal = np.degrees(np.arctan2(np.abs(y2 - y1), np.abs(x2 - x1))) < _MAX_TILT_DEGREES
    if not is_horizontal.any():
        return NO_HORIZON_Y, 0.0
    rows = y1[is_horizontal]
    row = rows[np.abs(rows - len(band) / 2).argmin()]
    max_length = np.hypot(x2 - x1, y2 - y1)[is_horizontal].max()
    return float(row / height), min(1.0, float(1.2 * max_length / width))


class HoughDetector:
    min_side: int | None = None  # its vote and gap thresholds are in full-size pixels

    def __call__(self, rgb: np.ndarray) -> Detection:
        horizon_y, confidence = detect_hough_horizon(rgb)
        saliency = compute_average_saliency(rgb)
        skyline = np.full(SKYLINE_COLUMNS, horizon_y if confidence else np.nan, np.float32)
        return Detection(Anchor(horizon_y, confidence, saliency, saliency / 2), skyline)
