import csv

import cv2
import numpy as np
import pytest

from anchorcomp.data.images import read_image
from anchorcomp.detectors.hough import HoughDetector, detect_hough_horizon


def render_bands(*rows):
    image = np.zeros((200, 400, 3), np.uint8)
    for row in rows:
        image[row:] = 255 - image[row:]
    return image


@pytest.fixture(params=["OpenCV 4", "OpenCV 5"])
def either_opencv(request, monkeypatch):
    hough_lines = cv2.HoughLinesP

    def reshape_lines(*args, **kwargs):
        detected = hough_lines(*args, **kwargs)
        lines = np.zeros((0, 4), np.int32) if detected is None else detected.reshape(-1, 4)
        if request.param == "OpenCV 5":
            return lines
        return lines[:, None] if len(lines) else None

    monkeypatch.setattr(cv2, "HoughLinesP", reshape_lines)


@pytest.mark.usefixtures("either_opencv")
@pytest.mark.parametrize(
    ("rows", "horizon", "confidence"),
    [((), 0.5, 0), ((20,), 0.1, 1), ((20, 70, 110), 0.35, 1), ((150,), 0.5, 0)],
    ids=["no line", "one line", "the nearest to 0.3 of many", "below the searched band"],
)
def test_lines_are_detected_with_either_opencv_version(rows, horizon, confidence):
    assert detect_hough_horizon(render_bands(*rows)) == pytest.approx((horizon, confidence), abs=0.006)


def test_tilted_line_is_not_a_horizon():
    image = cv2.line(render_bands(), (0, 20), (399, 90), (255, 255, 255), 3)
    detection = HoughDetector()(image)
    assert detection.anchor.horizon_conf == 0
    assert np.isnan(detection.skyline).all()


def test_authors_sample_matches_their_detector(shared):
    detection = HoughDetector()(read_image(shared / "data/authors/stage1_1k.png"))
    anchor = detection.anchor
    assert (anchor.horizon_y, anchor.horizon_conf) == pytest.approx((306 / 536, 0.701), abs=1e-3)
    assert anchor.avg_saliency == pytest.approx(0.398, abs=1e-3)
    assert anchor.fg_ratio == anchor.avg_saliency / 2
    np.testing.assert_allclose(detection.skyline, anchor.horizon_y)


def test_authors_sweep_panels_match_the_recorded_horizons(shared):
    authors = shared / "data/authors"
    rows = list(csv.DictReader((authors / "sweeps.csv").read_text().splitlines()))
    detected = [detect_hough_horizon(read_image(authors / row["file"]))[0] for row in rows]
    assert detected == pytest.approx([float(row["recomputed_y"]) for row in rows], abs=1e-4)
