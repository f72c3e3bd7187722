import numpy as np
import pytest
from PIL import ExifTags, Image

import anchorcomp
from anchorcomp.compose.measurement import ImageMeasurement
from anchorcomp.composition.tilt import compute_cell_centres, fit_tilt
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.utils.errors import UserError


def test_tilt_is_positive_where_the_right_end_is_lower():
    scene = Image.fromarray(render_scene("ocean", 3, (384, 384)).image)
    clockwise = scene.rotate(-6, Image.Resampling.BICUBIC).crop((32, 32, 352, 352))
    assert anchorcomp.measure_image(clockwise).tilt == pytest.approx(6, abs=1)


def test_tilt_and_centre_horizon_ignore_a_tower_and_columns_without_sky():
    skyline = 0.15 + (compute_cell_centres(64) - 0.5) * 2 * np.tan(np.radians(12))
    skyline[skyline < 0], skyline[40:46] = np.nan, 0.02
    assert fit_tilt(skyline, 2) == pytest.approx(12)
    measurement = ImageMeasurement(float(np.nanmedian(skyline)), 12, skyline, 2)
    assert measurement.compute_centre_horizon(12) == pytest.approx(0.15)


def test_every_kind_of_image_gives_the_same_measurement(tmp_path):
    scene = render_scene("desert", 3, (128, 96))
    Image.fromarray(scene.image).save(tmp_path / "scene.png")
    images = [
        scene.image,
        scene.image / 255,
        Image.fromarray(scene.image).convert("RGBA"),
        tmp_path / "scene.png",
    ]
    (horizon,) = {anchorcomp.measure_image(image).horizon for image in images}
    assert horizon == pytest.approx(scene.horizon_y, abs=0.03)
    blank = anchorcomp.measure_image(np.full((32, 32, 3), 40, np.uint8))
    assert (blank.horizon, blank.tilt) == (None, None)
    with pytest.raises(UserError, match=r"shape \[3, 96, 128\]"):
        anchorcomp.measure_image(scene.image.transpose(2, 0, 1))


def test_pil_image_follows_its_exif_orientation():
    upright = Image.fromarray(render_scene("desert", 3, (128, 96)).image)
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    stored.getexif()[ExifTags.Base.Orientation] = 6
    assert anchorcomp.measure_image(stored).horizon == anchorcomp.measure_image(upright).horizon
