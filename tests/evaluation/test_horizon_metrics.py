import pandas as pd
import pytest

from anchorcomp.evaluation.metrics import horizon
from anchorcomp.evaluation.statistics import Missing


def create_rows(*pairs):
    """Return rows for (target, horizon or None) pairs, two per series, equal for both detectors."""
    table = pd.DataFrame(
        [(n // 2, target, y or 0.5, float(y is not None)) for n, (target, y) in enumerate(pairs)],
        columns=["series", "target_y", "horizon_y", "horizon_conf"],
    )
    return table.assign(paper_horizon_y=table["horizon_y"], paper_horizon_conf=table["horizon_conf"])


def test_missed_horizon_has_error_of_half_even_at_the_middle_target():
    rows = create_rows((0.5, None), (0.3, 0.4))
    assert horizon.compute_mean_error(rows).value == pytest.approx(0.3)
    assert horizon.compute_miss_rate(rows).value == 0.5


def test_deviation_excludes_misses_and_is_missing_if_all_are_missed():
    assert horizon.compute_deviation(
        create_rows((0.5, None), (0.3, 0.4)), horizon.PAPER
    ).value == pytest.approx(0.1)
    assert isinstance(
        horizon.compute_deviation(create_rows((0.3, None), (0.3, None)), horizon.PAPER), Missing
    )


def test_shuffled_targets_raise_only_a_steered_models_error():
    steered, unsteered = create_rows((0.2, 0.2), (0.8, 0.8)), create_rows((0.2, 0.3), (0.8, 0.3))
    for rows, error, slope in ((steered, 0, 1), (unsteered, 0.3, 0)):
        assert horizon.compute_mean_error(rows).value == pytest.approx(error)
        assert horizon.compute_horizon_slope(rows).value == pytest.approx(slope)
        assert horizon.compute_mean_error(
            horizon.pair_with_every_target(rows, [0.2, 0.8])
        ).value == pytest.approx(0.3)


def test_slope_is_missing_for_a_single_target():
    assert isinstance(horizon.compute_horizon_slope(create_rows((0.3, 0.3), (0.3, 0.4))), Missing)
