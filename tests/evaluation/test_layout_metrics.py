import numpy as np
import pandas as pd
import pytest

from anchorcomp.composition.class_maps import compute_image_iou, count_overlaps
from anchorcomp.composition.types import Layout
from anchorcomp.evaluation.metrics import layout

CLASSES = ["sky", "dog", "cat"]


def test_overlaps_merge_instances_and_ignore_unlabelled_pixels():
    requested = Layout(np.array([[1, 1, 1, 1], [2, 3, 0, 0]], np.uint8), ("sky", "dog", "dog"))
    counts = count_overlaps(requested, np.array([[0, 0, 1, 2], [1, 1, 1, 2]]), CLASSES)
    assert counts == {"sky": [4, 2, 4], "dog": [2, 2, 3], "cat": [0, 0, 1]}
    assert compute_image_iou(counts) == pytest.approx((2 / 4 + 2 / 3) / 2)


def test_background_pixels_count_in_the_union():
    regions = np.pad(np.ones((30, 30), np.uint8), 35)
    requested = Layout(regions, ("dog",))
    full_frame, exact = np.ones((100, 100), int), np.where(regions, 1, len(CLASSES))
    assert count_overlaps(requested, full_frame, CLASSES, background=True) == {"dog": [900, 900, 10_000]}
    assert count_overlaps(requested, exact, CLASSES, background=True) == {"dog": [900, 900, 900]}


def test_pooled_iou_sums_pixels_and_counts_false_positives():
    counts = [{"sky": [90, 90, 90]}, {"dog": [10, 5, 10], "sky": [0, 0, 4], "cat": [0, 0, 1]}]
    overall, by_class = layout.compute_pooled_iou(pd.DataFrame({"overlaps": counts, "photo": ["a", "b"]}))
    assert {name: iou.value for name, iou in by_class.items()} == {"dog": 0.5, "sky": 90 / 94}
    assert overall.value == pytest.approx((0.5 + 90 / 94) / 2)
    assert overall.interval == (0.5, 1)


def test_repeated_layouts_do_not_narrow_the_interval():
    rows = pd.DataFrame({"iou": [0.2, 0.5, 0.6, 0.9], "photo": list("abcd")})
    assert layout.compute_mean_iou(pd.concat([rows] * 9)).interval == pytest.approx(
        layout.compute_mean_iou(rows).interval
    )
