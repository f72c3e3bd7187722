from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorcomp.composition.types import (
    OUTLINE_POINTS,
    SKYLINE_COLUMNS,
    Box,
    Layout,
    compute_central_window,
    compute_crop_horizon,
    compute_outline,
)


def create_level_skyline(height):
    return np.full(SKYLINE_COLUMNS, height, np.float32)


@settings(derandomize=True, max_examples=50)
@given(top=st.floats(0, 0.35), bottom=st.floats(0.45, 1))
def test_a_crops_horizon_is_on_the_same_row_of_the_photo(top, bottom):
    assert top + compute_crop_horizon(create_level_skyline(0.4), 0, top, 1, bottom) * (
        bottom - top
    ) == pytest.approx(0.4)


def test_only_the_columns_inside_the_crop_count():
    skyline = np.repeat(np.float32([0.2, 0.6]), SKYLINE_COLUMNS // 2)
    assert compute_crop_horizon(skyline, 0, 0, 0.5, 1) == pytest.approx(0.2)
    assert compute_crop_horizon(skyline, 0.5, 0, 1, 1) == pytest.approx(0.6)
    assert compute_crop_horizon(skyline, 0, 0, 1, 1) == pytest.approx(0.4)


def test_columns_without_sky_stay_out_of_the_median():
    skyline = create_level_skyline(0.5)
    skyline[:20], skyline[20:40] = np.nan, 0.1  # the second stretch loses its sky to the crop
    assert compute_crop_horizon(skyline, 0, 0.2, 1, 0.8) == pytest.approx(0.5)


@pytest.mark.parametrize(("top", "bottom"), [(0.5, 1), (0, 0.3)], ids=["ground alone", "sky alone"])
def test_a_crop_that_misses_the_skyline_has_no_horizon(top, bottom):
    assert compute_crop_horizon(create_level_skyline(0.4), 0, top, 1, bottom) is None


def test_a_narrow_gap_of_sky_is_no_horizon_until_the_crop_is_as_narrow():
    skyline = create_level_skyline(np.nan)
    skyline[-8:] = 0.3
    assert compute_crop_horizon(skyline, 0, 0, 1, 1) is None
    assert compute_crop_horizon(skyline, 0.999, 0, 1, 1) == pytest.approx(0.3)


def test_a_crop_rescales_a_box_trims_it_and_drops_it_when_most_is_outside():
    box = Box(0.5, 0.5, 0.2, 0.4)
    assert astuple(box.crop((0.25, 0, 0.75, 1))) == pytest.approx((0.5, 0.5, 0.4, 0.4))
    assert box.crop((0, 0.4, 1, 0.9)).edges == pytest.approx((0.4, 0, 0.6, 0.6))
    assert box.crop((0, 0.55, 1, 1)) is None


def test_the_largest_regions_are_kept_and_the_rest_become_unlabelled():
    layout = Layout(np.array([[1, 2, 2, 2, 4, 4, 0]], np.uint8), ("a", "b", "unseen", "d")).select_largest(2)
    assert (layout.regions.tolist(), layout.classes) == ([[0, 1, 1, 1, 2, 2, 0]], ("b", "d"))
    assert Layout(np.zeros((2, 2), np.uint8), ("a",)).select_largest(2).classes == ()


def test_the_central_window_has_the_frames_shape():
    assert compute_central_window(400, 400, 200, 100) == (0, 0.25, 1, 0.75)
    assert compute_central_window(800, 200, 100, 100) == (0.375, 0, 0.625, 1)


def test_an_outline_follows_a_slope_within_its_crop_and_ignores_a_tower():
    skyline = np.linspace(0.3, 0.5, 64, dtype=np.float32)
    skyline[40:42] = 0.05
    expected = np.linspace(0.3, 0.5, OUTLINE_POINTS)
    np.testing.assert_allclose(compute_outline(skyline, 0, 0, 1, 1), expected, atol=0.012)
    assert compute_outline(skyline, 0.5, 0.2, 1, 0.6)[[0, -1]] == pytest.approx([0.5, 0.75], abs=0.01)


def test_a_column_without_sky_is_ground_to_the_top():
    assert compute_outline(np.full(64, np.nan), 0, 0, 1, 1).max() < 0
