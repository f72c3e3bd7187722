import numpy as np
import pandas as pd
import pytest

from anchorcomp.composition.class_maps import find_largest_component
from anchorcomp.evaluation.metrics import subject


def test_largest_component_gives_the_box_unless_it_is_too_small():
    mask = np.zeros((40, 80), bool)
    mask[:2, :2] = True
    assert find_largest_component(mask) is None
    mask[10:30, 40:60] = True
    assert find_largest_component(mask).edges == (0.5, 0.25, 0.75, 0.75)


def test_miss_counts_in_centre_error_and_not_in_size_error():
    requested = {"x": 0.5, "y": 0.5, "width": 0.2, "height": 0.4}
    detected = {"x": 0.53, "y": 0.46, "width": 0.3, "height": 0.1}
    rows = pd.DataFrame({f"subject_{name}": [value, np.nan] for name, value in detected.items()})
    rows = rows.assign(
        series=[0, 1], **{f"target_subject_{name}": value for name, value in requested.items()}
    )
    assert subject.compute_centre_error(rows).value == pytest.approx((0.05 + 0.5) / 2)
    assert subject.compute_detected_centre_error(rows).value == pytest.approx(0.05)
    assert subject.compute_size_error(rows).value == pytest.approx(0.2)
    assert subject.compute_miss_rate(rows).value == 0.5
