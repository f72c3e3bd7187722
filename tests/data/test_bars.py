import csv

import numpy as np
import pytest

from anchorcomp.data.bars import find_content_box
from anchorcomp.data.images import read_image
from anchorcomp.data.synthetic.scenes import render_scene

SCENE = render_scene("mountain", 4, (160, 120))
FULL_BOX = (0, 0, 160, 120)


@pytest.mark.parametrize("black", [0, 16])
@pytest.mark.parametrize(
    "bars", [(0, 20, 0, 20), (30, 0, 30, 0), (9, 15, 9, 12), (0, 14, 0, 0), (0, 0, 0, 14)]
)
def test_bars_are_found_to_the_pixel(bars, black):
    left, top, right, bottom = bars
    padded = np.pad(SCENE.image, ((top, bottom), (left, right), (0, 0)), constant_values=black)
    assert find_content_box(padded) == (left, top, left + 160, top + 120)


def test_a_black_sky_and_a_silhouette_are_not_bars():
    sky = (np.arange(120)[:, None] / 120 < SCENE.skyline)[..., None]
    assert find_content_box(SCENE.image * ~sky) == FULL_BOX
    assert find_content_box(SCENE.image * sky) == FULL_BOX
    assert find_content_box(SCENE.image * (~sky & np.roll(sky, 20, axis=0))) == FULL_BOX


def test_a_letterboxed_night_keeps_its_black_sky():
    night = SCENE.image * (np.arange(120)[:, None] / 120 > SCENE.skyline)[..., None]
    assert find_content_box(np.pad(night, ((12, 12), (0, 0), (0, 0)))) == (0, 12, 160, 132)


@pytest.mark.parametrize("peak", [0, 255])
def test_a_black_image_and_a_fade_from_black_are_not_cropped(peak):
    fade = np.linspace(0, peak, 120).astype(np.uint8)[:, None, None]
    assert find_content_box(np.broadcast_to(fade, (120, 160, 3))) == FULL_BOX


def test_the_bars_of_real_photos_are_removed(shared):
    directory = shared / "data" / "landscapes"
    for row in csv.DictReader((directory / "black_bars.csv").read_text().splitlines()):
        rgb = read_image(directory / row["file"])
        left, top, right, bottom = find_content_box(rgb)
        sizes = {"left": left, "top": top, "right": rgb.shape[1] - right, "bottom": len(rgb) - bottom}
        assert all(-2 <= size - int(row[f"{side}_px"]) <= 8 for side, size in sizes.items()), row["file"]
