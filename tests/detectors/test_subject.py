from dataclasses import astuple

import numpy as np
import pytest

from anchorcomp.config.data import SubjectSettings
from anchorcomp.data.images import read_trimmed_image
from anchorcomp.detectors.subject import check_subject_detector, load_subject_detector, select_subject
from anchorcomp.utils.errors import UserError


def test_subject_is_the_largest_confident_box_within_the_area_limits():
    corners = np.array(
        [[0, 0, 1, 0.9], [0, 0, 0.8, 0.8], [0.5, 0.5, 1.2, 0.9], [0, 0, 0.2, 0.2], [0, 0, 0.01, 0.01]]
    )
    scores = np.array([0.99, 0.5, 0.8, 0.99, 0.99])
    assert astuple(select_subject(corners, scores)) == pytest.approx((0.75, 0.7, 0.5, 0.4))
    assert select_subject(corners[[0, 1, 4]], scores[[0, 1, 4]]) is None


def test_missing_detector_is_named(tmp_path):
    with pytest.raises(UserError, match=r"has no config\.json"):
        check_subject_detector(str(tmp_path))
    with pytest.raises(UserError, match="not a directory or a hub name"):
        check_subject_detector("/no/such/directory")


def test_detr_follows_a_mirrored_subject_and_finds_none_in_a_blank_image(shared):
    try:
        check_subject_detector(SubjectSettings.detector)
    except UserError:
        pytest.skip("needs DETR's weights")
    rgb = read_trimmed_image(shared / "data/coco/val2017/000000010363.jpg")
    detect = load_subject_detector(SubjectSettings.detector)
    box, blank, mirrored = detect([rgb, np.full((16, 128, 3), 128, np.uint8), rgb[:, ::-1].copy()])
    assert blank is None
    assert astuple(mirrored) == pytest.approx((1 - box.x, box.y, box.width, box.height), abs=0.05)
