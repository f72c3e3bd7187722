import numpy as np
import pytest

from anchorcomp.detectors.saliency import (
    compute_average_saliency,
    compute_foreground_ratio,
    compute_spectral_residual,
    find_salient_regions,
)


def test_most_salient_region_contains_the_outlier():
    image = np.random.default_rng(0).integers(100, 110, (128, 256, 3), dtype=np.uint8)
    image[84:96, 180:200] = 250
    left, top, right, bottom = find_salient_regions(compute_spectral_residual(image))[0].box
    assert 0.6 < left < 190 / 256 < right < 0.9
    assert 0.5 < top < 90 / 128 < bottom < 0.9


def test_regions_are_sorted_by_score_and_small_ones_dropped():
    saliency = np.zeros((100, 200), np.float32)
    saliency[10:30, 20:60], saliency[50:70, 100:140], saliency[90:96, 10:16] = 0.6, 0.9, 1
    regions = find_salient_regions(saliency)
    assert [region.box for region in regions] == [(0.5, 0.5, 0.7, 0.7), (0.1, 0.1, 0.3, 0.3)]
    assert [region.score for region in regions] == pytest.approx([0.9, 0.6])


@pytest.mark.parametrize("level", [0, 255])
def test_blank_image_has_finite_saliency(level):
    assert 0 <= compute_average_saliency(np.full((40, 60, 3), level, np.uint8)) <= 1


def render_sky_over_sand(horizon):
    image = np.full((128, 256, 3), (120, 170, 230), np.uint8)
    image[horizon:] = (200, 170, 110)
    return image


@pytest.mark.parametrize("horizon", [20, 64, 110])
def test_foreground_ratio_is_the_object_area_at_any_horizon(horizon):
    image = render_sky_over_sand(horizon)
    assert compute_foreground_ratio(image) == 0
    image[32:96, 64:128] = (20, 70, 20)
    assert compute_foreground_ratio(image) == pytest.approx(1 / 8)
