"""Metrics of measured against requested horizons.

`rows` are one model's results for one suite. `detector` is the prefix of the columns to read.
"""

import numpy as np
import pandas as pd

from anchorcomp.composition.types import NO_HORIZON_Y
from anchorcomp.evaluation.statistics import (
    Estimate,
    MetricValue,
    Missing,
    estimate_mean,
    estimate_slope,
    replace_nan_estimate,
)

EVALUATOR, PAPER = "", "paper_"
MISSED_ERROR = 0.5
NO_DETECTION_REASON = "No horizon was detected in any image."
MISSED_HORIZON_RULE = (
    f"An image with no detected horizon has an error of {MISSED_ERROR}, and counts at height "
    f"{NO_HORIZON_Y} in slopes and charts."
)


def get_detection_mask(rows: pd.DataFrame, detector: str = EVALUATOR) -> pd.Series:
    """Return whether `detector` found a horizon in each row."""
    return rows[f"{detector}horizon_conf"] > 0


def compute_errors(rows: pd.DataFrame, detector: str = EVALUATOR) -> pd.Series:
    """Return each row's distance from its target, or `MISSED_ERROR` where no horizon was detected."""
    distances = (rows[f"{detector}horizon_y"] - rows["target_y"]).abs()
    return distances.where(get_detection_mask(rows, detector), MISSED_ERROR)


def compute_mean_error(rows: pd.DataFrame) -> Estimate:
    return estimate_mean(compute_errors(rows), rows["series"])


def compute_miss_rate(rows: pd.DataFrame) -> Estimate:
    return estimate_mean(~get_detection_mask(rows), rows["series"])


def compute_detection_rate(rows: pd.DataFrame, detector: str) -> Estimate:
    return estimate_mean(get_detection_mask(rows, detector), rows["series"])


def compute_deviation(rows: pd.DataFrame, detector: str) -> MetricValue:
    """Return the paper's deviation: the mean error over the rows with a detected horizon."""
    mean = estimate_mean(compute_errors(rows, detector), rows["series"], get_detection_mask(rows, detector))
    return replace_nan_estimate(mean, NO_DETECTION_REASON)


def compute_horizon_slope(rows: pd.DataFrame, detector: str = EVALUATOR) -> MetricValue:
    """Return the slope of measured on requested horizon. Misses are at `NO_HORIZON_Y`, which flattens it."""
    return compute_slope(rows, "target_y", f"{detector}horizon_y")


def compute_slope(rows: pd.DataFrame, requested_column: str, measured_column: str) -> MetricValue:
    """Return the least-squares slope of `measured_column` on `requested_column`."""
    if rows[requested_column].nunique() < 2:
        return Missing("A slope needs two or more requested values.")
    return estimate_slope(rows[requested_column], rows[measured_column], rows["series"])


def pair_with_every_target(rows: pd.DataFrame, targets: list[float]) -> pd.DataFrame:
    """Repeat each of `rows` for each of `targets`. Its mean error is the expectation over random targets."""
    columns = [f"{detector}horizon_{name}" for detector in (EVALUATOR, PAPER) for name in ("y", "conf")]
    repeated = rows[["series", *columns]].iloc[np.repeat(np.arange(len(rows)), len(targets))]
    return repeated.assign(target_y=np.tile(targets, len(rows))).reset_index(drop=True)
