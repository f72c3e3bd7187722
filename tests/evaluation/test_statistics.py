import numpy as np
import pytest
from scipy import stats

from anchorcomp.evaluation.statistics import estimate_mean, estimate_slope


@pytest.mark.parametrize("count", [80, 5000])
def test_mean_interval_matches_student_t_interval(count):
    values = np.random.default_rng(1).normal(3, 2, count)
    estimate = estimate_mean(values, np.arange(count))
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert estimate.value == pytest.approx(values.mean())
    assert estimate.interval == pytest.approx((low, high), abs=0.06 * (high - low))


def test_repeated_images_in_a_series_do_not_narrow_the_interval():
    values, series = np.random.default_rng(2).normal(size=20), np.arange(20)
    repeated = estimate_mean(values.repeat(7), series.repeat(7))
    assert repeated.interval == pytest.approx(estimate_mean(values, series).interval)


def test_paired_difference_cancels_per_seed_variation():
    values, series = np.random.default_rng(3).normal(size=30), np.arange(30)
    difference = estimate_mean(values + 0.01, series) - estimate_mean(values, series)
    assert difference.interval == pytest.approx((0.01, 0.01))


def test_single_series_has_a_value_and_no_interval():
    estimate = estimate_mean([1, 2], [0, 0])
    assert (estimate.value, estimate.interval) == (1.5, None)


def test_slope_matches_least_squares():
    x = np.tile([0.2, 0.3, 0.8], 10)
    y = 0.7 * x + np.random.default_rng(4).normal(0.1, 0.05, 30)
    assert estimate_slope(x, y, np.arange(10).repeat(3)).value == pytest.approx(np.polyfit(x, y, 1)[0])
