"""The mask paper's table and its two ablations, with its published figures marked as claims."""

from typing import cast

import pandas as pd

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.detectors.segmenter_config import SegmenterConfig
from anchorcomp.evaluation.baselines import CONTROLNET, GLIGEN, list_baselines
from anchorcomp.evaluation.metrics import layout
from anchorcomp.evaluation.metrics.pretrained import compute_frechet_distance
from anchorcomp.evaluation.results import Results
from anchorcomp.evaluation.statistics import Missing, compute_column_mean, compute_difference
from anchorcomp.evaluation.suites import LAYOUTS
from anchorcomp.evaluation.weights import FID
from anchorcomp.report import published
from anchorcomp.report.anchor_paper import PAPER_VARIANT
from anchorcomp.report.conditions.layout import LAYOUT_INTERVALS, describe_iou
from anchorcomp.report.table import IMAGES, MODEL, Cell, Column, Table, format_photo_label

_SCORES = [Column("FID ↓", 1), Column("CLIP similarity ↑"), Column("IoU ↑")]
_CLAIM = "the paper's claim"
_CONTRADICTIONS = (
    "The paper's claims contradict each other: its abstract gains 12.4 FID and 3 points of CLIP similarity "
    "on the strongest baseline, and its table 5.4 and 2. It defines no IoU and names no segmenter."
)


def build_mask_paper_tables(
    settings: Settings, results: Results, weight_labels: dict[str, str]
) -> list[Table]:
    """Return Table 1 and the ablations. `weight_labels` name the weights of CLIP and Inception."""
    suites, baselines = results.group_by_model(LAYOUTS), list_baselines(settings)
    fids = {model: _compute_fid(results, rows) for model, rows in suites.items()}
    rows: list[list[Cell]] = []
    for model, suite in suites.items():
        backbone = baselines[model.variant].backbone if model.variant in baselines else ""
        scores = (fids[model], compute_column_mean(suite, "clip_score"), layout.compute_mean_iou(suite))
        rows.append([model.name, f"differs: {backbone}" if backbone else "the base", len(suite), *scores])
    for name in (name for name in (CONTROLNET, GLIGEN) if name not in baselines):
        rows.append([name, None, None, *[Missing(f"No weights were named with generate.{name}=.")] * 3])
    for category in dict.fromkeys(settings.category):
        photos = results.get_reference_photos(category)
        if len(photos):
            rows.append(
                [format_photo_label(category), None, len(photos), None, None, layout.compute_mean_iou(photos)]
            )
    rows += [[f"{name} ({_CLAIM})", "SDXL", None, *values] for name, values in published.MASK_TABLE.items()]
    caption = (
        "Held-out layouts with their captions; baseline is the base with no layout. FID "
        f"({weight_labels[FID]}) is against the held-out photos, cropped like the images. It has no "
        f"interval, and falls as the counts grow. CLIP: {weight_labels['clip_score']}. "
        f"{describe_iou(SegmenterConfig.read(settings.output_directory))} {_CONTRADICTIONS} "
        f"{LAYOUT_INTERVALS}"
    )
    columns = [MODEL, Column("Backbone"), IMAGES, *_SCORES]
    return [
        Table("mask-paper", "Layout to image (the mask paper's Table 1)", caption, columns, rows),
        _build_ablation_table(suites, fids),
    ]


def _build_ablation_table(suites: dict[ModelId, pd.DataFrame], fids: dict[ModelId, float | Missing]) -> Table:
    rows: list[list[Cell]] = []
    for model, suite in suites.items():
        complete_model = ModelId(model.category, PAPER_VARIANT)
        if model.variant in published.MASK_ABLATIONS and complete_model in suites:
            missing = [fids[key] for key in (model, complete_model) if isinstance(fids[key], Missing)]
            fid = missing[0] if missing else cast(float, fids[model]) - cast(float, fids[complete_model])
            clip = compute_difference(
                compute_column_mean(suite, "clip_score"),
                compute_column_mean(suites[complete_model], "clip_score"),
            )
            rows.append(
                [
                    model.name,
                    complete_model.name,
                    fid,
                    clip,
                    layout.compute_mean_iou(suite) - layout.compute_mean_iou(suites[complete_model]),
                ]
            )
    claims: list[list[Cell]] = [
        [f"{name} ({_CLAIM})", PAPER_VARIANT, fid, None, iou]
        for name, (fid, iou) in published.MASK_ABLATIONS.items()
    ]
    return Table(
        "mask-ablations",
        "The mask paper's ablations",
        "A minus B, on the same layouts and seeds. The paper's loss of 6.1 IoU is read as 0.061, since its "
        "table's scale ends at 1. Brackets: 95% bootstrap intervals, with both models resampled together.",
        [Column("A"), Column("B"), *_SCORES],
        rows and rows + claims,
    )


def _compute_fid(results: Results, rows: pd.DataFrame) -> float | Missing:
    photos = results.get_reference_photos(rows["category"].iloc[0])
    for problems in (*rows["problems"], *photos["problems"]):
        if FID in problems:
            return Missing(problems[FID])
    if min(len(rows), len(photos)) < 2:
        return Missing("It needs two or more images and held-out photos.")
    return compute_frechet_distance(results.inception[rows.index], results.photo_inception[photos.index])
