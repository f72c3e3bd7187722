import numpy as np

from anchorcomp.composition.types import Anchor
from anchorcomp.data.images import read_image
from anchorcomp.fit.extension import (
    SourceImage,
    extend_image,
    find_strips,
    join_strips,
    write_extended_images,
)


def test_extension_keeps_the_pixels_and_adds_no_second_horizon():
    image = np.broadcast_to(np.arange(40, dtype=np.uint8)[:, None, None], (40, 100, 3))
    sky_row, ground_row = (round(40 * height) for height in find_strips(np.full(64, 0.25)))
    rows = extend_image(image, sky_row, ground_row)[:, 0, 0]
    assert rows[20:60].tolist() == list(range(40))
    assert (rows[:20] < 10).all()
    assert (rows[60:] > 10).all()
    assert np.abs(np.diff(rows.astype(int))).max() == 1


def test_an_image_without_a_horizon_is_all_ground():
    assert find_strips(np.full(64, np.nan)) == (0, 0)


def test_smooth_ground_gets_a_level_skyline_and_rough_ground_keeps_its_texture():
    sky, rng = np.full((5, 100, 3), 250, np.uint8), np.random.default_rng(0)
    rough = rng.integers(0, 100, (30, 100, 3), np.uint8)
    level, ridge = (join_strips(sky, ground, 40, rng)[0] for ground in (np.zeros_like(rough), rough))
    assert set((level[..., 0] > 150).sum(0)) == {40}
    assert (ridge[..., 0] > 150).sum(0).std() > 2
    assert ridge[60:].std() > 0.95 * rough.std()


def test_each_extended_image_has_the_skyline_of_its_pixels(tmp_path):
    skyline = np.linspace(0.3, 0.6, 64, dtype=np.float32)
    foliage = np.random.default_rng(0).integers(20, 120, (50, 64, 3), np.uint8)
    slope = np.where((np.arange(50)[:, None, None] + 0.5) / 50 < skyline[:, None], 250, foliage)
    sources = [
        SourceImage(slope, "slope", "", Anchor(0.45, 0.9, 0, 0), skyline),
        SourceImage(foliage, "forest", "", Anchor(0.5, 0, 0, 0), np.full(64, np.nan)),
    ]
    photos = write_extended_images(sources, tmp_path, 32, 0.3)
    assert [photo.caption for photo in photos] == ["slope", "forest"] * 2
    for photo in photos:
        pixels = read_image(tmp_path / photo.file)
        assert pixels.shape == (photo.height, photo.width, 3)
        np.testing.assert_allclose((pixels[..., 0] > 160).mean(0), photo.skyline, atol=0.015)
