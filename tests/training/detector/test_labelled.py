import csv

import numpy as np
import pytest

from anchorcomp.training.detector.labelled import compute_mask_skyline, list_labelled_photos
from anchorcomp.utils.errors import UserError


def test_sky_counts_only_where_it_is_connected_to_the_top():
    sky = np.array([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 0, 1], [0, 0, 0, 1]], bool)
    assert compute_mask_skyline(sky).tolist() == [0.75, 0.75, 0, 0]


def test_invalid_directory_names_the_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"labels\.csv"):
        list_labelled_photos(tmp_path, tmp_path)


def test_masks_give_the_published_horizons_and_each_video_is_in_one_split(shared):
    photos = list_labelled_photos(shared / "data/skylines", shared / "data/coco")
    rows = list(csv.DictReader((shared / "data/skylines/labels.csv").read_text().splitlines()))
    pairs = list(zip(photos, rows, strict=False))
    video_splits = {(row["sequence"], photo.split) for photo, row in pairs if row["sequence"]}
    assert len(video_splits) == len({video for video, _ in video_splits}) > 1
    assert {photo.split for photo in photos if photo.source == "ahmad_web"} == {"test"}
    for photo, row in pairs[::25]:
        edges = photo.read_skyline()[photo.read_skyline() > 0]
        assert (np.median(edges) if len(edges) else 0) == pytest.approx(
            float(row["skyline_y"] or 0), abs=1e-3
        )
