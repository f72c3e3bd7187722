"""Measures the subject or layout of a generated image, with the models that `evaluate` uses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from anchorcomp.composition.class_maps import compute_image_iou, count_overlaps, find_largest_component
from anchorcomp.composition.types import Box, Composition
from anchorcomp.config.data import SCENE_SUBJECT
from anchorcomp.detectors.segmenter import Segmenter
from anchorcomp.detectors.segmenter_config import SEGMENTER_DIRECTORY
from anchorcomp.detectors.subject import SubjectDetector, load_subject_detector
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import require


@dataclass(frozen=True, eq=False)
class RegionMeasurement:
    """The default values mean that nothing was measured."""

    subject: Box | None = None
    centre_error: float | None = None  # infinite if no subject was detected
    iou: float | None = None
    masks: Sequence[np.ndarray] = ()  # of the detected pixels of each requested class

    @property
    def error(self) -> float:
        return (self.centre_error or 0) + (0 if self.iou is None else 1 - self.iou)


type RegionEvaluator = Callable[[np.ndarray, Composition], RegionMeasurement]


def load_evaluator(adapter: PretrainedAdapter, detector_name: str) -> RegionEvaluator | None:
    """Return None if `adapter` follows no subject or layout. Raise UserError if they cannot be measured.

    The segmenter is that of the adapter's experiment. Subjects in photos need the detector `detector_name`.
    """
    if not {"subject", "layout"} & set(adapter.parts):
        return None
    experiment = adapter.directory.parent.parent
    segmenter = Segmenter(experiment) if (experiment / SEGMENTER_DIRECTORY).is_dir() else None
    classes = segmenter.config.classes if segmenter else []
    if "subject" in adapter.parts and SCENE_SUBJECT not in classes:
        return partial(_measure_subject, partial(_detect_subject, load_subject_detector(detector_name)))
    require(
        segmenter is not None and set(adapter.config.classes) <= set(classes),
        f"No segmenter with the adapter's classes is in {experiment / SEGMENTER_DIRECTORY}. "
        "Give --adapter the copy inside its experiment.",
    )
    assert segmenter is not None
    segmenter(np.zeros((segmenter.config.height, segmenter.config.width, 3), np.uint8))  # loads any backbone
    if "layout" in adapter.parts:
        return partial(_measure_layout, segmenter)
    return partial(_measure_subject, partial(_segment_subject, segmenter))


def _detect_subject(detector: SubjectDetector, rgb: np.ndarray) -> Box | None:
    return detector([rgb])[0]


def _segment_subject(segmenter: Segmenter, rgb: np.ndarray) -> Box | None:
    return find_largest_component(segmenter(rgb) == segmenter.config.classes.index(SCENE_SUBJECT))


def _measure_subject(
    find_subject: Callable[[np.ndarray], Box | None], rgb: np.ndarray, composition: Composition
) -> RegionMeasurement:
    if not (requested := composition.subject):
        return RegionMeasurement()
    box = find_subject(rgb)
    return RegionMeasurement(box, math.dist((box.x, box.y), (requested.x, requested.y)) if box else math.inf)


def _measure_layout(segmenter: Segmenter, rgb: np.ndarray, composition: Composition) -> RegionMeasurement:
    if not (layout := composition.layout):
        return RegionMeasurement()
    class_map, config = segmenter(rgb), segmenter.config
    return RegionMeasurement(
        iou=compute_image_iou(count_overlaps(layout, class_map, config.classes, config.background)),
        masks=[class_map == config.classes.index(name) for name in dict.fromkeys(layout.classes)],
    )
