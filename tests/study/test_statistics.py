import numpy as np
import pandas as pd
import pytest
from scipy import stats

from anchorcomp.study.statistics import CrossedBootstrap, compute_krippendorff_alpha

# Krippendorff (2011), Computing Krippendorff's Alpha-Reliability: four observers and twelve units.
OBSERVERS = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]


def create_bootstrap(table):
    """Return the bootstrap for `table`, whose rows are raters and columns are series."""
    return CrossedBootstrap(*np.indices(table.shape).reshape(2, -1))


@pytest.mark.parametrize(("nominal", "published"), [(True, 0.743), (False, 0.849)])
def test_alpha_matches_the_published_example(nominal, published):
    entries = [(unit, int(value)) for row in OBSERVERS for unit, value in enumerate(row) if value != "."]
    frame = pd.DataFrame(entries, columns=["unit", "value"])
    frame = frame[frame.duplicated("unit", keep=False)]
    estimate = compute_krippendorff_alpha(frame["value"], frame["unit"], frame["unit"], nominal=nominal)
    assert estimate.value == pytest.approx(published, abs=5e-4)
    assert estimate.interval[0] < published < estimate.interval[1] <= 1


@pytest.mark.parametrize("axis", [0, 1])
def test_repeated_raters_or_pairs_do_not_narrow_the_interval(axis):
    wins = np.moveaxis(np.repeat([[1], [0]] * 5, 50, axis=1), 0, axis)  # ten answers, each repeated 50 times
    low, high = create_bootstrap(wins).estimate_rate(wins.ravel()).interval
    assert 0.1 < low < 0.3 and 0.7 < high < 0.9


def test_unanimous_small_sample_has_a_nonzero_interval():
    wins = np.ones((5, 13))
    estimate = create_bootstrap(wins).estimate_rate(wins.ravel())
    assert estimate.value == 1
    assert 0.8 < estimate.interval[0] < 0.88  # Jeffreys' interval for 13 of 13 starts at 0.83
    assert 0.6 < create_bootstrap(wins).estimate_tau(wins.ravel(), wins.ravel()).interval[0] < 0.76


def test_intervals_cover_the_true_rate_with_rater_and_pair_effects():
    generator, covered = np.random.default_rng(1), 0
    for _ in range(100):
        preferences = (
            0.6
            + generator.normal(0, 0.5, (5, 1))
            + generator.normal(0, 1, 13)
            + generator.normal(0, 1, (5, 13))
        )
        low, high = create_bootstrap(preferences).estimate_rate(preferences.ravel() > 0).interval
        covered += low < stats.norm.cdf(0.6 / 1.5) < high
    assert covered >= 92


def test_correlations_match_scipy():
    x, y = np.random.default_rng(0).integers(0, 4, (2, 12))
    assert CrossedBootstrap(range(12), range(12)).estimate_correlation(x, y).value == pytest.approx(
        stats.pearsonr(x, y)[0]
    )
    a, b = np.triu_indices(12, 1)
    assert CrossedBootstrap(a, b).estimate_tau(x[a] - x[b], y[a] - y[b]).value == pytest.approx(
        stats.kendalltau(x, y)[0]
    )
