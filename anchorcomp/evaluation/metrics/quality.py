"""Metrics of DINOv2 class tokens, float [images, D]: realism, diversity and prompt adherence."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from anchorcomp.evaluation.statistics import Estimate, estimate_mean, estimate_pair_mean


def compute_kid(features: np.ndarray, series: ArrayLike, photo_features: np.ndarray) -> Estimate:
    """Estimate KID: the unbiased squared MMD with a cubic kernel (Binkowski et al., 2018).

    Pairs within a series are excluded like an image's pair with itself, so a model is not penalised for
    using one seed at every target. The interval treats `photo_features` as fixed.
    """
    off_diagonal = ~np.eye(len(photo_features), dtype=bool)
    photo_term = _compute_kernel(photo_features, photo_features)[off_diagonal].mean()
    cross_term = _compute_kernel(features, photo_features).mean(axis=1)
    image_term = estimate_pair_mean(_compute_kernel(features, features), series)
    return image_term + estimate_mean(photo_term - 2 * cross_term, series)


def compute_diversity(features: np.ndarray, series: ArrayLike, request_ids: ArrayLike) -> Estimate:
    """Estimate the mean cosine distance between images with equal `request_ids` and different `series`."""
    directions, ids = _normalize_rows(features), np.asarray(request_ids)
    return estimate_pair_mean(1 - directions @ directions.T, series, ids[:, None] == ids)


class NearestMeanClassifier:
    """Predicts the nearest class mean by cosine, centred on the mean of means so classes weigh equally."""

    def __init__(self, features: np.ndarray, labels: Sequence[str]) -> None:
        self.classes = sorted(set(labels))
        groups = [features[np.asarray(labels) == name] for name in self.classes]
        means = np.stack([_normalize_rows(group).mean(axis=0) for group in groups])
        self._centre = means.mean(axis=0)
        self._directions = _normalize_rows(means - self._centre)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        similarities = (_normalize_rows(features) - self._centre) @ self._directions.T
        return np.array(self.classes)[similarities.argmax(axis=1)]


def _compute_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first.astype(float) @ second.T / first.shape[1] + 1) ** 3


def _normalize_rows(features: np.ndarray) -> np.ndarray:
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
