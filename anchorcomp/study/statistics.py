"""Unblinded answers, and estimates from answers that are clustered both by rater and by image pair."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from anchorcomp.evaluation.statistics import RESAMPLES, Estimate, resample_groups
from anchorcomp.study.key import Study, StudyImage
from anchorcomp.study.responses import FIRST, NO_HORIZON, SECOND, TIE, Response

QUESTIONS = {"follows": "Follows the request", "better": "Better image"}
_PREFERENCES = {FIRST: 1, TIE: 0, SECOND: -1}


@dataclass(frozen=True, eq=False)
class Ratings:
    """The columns `first`, `second` and `row` are index labels of the results' rows."""

    choices: (
        pd.DataFrame
    )  # rater, cluster, question, first, second, preference (1: first, 0: tie, -1: second)
    marks: pd.DataFrame  # rater, cluster, row, y (NaN: no horizon)
    valid_pair_count: int  # the study's pairs that are still in the results


def collect_ratings(study: Study, responses: Collection[Response], rows: pd.DataFrame) -> Ratings:
    """Join `responses` to `rows`, without the pairs in which an image's pixels or request have changed."""
    rows = rows[rows["file"].isin([image.file for pair in study.pairs for image in pair])]
    labels = {StudyImage.from_row(row): label for label, row in rows.to_dict("index").items()}
    valid_pairs = {index: pair for index, pair in enumerate(study.pairs) if labels.keys() >= set(pair)}
    choices, marks = [], []
    for response in responses:
        for answer in response.answers:
            if pair := valid_pairs.get(answer.pair):
                groups, pair_labels = (response.rater, pair[0].cluster), [labels[image] for image in pair]
                choices += [
                    (*groups, question, *pair_labels, _PREFERENCES[choice])
                    for question in QUESTIONS
                    if (choice := getattr(answer, question))
                ]
                marks += [
                    (*groups, label, np.nan if y == NO_HORIZON else y)
                    for label, y in zip(pair_labels, answer.horizons, strict=True)
                    if y is not None
                ]
    return Ratings(
        pd.DataFrame(choices, columns=["rater", "cluster", "question", "first", "second", "preference"]),
        pd.DataFrame(marks, columns=["rater", "cluster", "row", "y"]).astype({"y": float}),
        len(valid_pairs),
    )


class CrossedBootstrap:
    """Owen's (2007) pigeonhole bootstrap: resamples raters and clusters independently.

    `raters`, `clusters` and the arguments of each method have one value per answer.
    """

    def __init__(self, raters: ArrayLike, clusters: ArrayLike) -> None:
        self._generator = np.random.default_rng(0)
        self._rater_indices, self._rater_counts = resample_groups(raters, self._generator)
        self._cluster_indices, self._cluster_counts = resample_groups(clusters, self._generator)

    def estimate_mean(self, values: ArrayLike) -> Estimate:
        return self._estimate_total(values) / self._estimate_total(1)

    def estimate_rate(self, values: ArrayLike) -> Estimate:
        """Estimate the mean of `values` in 0..1, with a prior."""
        successes, failures = self._sample_prior()
        return (self._estimate_total(values) + successes) / (self._estimate_total(1) + successes + failures)

    def estimate_tau(self, first: ArrayLike, second: ArrayLike) -> Estimate:
        """Estimate Kendall's tau-b from the two within-pair differences `first` and `second`."""
        x, y = np.sign(np.asarray(first)), np.sign(np.asarray(second))
        concordant, discordant = self._sample_prior()
        untied = [(self._estimate_total(signs**2) + concordant + discordant).draws for signs in (x, y)]
        numerator = self._estimate_total(x * y) + concordant - discordant
        return numerator / Estimate(np.sqrt(np.prod(untied, axis=0)))

    def estimate_correlation(self, first: ArrayLike, second: ArrayLike) -> Estimate:
        """Estimate Pearson's r."""
        x, y = np.asarray(first, float), np.asarray(second, float)

        def compute_covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            mean_ab, mean_a, mean_b = (self.estimate_mean(values).draws for values in (a * b, a, b))
            return (mean_ab - mean_a * mean_b).round(12)

        scale = np.sqrt(compute_covariance(x, x) * compute_covariance(y, y))
        return Estimate(compute_covariance(x, y)) / Estimate(scale)

    def _sample_prior(self) -> tuple[Estimate, Estimate]:
        """Return Jeffreys pseudo-counts with the weight of one cluster, so unanimity has an interval."""
        answers_per_cluster = len(self._cluster_indices) / self._cluster_counts.shape[1]
        counts = self._generator.gamma(0.5, answers_per_cluster, (2, 1 + RESAMPLES))
        counts[:, 0] = 0
        return Estimate(counts[0]), Estimate(counts[1])

    def _estimate_total(self, values: ArrayLike) -> Estimate:
        sums = np.zeros((self._rater_counts.shape[1], self._cluster_counts.shape[1]))
        np.add.at(sums, (self._rater_indices, self._cluster_indices), np.asarray(values, float))
        return Estimate((self._rater_counts @ sums * self._cluster_counts).sum(axis=1))


def compute_krippendorff_alpha(
    values: pd.Series, units: pd.Series, clusters: pd.Series, *, nominal: bool
) -> Estimate:
    """Estimate alpha on a `nominal` or an interval scale. Each of `units` must have two or more `values`.

    Only `clusters` are resampled, because a rater who is sampled twice would count as two who agree.
    """
    # The squared distance between one-hot rows is the nominal metric, times a constant that cancels.
    points = pd.get_dummies(values, dtype=float) if nominal else values.astype(float).to_frame()
    unit_means, unit_sizes = points.groupby(units).transform("mean"), units.groupby(units).transform("size")
    observed = ((points - unit_means) ** 2).sum(axis=1) * unit_sizes / (unit_sizes - 1)
    indices, counts = resample_groups(clusters, np.random.default_rng(0))

    def compute_totals(terms: ArrayLike) -> np.ndarray:
        return counts @ np.bincount(indices, np.broadcast_to(np.asarray(terms, float), indices.shape))

    count = compute_totals(1)
    sum_of_squares = sum(
        compute_totals(column**2) - compute_totals(column) ** 2 / count for _, column in points.items()
    )
    expected = np.round(sum_of_squares * count / (count - 1), 9)
    return Estimate(expected - compute_totals(observed)) / Estimate(expected)
