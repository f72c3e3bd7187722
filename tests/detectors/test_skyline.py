import numpy as np
import pytest

from anchorcomp.composition.types import SKYLINE_COLUMNS, compute_crop_horizon
from anchorcomp.detectors.evaluator import apply_hysteresis
from anchorcomp.detectors.skyline import ROWS, compute_sky_edges, decode_sky_map

IMAGE = np.zeros((32, 32, 3), np.uint8)


def create_sky_map(height, sharpness=4.0):
    rows = np.arange(ROWS, dtype=np.float32)[:, None] + 0.5
    return np.tile(sharpness * (height * ROWS - rows), SKYLINE_COLUMNS)


@pytest.mark.parametrize("height", [0.1, 0.333, 0.502, 0.9])
def test_edge_has_subpixel_precision(height):
    np.testing.assert_allclose(compute_sky_edges(create_sky_map(height)), height, atol=0.1 / ROWS)


def test_hysteresis_recovers_an_uncertain_sky_and_keeps_its_edge():
    sky_map = create_sky_map(0.6).clip(-6, 2)
    sky_map[:64] = 0.3
    assert decode_sky_map(sky_map, IMAGE).anchor.horizon_conf == 0
    assert decode_sky_map(apply_hysteresis(sky_map), IMAGE).anchor.horizon_y == pytest.approx(0.6, abs=0.005)
    assert decode_sky_map(apply_hysteresis(np.full_like(sky_map, -2)), IMAGE).anchor.horizon_conf == 0


def test_sky_reflection_does_not_move_the_edge():
    sky_map = create_sky_map(0.25)
    sky_map[-20:] = 50
    np.testing.assert_allclose(compute_sky_edges(sky_map), 0.25, atol=1e-3)


def test_softer_edge_has_lower_confidence():
    sharp, soft = (decode_sky_map(create_sky_map(0.4, sharpness), IMAGE).anchor for sharpness in (4, 0.3))
    assert sharp.horizon_conf > 0.9 > soft.horizon_conf > 0


def test_anchor_follows_from_the_skyline():
    sky_map = create_sky_map(0.6)
    sky_map[:, :10] = -9
    detection = decode_sky_map(sky_map, IMAGE)
    assert detection.skyline.dtype == np.float32
    assert np.isnan(detection.skyline).tolist() == [True] * 10 + [False] * (SKYLINE_COLUMNS - 10)
    assert detection.anchor.horizon_y == compute_crop_horizon(detection.skyline, 0, 0, 1, 1)


@pytest.mark.parametrize(
    "sky_map",
    [create_sky_map(-1), create_sky_map(2), create_sky_map(0.5, 0.01)],
    ids=["ground", "sky", "uncertain"],
)
def test_missing_horizon_has_zero_confidence_and_no_skyline(sky_map):
    detection = decode_sky_map(sky_map, IMAGE)
    assert (detection.anchor.horizon_y, detection.anchor.horizon_conf) == (0.5, 0)
    assert np.isnan(detection.skyline).all()
