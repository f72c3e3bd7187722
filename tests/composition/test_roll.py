import numpy as np
import pytest

from anchorcomp.composition.roll import LevelFrame
from anchorcomp.composition.tilt import compute_tilt_offsets
from anchorcomp.composition.types import OUTLINE_POINTS, Anchor, Box, Composition
from anchorcomp.evaluation.metrics.shape import measure_texture_tilt

WIDTH, HEIGHT = 256, 128
CENTRES = (np.arange(OUTLINE_POINTS) + 0.5) / OUTLINE_POINTS


def compute_coordinates(frame):
    return (np.arange(frame.width) + 0.5) / frame.width, (
        np.arange(frame.height)[:, None] + 0.5
    ) / frame.height


def convert_to_rgb(values):
    return np.dstack([values] * 3).astype(np.float32)


@pytest.mark.parametrize("tilt", [-15, 2, 11])
def test_rotated_image_has_the_requested_skyline_and_subject(tilt):
    outline = (0.4 + 0.08 * np.sin(5 * CENTRES)).astype(np.float32)
    requested = Composition(Anchor(0.3, 1, 0, 0), Box(0.8, 0.7, 0.1, 0.2), None, outline, tilt)
    frame = LevelFrame.from_tilt(WIDTH, HEIGHT, tilt, 16)
    level, (x, y) = frame.convert_composition(requested), compute_coordinates(frame)
    offsets = compute_tilt_offsets(tilt, WIDTH / HEIGHT, OUTLINE_POINTS)
    for heights, expected in (
        (level.outline, outline),
        (np.full(OUTLINE_POINTS, level.anchor.horizon_y), 0.3),
    ):
        sky = frame.rotate_image(convert_to_rgb(y < np.interp(x, CENTRES, heights)), tilt)[..., 0]
        measured = sky.mean(0).reshape(OUTLINE_POINTS, -1).mean(1)
        np.testing.assert_allclose(measured, expected + offsets, atol=0.008)

    left, top, right, bottom = level.subject.edges
    mask = convert_to_rgb((left < x) & (x < right) & (top < y) & (y < bottom))
    rows, columns = np.nonzero(frame.rotate_image(mask, tilt)[..., 0] > 0.5)
    assert (columns.mean() / WIDTH, rows.mean() / HEIGHT) == pytest.approx((0.8, 0.7), abs=0.01)
    assert len(rows) / (WIDTH * HEIGHT) == pytest.approx(0.02, rel=0.1)


def test_texture_rotates_with_the_horizon():
    frame = LevelFrame.from_tilt(WIDTH, HEIGHT, 9, 8)
    waves = convert_to_rgb(np.repeat(128 + 60 * np.sin(80 * compute_coordinates(frame)[1]), frame.width, 1))
    image = frame.rotate_image(waves.astype(np.uint8), 9)
    assert measure_texture_tilt(image, np.full(64, 0.2)) == pytest.approx(9, abs=0.3)


@pytest.mark.parametrize("size", [(256, 128), (64, 160), (96, 96)])
def test_frame_covers_every_corner(size):
    frame = LevelFrame.from_tilt(*size, -15, 4)
    x, y = np.meshgrid(np.arange(frame.width), np.arange(frame.height))
    sources = frame.rotate_image(np.dstack([x, y, y]).astype(np.float32), -15)
    assert frame.width % 8 == frame.height % 8 == 0
    assert np.diff(sources[..., 0], axis=1).min() > 0.7 < np.diff(sources[..., 1], axis=0).min()


def test_zero_tilt_changes_nothing():
    frame, composition = LevelFrame.from_tilt(50, 30, 0, 16), Composition(Anchor(0.3, 1, 0, 0))
    assert (frame.width, frame.height) == (50, 30) and frame.convert_composition(composition) is composition
