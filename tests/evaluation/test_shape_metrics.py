import numpy as np
import pandas as pd
import pytest

from anchorcomp.evaluation.metrics import shape
from anchorcomp.evaluation.suites import SKYLINE, EvaluationSample


@pytest.mark.parametrize(
    ("direction", "expected"), [(12, 12), (-6, -6), (98, 8)], ids=["waves", "left", "trunks"]
)
def test_texture_tilt_is_the_direction_of_the_ground_alone(direction, expected):
    y, x = np.mgrid[:64, :128]
    angle = np.radians(direction)
    grey = np.where(y > 20, 128 + 60 * np.sin(0.8 * (y * np.cos(angle) - x * np.sin(angle))), 255)
    rgb = grey.astype(np.uint8)[..., None].repeat(3, 2)
    assert shape.measure_texture_tilt(rgb, np.full(64, 20 / 64)) == pytest.approx(expected, abs=0.3)
    assert shape.measure_texture_tilt(rgb, np.full(64, np.nan)) is None


def test_a_requested_skyline_has_the_target_as_its_median_and_differs_by_seed():
    first, second = (
        shape.sample_skyline(EvaluationSample(SKYLINE, "", "", 0, seed, 0.35), 64) for seed in (1, 2)
    )
    assert np.median(first) == pytest.approx(0.35, abs=0.002)
    assert np.abs(first - second).mean() > 0.02


def test_misses_count_in_both_errors():
    assert shape.compute_skyline_error(np.array([0.4, np.nan]), np.array([0.5, 0.5])) == pytest.approx(0.3)
    rows = pd.DataFrame({"tilt": [5.1, None, 4.0], "level": 5.0, "series": [0, 1, 2]})
    assert shape.compute_median_tilt_error(rows).value == pytest.approx(1)
