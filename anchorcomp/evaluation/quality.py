"""The quality metrics of each model in an experiment's results, and of its reference photos."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from anchorcomp.evaluation.metrics.quality import NearestMeanClassifier, compute_diversity, compute_kid
from anchorcomp.evaluation.results import Results
from anchorcomp.evaluation.statistics import (
    MetricValue,
    Missing,
    compute_column_mean,
    estimate_mean,
    replace_nan_estimate,
)

MAX_PAIRWISE_IMAGES = 3000  # in a metric that compares every pair of images


@dataclass(frozen=True)
class Quality:
    count: int
    kid: MetricValue
    contrast: MetricValue
    clipped: MetricValue
    accuracy: MetricValue
    diversity: MetricValue
    custom: dict[str, MetricValue] = field(default_factory=dict)  # evaluate.metrics by name; none for photos


class QualityEvaluator:
    def __init__(self, results: Results) -> None:
        self.results = results
        has_features = results.features.shape[1] > 0
        self._missing_features = (
            None if has_features else Missing("It needs the features of evaluate.judge=dinov2.")
        )
        training_photos = results.photos[results.photos["reference_for"].map(len) == 0]
        self.classifier = None
        if len(training_photos):
            features = results.photo_features[training_photos.index]
            self.classifier = NearestMeanClassifier(features, list(training_photos["category"]))

    def evaluate_images(self, rows: pd.DataFrame) -> Quality:
        """Return the quality of `rows`, which are one model's images of one suite."""
        series_count = max(MAX_PAIRWISE_IMAGES // rows["target_y"].nunique(dropna=False), 2)
        subset = rows[rows["series"] < series_count]
        features = self.results.features
        return Quality(
            len(rows),
            self._missing_features or self._compute_kid(subset),
            compute_column_mean(rows, "contrast"),
            compute_column_mean(rows, "clipped"),
            self._missing_features or self._compute_accuracy(rows, features, "prompt_category"),
            self._missing_features or self._compute_diversity(subset),
            {name: compute_column_mean(rows, name) for name in self.results.custom_metrics},
        )

    def evaluate_photos(self, category: str) -> Quality:
        """Return the quality of the reference photos of `category`."""
        photos = self.results.get_reference_photos(category)
        if photos.empty:
            missing = Missing(f"No photo of {category} is held out.")
            return Quality(0, missing, missing, missing, missing, missing)
        undefined = Missing("It is not defined for the photos themselves.")
        features = self.results.photo_features
        return Quality(
            len(photos),
            undefined,
            estimate_mean(photos["contrast"], photos["series"]),
            estimate_mean(photos["clipped"], photos["series"]),
            self._missing_features or self._compute_accuracy(photos, features, "category"),
            undefined,
        )

    def _compute_kid(self, rows: pd.DataFrame) -> MetricValue:
        results = self.results
        photos = results.get_reference_photos(rows["category"].iloc[0])[:MAX_PAIRWISE_IMAGES]
        if len(photos) < 2:
            return Missing("It needs two or more held-out photos.")
        kid = compute_kid(results.features[rows.index], rows["series"], results.photo_features[photos.index])
        return replace_nan_estimate(kid, "It needs two or more seeds.")

    def _compute_accuracy(self, rows: pd.DataFrame, features: np.ndarray, label_column: str) -> MetricValue:
        """Return the classifier's accuracy on `rows`, with equal weight for each category."""
        if self.classifier is None:
            return Missing("It needs training photos of two or more of the prompts' categories.")
        labels = rows[label_column]
        weights = labels.isin(self.classifier.classes) / labels.groupby(labels).transform("size")
        accuracy = estimate_mean(self.classifier(features[rows.index]) == labels, rows["series"], weights)
        return replace_nan_estimate(accuracy, "No image has a category that the classifier was fitted to.")

    def _compute_diversity(self, rows: pd.DataFrame) -> MetricValue:
        request_ids = rows.groupby(["prompt", "target_y"], dropna=False).ngroup()
        diversity = compute_diversity(self.results.features[rows.index], rows["series"], request_ids)
        return replace_nan_estimate(diversity, "No prompt has two seeds. Raise generate.seeds.")
