import numpy as np
import pytest

from anchorcomp.detectors.hough import detect_hough_horizon
from anchorcomp.evaluation.metrics.image import (
    compute_sharpness,
    compute_thirds_score,
    compute_tone,
    resize_to_paper_size,
)


@pytest.mark.parametrize(("x", "y", "expected"), [(341, 179, 1), (683, 357, 1), (512, 268, 0), (110, 440, 0)])
def test_thirds_score_is_1_only_near_an_intersection(x, y, expected):
    rng = np.random.default_rng(0)
    image = rng.integers(120, 130, (536, 1024, 3), np.uint8)
    image[y - 48 : y + 48, x - 64 : x + 64] = rng.integers(0, 256, (12, 16, 1)).repeat(8, 0).repeat(8, 1)
    assert compute_thirds_score(image) == expected


def test_sharpness_is_laplacian_variance_without_overflow():
    board = (np.indices((8, 8)).sum(axis=0) % 2 * 255).astype(np.uint8)
    assert compute_sharpness(np.dstack([board] * 3)) == (4 * 255) ** 2


def test_hough_detector_needs_nearest_neighbour_enlargement():
    image = np.full((64, 128, 3), 170, np.uint8)
    image[24:] = 110
    assert detect_hough_horizon(resize_to_paper_size(image)) == pytest.approx((24 / 64, 1), abs=0.005)
    assert detect_hough_horizon(resize_to_paper_size(image, smooth=True))[1] == 0


def test_only_images_of_another_size_are_resampled():
    image = np.random.default_rng(0).integers(0, 256, (536, 1024, 3), np.uint8)
    assert np.array_equal(resize_to_paper_size(image), image)
    assert resize_to_paper_size(image[:64, :128]).shape == image.shape


def test_black_and_white_image_has_maximum_contrast_and_clipping():
    image = np.zeros((4, 4, 3), np.uint8)
    image[2:] = 255
    assert compute_tone(image) == pytest.approx({"contrast": 0.5, "clipped": 1.0})


def test_one_saturated_channel_counts_as_clipped():
    image = np.full((4, 4, 3), 128, np.uint8)
    image[:1, :, 2] = 254
    assert compute_tone(image)["clipped"] == 0.25
