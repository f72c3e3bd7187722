"""Compares a segmenter's class map with a layout, and finds a subject in it."""

from collections.abc import Sequence
from statistics import fmean

import cv2
import numpy as np

from anchorcomp.composition.types import Box, Layout

MIN_SUBJECT_AREA = 0.002  # as a fraction of the frame
UNLABELLED = -1

type Overlaps = dict[str, list[int]]  # by class: the pixel counts [requested, intersection, union]


def compute_class_map(layout: Layout, classes: Sequence[str], background: bool = False) -> np.ndarray:
    """Return each pixel's index in `classes`. With `background`, unlabelled pixels get `len(classes)`."""
    unlabelled_index = len(classes) if background else UNLABELLED
    return np.array([unlabelled_index, *map(classes.index, layout.classes)])[layout.regions]


def count_overlaps(
    layout: Layout, class_map: np.ndarray, classes: Sequence[str], background: bool = False
) -> Overlaps:
    """Return the overlaps of each of `classes` that occurs in `layout` or in the predicted `class_map`."""
    height, width = class_map.shape
    target_map = compute_class_map(layout.crop((0, 0, 1, 1), width, height), classes, background)
    labelled = target_map != UNLABELLED
    targets, predictions = target_map[labelled], class_map[labelled]
    requested, predicted, intersection = (
        np.bincount(indices, minlength=len(classes))[: len(classes)]
        for indices in (targets, predictions, targets[targets == predictions])
    )
    counts = np.stack([requested, intersection, requested + predicted - intersection], axis=1)
    return {classes[index]: counts[index].tolist() for index in np.flatnonzero(counts[:, 2]).tolist()}


def compute_image_iou(overlaps: Overlaps) -> float | None:
    """Return the mean IoU over the requested classes, or None if there are none."""
    ious = [intersection / union for requested, intersection, union in overlaps.values() if requested]
    return fmean(ious) if ious else None


def find_largest_component(mask: np.ndarray) -> Box | None:
    """Return the box of the largest connected component of `mask`, or None below `MIN_SUBJECT_AREA`."""
    _, _, components, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    left, top, width, height, area = max(components[1:].tolist(), key=lambda row: row[4], default=[0] * 5)
    if area < MIN_SUBJECT_AREA * mask.size:
        return None
    mask_height, mask_width = mask.shape
    return Box.from_edges(
        left / mask_width, top / mask_height, (left + width) / mask_width, (top + height) / mask_height
    )
