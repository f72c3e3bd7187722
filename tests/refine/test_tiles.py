import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from anchorcomp.refine.tiles import blend_tile, iter_tiles


def blend_tiles(width, height, size, render_tile):
    output = np.zeros((2 * height, 2 * width, 3), np.uint8)
    for index, (tile, alpha) in enumerate(iter_tiles(width, height, size)):
        blend_tile(output, tile, alpha, render_tile(index, tile))
    return output


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([16, 24]))
def test_consistent_tiles_reproduce_the_image_at_any_size(width, height, size):
    rgb = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    output = blend_tiles(
        width, height, size, lambda _, tile: tile.crop_array(rgb).repeat(2, 0).repeat(2, 1) * 1.0
    )
    assert np.array_equal(output, rgb.repeat(2, 0).repeat(2, 1))


@given(st.integers(33, 130), st.integers(33, 130))
def test_inconsistent_tiles_leave_no_seam(width, height):
    levels = np.random.default_rng(0).choice([0.0, 200.0], 64)
    levels[:2] = 0, 200
    output = blend_tiles(width, height, 32, lambda index, _: np.full((64, 64, 3), levels[index])).astype(int)
    assert np.ptp(output) > 50
    assert max(np.abs(np.diff(output, axis=axis)).max() for axis in (0, 1)) <= 200 / 7
