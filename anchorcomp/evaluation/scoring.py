"""Measurement of generated images, the noise control and the reference photos: one row per image."""

__lazy_modules__ = ["anchorcomp.detectors.dinov2"]

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from anchorcomp.composition.types import Detection
from anchorcomp.config.settings import MIXED, Settings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.images import read_center_crop, read_image
from anchorcomp.detectors.dinov2 import compute_image_features
from anchorcomp.detectors.hough import detect_hough_horizon
from anchorcomp.detectors.registry import load_detector
from anchorcomp.evaluation.metrics.custom import Metric, load_custom_metrics
from anchorcomp.evaluation.metrics.image import (
    compute_sharpness,
    compute_thirds_score,
    compute_tone,
    resize_to_paper_size,
)
from anchorcomp.evaluation.metrics.pretrained import load_clip, load_inception, load_niqe
from anchorcomp.evaluation.protocols.base import EvaluationProtocol, Row
from anchorcomp.evaluation.scores import Scores, create_empty_features
from anchorcomp.evaluation.suites import STEERED_FIELDS, SUBJECTS, SWEEP, EvaluationSample, Shard, Suite
from anchorcomp.evaluation.weights import FID, MetricWeights
from anchorcomp.sampling.metadata import compute_pixel_digest, read_metadata
from anchorcomp.utils.errors import require
from anchorcomp.utils.hardware import describe_hardware
from anchorcomp.utils.progress import Progress

LOADERS: dict[str, Callable[[MetricWeights], Any]] = {
    "clip_score": lambda weights: load_clip(weights.path, weights.architecture),
    "niqe": lambda weights: load_niqe(weights.path),
    FID: lambda weights: load_inception(weights.path),
}
_IMAGE_BATCH_SIZE, _PHOTO_BATCH_SIZE = 8, 32
_MAX_ERROR_LENGTH = 120


def detect_horizons(evaluator_name: str, images: Sequence[np.ndarray]) -> tuple[list[Detection], np.ndarray]:
    """Return the detection for each of `images`, and their features if the evaluator has any."""
    evaluator: Any = load_detector(evaluator_name)
    if evaluator_name == "dinov2":
        return evaluator.detect_with_features(images)
    return [evaluator(rgb) for rgb in images], create_empty_features(len(images))


class Scorer:
    """Scores images with the evaluator, `protocol`, the metrics in `weights` and `evaluate.metrics`."""

    def __init__(
        self, protocol: EvaluationProtocol, weights: dict[str, MetricWeights], progress: Progress
    ) -> None:
        self._protocol, self._settings = protocol, protocol.settings
        self._weights, self._progress = weights, progress

    def score_shard(self, shard: Shard) -> Scores:
        """Score the images of `shard`. Raise UserError if one is missing or stale."""
        samples = shard.list_samples()
        paths = [self._settings.output_directory / shard.get_image_path(sample) for sample in samples]
        hardware = {
            _read_verified_metadata(path, shard.compute_image_digest(sample))["hardware"]
            for path, sample in zip(paths, samples, strict=True)
        }
        scores = self._score_images(shard.suite, samples, map(read_image, paths))
        for row, sample in zip(scores.rows, samples, strict=True):
            row |= {**asdict(shard.model), "file": shard.get_image_path(sample)}
        return replace(scores, hardware={"generate": sorted(hardware), "evaluate": [describe_hardware()]})

    def score_noise(self, suite: Suite) -> Scores:
        """Score an image of uniform noise for each sample of `suite`."""
        samples = suite.list_samples()
        shape = (self._settings.generate.height, self._settings.generate.width, 3)
        images = (np.random.default_rng(sample.seed).integers(0, 256, shape, np.uint8) for sample in samples)
        return self._score_images(suite, samples, images)

    def compute_inception_features(self, images: Sequence[np.ndarray]) -> tuple[np.ndarray, dict[str, str]]:
        """Return the FID features of `images` if FID is enabled, and the problem if they are unavailable."""
        extractor = self._pretrained_models.get(FID)
        if callable(extractor):
            return extractor(images), {}
        return create_empty_features(len(images)), {FID: extractor} if extractor else {}

    def _score_images(
        self, suite: Suite, samples: Sequence[EvaluationSample], images: Iterable[np.ndarray]
    ) -> Scores:
        rows: list[Row] = []
        features, inception_features = [], []
        self._progress("images", 0, len(samples))
        for batch in batched(images, _IMAGE_BATCH_SIZE):
            batch_samples = samples[len(rows) : len(rows) + len(batch)]
            detections, batch_features = detect_horizons(self._settings.evaluate.judge, batch)
            features.append(batch_features)
            batch_features, problems = self.compute_inception_features(batch)
            inception_features.append(batch_features)
            measurements = self._protocol.measure_images(suite, batch_samples, batch)
            for sample, rgb, detection, measurement in zip(
                batch_samples, batch, detections, measurements, strict=True
            ):
                rows.append(self._create_row(sample, rgb, detection) | measurement)
                rows[-1]["problems"] |= problems
            self._progress("images", len(rows), len(samples))
        return Scores(rows, np.concatenate(features), inception=np.concatenate(inception_features))

    def _create_row(self, sample: EvaluationSample, rgb: np.ndarray, detection: Detection) -> Row:
        row = {**asdict(sample), **asdict(detection.anchor), **compute_tone(rgb), "problems": {}}
        row |= {
            "pixels": compute_pixel_digest(rgb),
            "skyline": " ".join(f"{height:.3f}" for height in detection.skyline),  # text is compact
            **self._protocol.measure_detection(sample, rgb, detection),
        }
        pretrained_metrics = {name: model for name, model in self._pretrained_models.items() if name != FID}
        if (
            sample.suite in STEERED_FIELDS
        ):  # these fields are defined by the detector that labelled the photos
            anchor = load_detector(self._settings.extract.detector)(rgb).anchor
            row |= {name: getattr(anchor, name) for name in STEERED_FIELDS}
        elif self._settings.generate.has_paper_tables:
            paper_detection = detect_hough_horizon(resize_to_paper_size(rgb))
            row["paper_horizon_y"], row["paper_horizon_conf"] = paper_detection
            if sample.suite not in (SWEEP, SUBJECTS):
                resized = resize_to_paper_size(rgb, smooth=True)
                row |= {"thirds": compute_thirds_score(resized), "sharpness": compute_sharpness(resized)}
                _add_metrics(row, pretrained_metrics, resized, sample)
        else:
            _add_metrics(row, pretrained_metrics, rgb, sample)
        _add_metrics(row, self._custom_metrics, rgb, sample)
        return row

    @cached_property
    def _custom_metrics(self) -> dict[str, Metric | str]:
        return {**load_custom_metrics(self._settings)}

    @cached_property
    def _pretrained_models(self) -> dict[str, Any]:
        """Each pretrained metric by name, or a string that explains why it is unavailable."""
        models: dict[str, Any] = {}
        for name, weights in self._weights.items():
            try:
                models[name] = weights.problem or LOADERS[name](weights)
            except MemoryError:
                raise
            except Exception as error:  # libraries raise many types for a bad file; other metrics continue
                models[name] = f"{weights.label} did not load ({_describe_error(error)})."
        return models


def score_photos(
    protocol: EvaluationProtocol,
    scorer: Scorer,
    photos: Sequence[Photo],
    classes: Sequence[str],
    progress: Progress,
) -> Scores:
    """Score the reference photos, and the training photos of `classes` that fit the category classifier.

    A row's `reference_for` lists the categories whose reference set has it; it is empty for the classifier's.
    """
    settings = protocol.settings
    reference_for = _select_photos(settings, sorted(photos, key=lambda photo: photo.sha), classes)
    categories = {photo.file: photo.category for photo in photos}
    size = (settings.generate.width, settings.generate.height)
    rows, features, inception_features = [], [], []
    for files in batched(reference_for, _PHOTO_BATCH_SIZE):
        images = [read_center_crop(settings.photo_directory / file, size) for file in files]
        has_features = settings.evaluate.judge == "dinov2"
        features.append(compute_image_features(images) if has_features else create_empty_features(len(files)))
        batch_features, problems = scorer.compute_inception_features(images)
        inception_features.append(batch_features)
        for file, rgb, measurement in zip(files, images, protocol.measure_photos(files, images), strict=True):
            row = {"file": file, "category": categories[file], "reference_for": reference_for[file]}
            rows.append({**row, **compute_tone(rgb), **measurement, "problems": problems})
        progress("photos", len(rows), len(reference_for))
    if not rows:
        return Scores([], create_empty_features())
    return Scores(rows, np.concatenate(features), inception=np.concatenate(inception_features))


def _select_photos(
    settings: Settings, photos: Sequence[Photo], classes: Sequence[str]
) -> dict[str, list[str]]:
    """Return `reference_for` by file, for the first `photos` that each purpose needs."""
    evaluate = settings.evaluate
    reference_for: dict[str, list[str]] = {}
    for category in sorted(set(settings.category)):
        held_out = [photo for photo in photos if photo.split == "val" and category in (MIXED, photo.category)]
        for photo in held_out[: evaluate.reference_photos]:
            reference_for.setdefault(photo.file, []).append(category)
    training_photos = [photo for photo in photos if photo.split == "train"]
    groups = [[photo.file for photo in training_photos if photo.category == name] for name in classes]
    groups = [group for group in groups if group]
    if evaluate.judge == "dinov2" and len(groups) > 1:
        count_per_class = max(evaluate.classifier_photos // len(groups), 1)
        reference_for |= {file: [] for group in groups for file in group[:count_per_class]}
    return reference_for


def _add_metrics(
    row: Row, metrics: dict[str, Metric | str], rgb: np.ndarray, sample: EvaluationSample
) -> None:
    """Store the value of each of `metrics` in `row`, or the reason for its failure in `row["problems"]`."""
    for name, metric in metrics.items():
        result = metric if isinstance(metric, str) else _call_metric(metric, rgb, sample)
        (row["problems"] if isinstance(result, str) else row)[name] = result


def _call_metric(metric: Metric, rgb: np.ndarray, sample: EvaluationSample) -> float | str:
    try:
        value = float(metric(rgb.copy(), sample))  # a user's function may modify its argument
    except MemoryError:
        raise
    except Exception as error:  # a user's function may raise anything; the report shows it
        return f"The metric failed ({_describe_error(error)})."
    return value if math.isfinite(value) else f"The metric returned {value}."


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_MAX_ERROR_LENGTH]}"


def _read_verified_metadata(path: Path, expected_digest: str) -> dict[str, Any]:
    metadata = read_metadata(path)
    require(
        metadata.get("digest") == expected_digest,
        f"{path} is missing, damaged, or generated with other weights or settings. "
        "Delete it if it exists, and run `anchorcomp all` to generate it again.",
    )
    return metadata
