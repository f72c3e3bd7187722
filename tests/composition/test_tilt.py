import numpy as np
import pytest
import torch

from anchorcomp.composition.regions import rasterize_bands
from anchorcomp.composition.tilt import compute_tilt_offsets, fit_tilt, level_outline


def test_a_positive_tilt_lowers_the_right_end_by_the_tangent_in_pixels():
    offsets = compute_tilt_offsets(45, aspect=2, count=4)  # columns 0.5 frame heights apart
    np.testing.assert_allclose(offsets, [-0.75, -0.25, 0.25, 0.75], atol=1e-6)


def test_the_fitted_tilt_ignores_a_tower_and_columns_without_sky():
    heights = 0.5 + compute_tilt_offsets(-7, 1.5, 64)
    heights[5:12], heights[50:] = 0.1, np.nan
    assert fit_tilt(heights, 1.5) == pytest.approx(-7, abs=0.01)
    assert fit_tilt(np.full(64, np.nan), 1.5) is None


def test_a_levelled_outline_keeps_its_median():
    outline = np.linspace(0.2, 0.6, 32) ** 2
    level = level_outline(outline)
    assert fit_tilt(level, 2) == pytest.approx(0, abs=1e-3)
    assert np.median(level) == pytest.approx(np.median(outline))


@pytest.mark.parametrize("grid", [(32, 64), (64, 32)])
def test_bands_have_the_requested_tilt_on_any_grid(grid):
    offsets, tilts = torch.tensor([-0.05, 0.05]), torch.tensor([[10.0]])
    sky = rasterize_bands(torch.full((1, 32), 0.5), offsets, grid, tilts)[0, :, :, 0]
    assert fit_tilt(sky.mean(0).numpy(), grid[1] / grid[0]) == pytest.approx(10, abs=0.1)
