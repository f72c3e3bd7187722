"""Estimates with bootstrap confidence intervals.

The resampling unit is the series, because images with the same seed are not independent. Estimates over
the same number of series use the same resamples, so their difference or ratio is paired.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

RESAMPLES = 2000
MAX_BLOCKS = 1000  # with more series, adjacent ones are resampled together, which bounds the cost


@dataclass(frozen=True, eq=False)
class Estimate:
    draws: np.ndarray  # [1 + RESAMPLES]: the value on the data, then on each resample

    @property
    def value(self) -> float:
        return float(self.draws[0])

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% percentile interval, or None if most resamples have no finite value."""
        finite = self.draws[1:][np.isfinite(self.draws[1:])]
        if len(finite) <= RESAMPLES / 2:
            return None
        low, high = np.percentile(finite, [2.5, 97.5])
        return float(low), float(high)

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.draws + other.draws)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.draws - other.draws)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        return _divide_draws(self.draws, other.draws)


@dataclass(frozen=True)
class Missing:
    """The reason why a metric has no value."""

    reason: str


MetricValue = Estimate | Missing


def resample_groups(
    labels: ArrayLike, generator: np.random.Generator | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the group index of each of `labels`, and each group's count in every resample.

    The counts are [1 + RESAMPLES, groups], and row 0 is the data. Without `generator` they depend only on
    the number of groups, which pairs the estimates; pass one for independent resamples.
    """
    distinct, indices = np.unique(np.asarray(labels), return_inverse=True)
    group_count = min(len(distinct), MAX_BLOCKS)
    counts = _sample_counts(group_count, generator) if generator else _get_paired_counts(group_count)
    return indices * group_count // len(distinct), counts


def estimate_mean(values: ArrayLike, series: ArrayLike, weights: ArrayLike = 1.0) -> Estimate:
    """Estimate the weighted mean of `values`, one per image. A weight of 0 excludes an image."""
    groups, counts = resample_groups(series)
    image_weights = np.broadcast_to(np.asarray(weights, float), groups.shape)
    return _divide_draws(
        counts @ np.bincount(groups, image_weights * np.asarray(values)),
        counts @ np.bincount(groups, image_weights),
    )


def estimate_median(values: ArrayLike, series: ArrayLike) -> Estimate:
    """Estimate the median of `values`, one per image."""
    groups, counts = resample_groups(series)
    repeats = counts[:, groups].astype(int)
    medians = [
        np.median(np.repeat(np.asarray(values, float), row)) if row.any() else np.nan for row in repeats
    ]
    return Estimate(np.array(medians))


def estimate_totals(values: np.ndarray, series: ArrayLike) -> np.ndarray:
    """Return the column sums of `values` [images, N] on the data and each resample: [1 + RESAMPLES, N]."""
    groups, counts = resample_groups(series)
    sums = np.zeros((counts.shape[1], values.shape[1]))
    np.add.at(sums, groups, values)
    return counts @ sums


def estimate_pair_mean(values: np.ndarray, series: ArrayLike, mask: np.ndarray | bool = True) -> Estimate:
    """Estimate the mean of `values[i, j]` over the image pairs in `mask` that are from different series."""
    groups, counts = resample_groups(series)
    membership = np.eye(counts.shape[1])[groups]  # [images, groups]
    pair_mask = mask & (groups[:, None] != groups)

    def sum_pairs(matrix: np.ndarray) -> np.ndarray:
        return (counts @ (membership.T @ matrix @ membership) * counts).sum(axis=1)

    return _divide_draws(sum_pairs(values * pair_mask), sum_pairs(pair_mask))


def estimate_slope(x: ArrayLike, y: ArrayLike, series: ArrayLike) -> Estimate:
    """Estimate the least-squares slope of `y` on `x`. Every series must have the same values of `x`."""
    centred = np.asarray(x) - np.mean(np.asarray(x))
    return estimate_mean(centred * np.asarray(y), series) / estimate_mean(centred**2, series)


def pool_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of `estimates`, one for each training seed, with the seeds resampled too.

    A resample has one seed fewer than the data, which makes its variance unbiased (Rao and Wu, 1988).
    """
    count = len(estimates)
    if count == 1:
        return estimates[0]
    uniform = np.full(count, 1 / count)
    weights = np.random.default_rng(1).multinomial(count - 1, uniform, RESAMPLES) / (count - 1)
    draws = np.stack([estimate.draws for estimate in estimates], axis=1)
    return Estimate((draws * np.vstack([uniform, weights])).sum(axis=1))


def pool_values(values: Sequence[MetricValue]) -> MetricValue:
    """As `pool_estimates`, but Missing if any of `values` is."""
    missing = next((value for value in values if isinstance(value, Missing)), None)
    return missing or pool_estimates([value for value in values if isinstance(value, Estimate)])


def replace_nan_estimate(estimate: Estimate, reason: str) -> MetricValue:
    """Return `estimate`, or `Missing(reason)` if its value is not finite."""
    return estimate if math.isfinite(estimate.value) else Missing(reason)


def compute_column_mean(rows: pd.DataFrame, column: str) -> MetricValue:
    """Estimate the mean of `column`. It is Missing if any row lacks it: the remaining rows are biased."""
    reasons = [problems[column] for problems in rows["problems"] if column in problems]
    if not reasons:
        return estimate_mean(rows[column], rows["series"])
    prefix = "" if len(reasons) == len(rows) else f"On {len(reasons)} of {len(rows)} images: "
    return Missing(prefix + reasons[0])


def compute_difference(first: MetricValue, second: MetricValue) -> MetricValue:
    """Return the paired estimate of `first - second`."""
    return _combine_values(operator.sub, first, second)


def compute_ratio(first: MetricValue, second: MetricValue) -> MetricValue:
    """Return the paired estimate of `first / second`."""
    return _combine_values(operator.truediv, first, second)


def _combine_values(
    operation: Callable[[Estimate, Estimate], Estimate], first: MetricValue, second: MetricValue
) -> MetricValue:
    if isinstance(first, Missing):
        return first
    if isinstance(second, Missing):
        return second
    return replace_nan_estimate(operation(first, second), "The divisor is zero.")


def _sample_counts(group_count: int, generator: np.random.Generator) -> np.ndarray:
    resamples = generator.multinomial(group_count, np.full(group_count, 1 / group_count), RESAMPLES)
    return np.vstack([np.ones(group_count), resamples])


@lru_cache(maxsize=8)
def _get_paired_counts(group_count: int) -> np.ndarray:
    counts = _sample_counts(group_count, np.random.default_rng(0))
    counts[1:] *= group_count > 1  # a single series has no interval
    return counts


def _divide_draws(numerator: np.ndarray, denominator: np.ndarray) -> Estimate:
    undefined = np.full(len(numerator), np.nan)
    return Estimate(np.divide(numerator, denominator, out=undefined, where=denominator != 0))
