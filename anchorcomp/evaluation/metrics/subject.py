"""Metrics of detected subjects against requested boxes. Lengths are fractions of the frame's sides."""

from itertools import product

import numpy as np
import pandas as pd

from anchorcomp.evaluation.metrics.horizon import MISSED_ERROR
from anchorcomp.evaluation.statistics import Estimate, MetricValue, estimate_mean, replace_nan_estimate
from anchorcomp.evaluation.suites import CENTRES


def get_detection_mask(rows: pd.DataFrame) -> pd.Series:
    """Return whether a subject was detected in each row."""
    return rows["subject_x"].notna()


def get_in_box_mask(rows: pd.DataFrame) -> pd.Series:
    """Return whether each detected centre is inside the requested box, or for a photo its annotated box."""
    inside_x, inside_y = (
        (rows[f"subject_{axis}"] - rows[f"target_subject_{axis}"]).abs() <= rows[f"target_subject_{side}"] / 2
        for axis, side in (("x", "width"), ("y", "height"))
    )
    return inside_x & inside_y


def compute_centre_errors(rows: pd.DataFrame) -> pd.Series:
    """Return each row's centre error: `MISSED_ERROR` for a miss, and NaN if no subject was requested."""
    distances = _compute_distances(rows, rows["target_subject_x"], rows["target_subject_y"])
    return distances.where(rows["target_subject_x"].notna())


def compute_centre_error(rows: pd.DataFrame) -> Estimate:
    return estimate_mean(compute_centre_errors(rows), rows["series"])


def compute_miss_rate(rows: pd.DataFrame) -> Estimate:
    return estimate_mean(~get_detection_mask(rows), rows["series"])


def compute_detected_centre_error(rows: pd.DataFrame) -> MetricValue:
    """Estimate the centre error over the rows with a detected subject."""
    return _estimate_detected_mean(rows, compute_centre_errors(rows))


def compute_size_error(rows: pd.DataFrame) -> MetricValue:
    """Estimate the mean of the width and height errors over the rows with a detected subject."""
    width_errors, height_errors = (
        (rows[f"subject_{side}"] - rows[f"target_subject_{side}"]).abs() for side in ("width", "height")
    )
    return _estimate_detected_mean(rows, width_errors / 2 + height_errors / 2)


def compute_shuffled_error(rows: pd.DataFrame) -> Estimate:
    """Estimate the centre error against every centre that the suite requests."""
    distances = [_compute_distances(rows, x, y) for x, y in product(CENTRES, repeat=2)]
    return estimate_mean(np.mean(distances, axis=0), rows["series"])


def _compute_distances(rows: pd.DataFrame, x: pd.Series | float, y: pd.Series | float) -> pd.Series:
    distances = ((rows["subject_x"] - x) ** 2 + (rows["subject_y"] - y) ** 2) ** 0.5
    return distances.where(get_detection_mask(rows), MISSED_ERROR)


def _estimate_detected_mean(rows: pd.DataFrame, values: pd.Series) -> MetricValue:
    mean = estimate_mean(values.fillna(0), rows["series"], get_detection_mask(rows))
    return replace_nan_estimate(mean, "No subject was found in any image.")
