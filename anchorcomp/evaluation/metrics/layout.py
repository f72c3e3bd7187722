"""Metrics of segmented images against requested layouts.

Unlabelled pixels are ignored, unless the annotations have only things: then they are the background class.
"""

import numpy as np
import pandas as pd

from anchorcomp.evaluation.statistics import (
    Estimate,
    MetricValue,
    estimate_mean,
    estimate_totals,
    replace_nan_estimate,
)


def compute_mean_iou(rows: pd.DataFrame, column: str = "iou") -> Estimate:
    """Estimate the mean of `column`. Layouts are resampled, not seeds, because a small set is repeated."""
    values = rows[column].astype(float)
    return estimate_mean(values.fillna(0), rows["photo"], values.notna())


def compute_shuffled_iou(rows: pd.DataFrame) -> MetricValue:
    """Estimate the mean IoU of the images against other images' layouts."""
    mean = compute_mean_iou(rows, "iou_shuffled")
    return replace_nan_estimate(mean, "It needs two or more held-out layouts.")


def compute_pooled_iou(rows: pd.DataFrame) -> tuple[Estimate, dict[str, Estimate]]:
    """Return the dataset-level mIoU, and each requested class's IoU with pixels summed over all `rows`."""
    classes = sorted({name for row in rows["overlaps"] for name, (requested, *_) in row.items() if requested})
    class_indices = {name: index for index, name in enumerate(classes)}
    counts = np.zeros((len(rows), len(classes), 3), np.int32)
    for row_index, overlaps in enumerate(rows["overlaps"]):
        for name in overlaps.keys() & class_indices.keys():
            counts[row_index, class_indices[name]] = overlaps[name]
    requested, intersection, union = (estimate_totals(counts[..., i], rows["photo"]) for i in range(3))
    ious = np.divide(intersection, union, out=np.full(union.shape, np.nan), where=requested > 0)
    mean_iou = Estimate(np.ma.masked_invalid(ious).mean(axis=1).filled(np.nan))
    return mean_iou, {name: Estimate(ious[:, index]) for name, index in class_indices.items()}
