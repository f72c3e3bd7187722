import subprocess
import sys

import cv2
import numpy as np
import pytest

from anchorcomp.data.synthetic.scenes import CATEGORIES, render_scene
from anchorcomp.detectors.assets import PACKAGED_WEIGHTS
from anchorcomp.detectors.registry import compute_detector_digest, load_detector
from anchorcomp.utils.errors import UserError


@pytest.fixture(params=["skyline", "dinov2"])
def detector(request):
    try:
        return load_detector(request.param)
    except UserError as error:
        pytest.skip(str(error))


def render_sky_over(ground, horizon, width=128, height=64):
    rows = np.arange(height)[:, None, None]
    sky = np.array([110, 160, 225]) + rows / height * [70, 50, 10]
    coverage = (horizon * height - rows).clip(0, 1)
    return np.tile(coverage * sky + (1 - coverage) * ground, (1, width, 1)).astype(np.uint8)


@pytest.mark.parametrize("ground", [(20, 70, 120), (205, 170, 115)], ids=["sea", "sand"])
@pytest.mark.parametrize("horizon", [0.1, 0.333, 0.508, 0.9])
def test_sharp_edge_is_detected_to_a_third_of_a_pixel(detector, ground, horizon):
    detection = detector(render_sky_over(ground, horizon))
    assert detection.anchor.horizon_y == pytest.approx(horizon, abs=0.005)
    assert detection.anchor.horizon_conf > 0.8
    np.testing.assert_allclose(detection.skyline, horizon, atol=0.02)


@pytest.mark.parametrize(("width", "height"), [(1949, 1024), (300, 900), (64, 32)])
def test_detection_is_independent_of_image_size(detector, width, height):
    # With grain: dinov2 misses one in twenty perfectly flat grounds, since a flat colour counts as sky.
    grain = cv2.resize(
        np.random.default_rng(0).integers(12, size=(32, 64, 3), dtype=np.uint8), (width, height)
    )
    anchor = detector(render_sky_over((60, 90, 40), 0.625, width, height) + grain).anchor
    assert anchor.horizon_y == pytest.approx(0.625, abs=0.01)


@pytest.mark.parametrize("category", CATEGORIES)
def test_rendered_scene_is_detected_at_its_horizon(detector, category):
    scene = render_scene(category, 0, (128, 64))
    assert detector(scene.image).anchor.horizon_y == pytest.approx(np.nanmedian(scene.skyline), abs=0.02)


def test_noise_flat_colours_and_textures_have_no_horizon(detector):
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(536, 1024, 3), dtype=np.uint8)
    y, x = np.mgrid[:64, :128]
    images = [noise, noise[:64, :128], cv2.resize(noise[:16, :32], (128, 64))]
    images += [np.full((64, 128, 3), colour, np.uint8) for colour in (0, 255, (120, 170, 230))]
    images += [np.uint8(np.dstack([shade % 2 * 255] * 3)) for shade in (y // 4, y // 8 + x // 8)]
    images.append(noise[:1, :1])
    assert [detector(image).anchor.horizon_conf for image in images] == [0] * len(images)


def test_digest_needs_no_numpy_and_default_detector_no_torch():
    script = """
import sys
from anchorcomp.detectors.registry import compute_detector_digest, load_detector
compute_detector_digest("skyline"), compute_detector_digest("dinov2")
assert "numpy" not in sys.modules
import numpy
load_detector("skyline")(numpy.zeros((8, 8, 3), "uint8"))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_packaged_weights_are_under_two_megabytes_each():
    assert all(path.stat().st_size < 2_000_000 for path in PACKAGED_WEIGHTS.values())


def test_digest_depends_on_the_weights(tmp_path, monkeypatch):
    packaged_digest = compute_detector_digest("skyline")
    (tmp_path / "other.onnx").write_bytes(b"other")
    monkeypatch.setitem(PACKAGED_WEIGHTS, "skyline", tmp_path / "other.onnx")
    assert compute_detector_digest.__wrapped__("skyline") != packaged_digest


def test_unknown_name_lists_the_choices():
    with pytest.raises(UserError, match=r"'hough'.*skyline, paper, dinov2"):
        load_detector("hough")
