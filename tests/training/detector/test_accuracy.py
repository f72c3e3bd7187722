import numpy as np
import pytest

from anchorcomp.composition.types import Anchor
from anchorcomp.training.detector.accuracy import HorizonCase, compute_error, crop_case

PHOTO = HorizonCase(np.zeros((400, 500, 3), np.uint8), np.full(500, 0.5))
PHOTO.rgb[:200] = 255


@pytest.mark.parametrize("target", [0.1, 0.5, 0.9])
def test_crop_has_its_horizon_at_the_target_in_pixels_and_label(target):
    crop = crop_case(PHOTO, target)
    assert crop.rgb.shape[1] == 2 * crop.rgb.shape[0]
    assert crop.horizon == pytest.approx(crop.rgb.mean() / 255) == pytest.approx(target, abs=0.005)


def test_missed_horizon_is_an_error_even_where_the_label_is_one_half():
    assert compute_error(Anchor(0.5, 0, 0, 0), PHOTO) == 0.5
    assert compute_error(Anchor(0.5, 0.1, 0, 0), PHOTO) == 0
