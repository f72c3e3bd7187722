"""Camera roll, in degrees, positive where the right end of the horizon is lower.

`aspect` is the frame's width over its height. Heights are at the centres of evenly spaced columns.
"""

import numpy as np

_MIN_SKY_COLUMNS = 2


def compute_cell_centres(count: int) -> np.ndarray:
    """Return the centres of `count` equal columns, as fractions of the width."""
    return (np.arange(count) + 0.5) / count


def compute_tilt_offsets(tilt: float, aspect: float, count: int) -> np.ndarray:
    """Return how far `tilt` lowers each of `count` columns, as a fraction of the frame's height."""
    positions = compute_cell_centres(count) - 0.5
    return (np.tan(np.radians(tilt)) * aspect * positions).astype(np.float32)


def fit_tilt(heights: np.ndarray, aspect: float) -> float | None:
    """Return the tilt of the Theil-Sen line through `heights`, or None if nearly all are NaN."""
    (columns,) = np.nonzero(np.isfinite(heights))
    if len(columns) < _MIN_SKY_COLUMNS:
        return None
    left, right = columns[np.array(np.triu_indices(len(columns), 1))]
    slope = np.median((heights[right] - heights[left]) / (right - left)) * len(heights) / aspect
    return float(np.degrees(np.arctan(slope)))


def level_outline(outline: np.ndarray) -> np.ndarray:
    """Return `outline` without its fitted tilt, and with the same median."""
    level = outline - compute_tilt_offsets(fit_tilt(outline, 1) or 0.0, 1, len(outline))
    return level + (np.median(outline) - np.median(level))
