from itertools import permutations, product

import numpy as np
import pytest

from anchorcomp.evaluation.metrics.quality import NearestMeanClassifier, compute_diversity, compute_kid


def sample_features(seed, count, mean=0.0):
    return np.random.default_rng(seed).normal(mean, 1, (count, 8))


def test_kid_matches_its_unbiased_definition():
    x, y = sample_features(0, 5, 0.5), sample_features(1, 6)

    def compute_mean_kernel(pairs):
        return np.mean([(a @ b / 8 + 1) ** 3 for a, b in pairs])

    expected = (
        compute_mean_kernel(permutations(x, 2))
        + compute_mean_kernel(permutations(y, 2))
        - 2 * compute_mean_kernel(product(x, y))
    )
    assert compute_kid(x, range(5), y).value == pytest.approx(expected)


def test_kid_separates_different_distributions():
    photos = sample_features(0, 400)
    low, high = compute_kid(sample_features(1, 100), range(100), photos).interval
    assert low < 0 < high < compute_kid(sample_features(1, 100, 0.5), range(100), photos).interval[0]


def test_kid_is_unchanged_by_repeating_a_seed_across_targets():
    x, photos = sample_features(0, 20), sample_features(1, 50)
    repeated = compute_kid(x.repeat(7, axis=0), np.arange(20).repeat(7), photos)
    assert repeated.value == pytest.approx(compute_kid(x, range(20), photos).value)


def test_diversity_is_zero_if_images_depend_only_on_the_request():
    by_request = np.eye(8)[[0, 1, 0, 1]]
    assert compute_diversity(by_request, [0, 0, 1, 1], [0, 1, 0, 1]).value == 0
    assert compute_diversity(np.eye(8)[[0, 0, 1, 1]], [0, 0, 1, 1], [0, 1, 0, 1]).value == 1


def test_classifier_does_not_favour_the_larger_class():
    classify = NearestMeanClassifier(
        np.vstack([sample_features(0, 200, 0.5), sample_features(1, 20, -0.5)]), ["a"] * 200 + ["b"] * 20
    )
    assert (classify(sample_features(2, 200, 0.5)) == "a").mean() > 0.85
    assert (classify(sample_features(3, 200, -0.5)) == "b").mean() > 0.85
