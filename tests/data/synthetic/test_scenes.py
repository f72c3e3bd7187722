import numpy as np
import pytest

from anchorcomp.data.synthetic.canvas import TIMES, Canvas
from anchorcomp.data.synthetic.scenes import CATEGORIES, SCENE_CLASSES, render_scene


@pytest.mark.parametrize("category", CATEGORIES)
def test_seed_determines_the_scene_at_any_resolution(category):
    scene, large = render_scene(category, 7, (64, 48)), render_scene(category, 7, (256, 192))
    assert np.array_equal(scene.image, render_scene(category, 7, (64, 48)).image)
    assert not np.array_equal(scene.image, render_scene(category, 8, (64, 48)).image)
    assert np.abs(large.image.reshape(48, 4, 64, 4, 3).mean(axis=(1, 3)) - scene.image).mean() < 6


@pytest.mark.parametrize("size", [(16, 16), (300, 20), (20, 300)])
@pytest.mark.parametrize("category", CATEGORIES)
def test_any_shape_renders(category, size):
    scene = render_scene(category, 0, size)
    assert (scene.image.shape, scene.image.dtype, scene.skyline.shape) == (
        (*size[::-1], 3),
        np.uint8,
        size[:1],
    )


@pytest.mark.parametrize("category", CATEGORIES)
def test_skyline_is_the_last_row_of_visible_sky(category, monkeypatch):
    paint_sky = Canvas.paint_sky

    def paint_black_sky(canvas):
        paint_sky(canvas)
        canvas.rgb[:] = 0

    monkeypatch.setattr(Canvas, "paint_sky", paint_black_sky)
    for seed in range(6):
        scene = render_scene(category, seed, (96, 64))
        assert np.abs(scene.image.any(axis=2).argmax(axis=0) - scene.skyline * 64).max() < 1.01


@pytest.mark.parametrize("category", CATEGORIES)
def test_horizons_span_the_frame_and_have_contrast_at_every_time_of_day(category):
    scenes = [render_scene(category, seed, (64, 64)) for seed in range(40)]
    horizons = [scene.horizon_y for scene in scenes]
    assert 0.15 <= min(horizons) < 0.25 and 0.75 < max(horizons) <= 0.85
    assert {scene.caption for scene in scenes} == {f"{category} at {time}" for time in TIMES}
    for scene in scenes:
        rows, columns = (scene.skyline * 64).astype(int), np.arange(64)
        step = scene.image[rows - 1, columns].astype(int) - scene.image[rows + 1, columns]
        assert np.median(np.abs(step).max(axis=1)) > 20


def test_mask_and_box_match_the_painted_balloon(monkeypatch):
    scenes = [render_scene(CATEGORIES[seed % 4], seed, (128, 64), objects=True) for seed in range(24)]
    assert set(np.unique([scene.mask for scene in scenes])) == set(range(len(SCENE_CLASSES)))
    assert {scene.subject is None for scene in scenes} == {True, False}
    monkeypatch.setattr("anchorcomp.data.synthetic.canvas._BALLOON_COLOURS", ("0000ff",) * 3)
    for seed, scene in enumerate(scenes):
        balloon = scene.mask == SCENE_CLASSES.index("balloon")
        recoloured = render_scene(CATEGORIES[seed % 4], seed, (128, 64), objects=True).image
        changed = np.abs(recoloured.astype(int) - scene.image).max(2) > 135
        assert not (changed & ~balloon).any() and changed.any() == bool(scene.subject)
        if scene.subject:
            rows, columns = np.nonzero(balloon)
            edges = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
            assert np.multiply(scene.subject.edges, (128, 64) * 2) == pytest.approx(edges, abs=1)
