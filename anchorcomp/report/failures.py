"""The images and prompts on which each model follows its requests worst."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from anchorcomp.config.settings import ModelId
from anchorcomp.evaluation.statistics import estimate_mean
from anchorcomp.report.figures import Gallery, GalleryEntry, RankedImage, create_panel, get_box_edges
from anchorcomp.report.table import IMAGES, MODEL, Cell, Column, Table
from anchorcomp.utils.pages import encode_image_uri
from anchorcomp.utils.rendering import Edges, draw_skyline, render_contact_sheet

_GALLERY_SIZE = 6
_THUMBNAIL_WIDTH = 240
_SKYLINE_LEGEND = " Pink line: measured skyline."
_MAX_PROMPTS = 10  # for each model


def build_failures(
    output_directory: Path,
    suites: dict[ModelId, pd.DataFrame],
    error_name: str,
    compute_errors: Callable[[pd.DataFrame], pd.Series],
    get_detection_mask: Callable[[pd.DataFrame], pd.Series],
    legend: str,
) -> list[Table | Gallery]:
    """Return the error by prompt, and for each of `suites` its worst images and, apart, its misses."""
    galleries: list[Gallery] = []
    prompt_rows: list[list[Cell]] = []
    for model, suite in suites.items():
        rows = suite.assign(ranked_error=compute_errors(suite)).dropna(subset="ranked_error")
        is_detected = get_detection_mask(rows)
        worst = rows[is_detected].sort_values("ranked_error", ascending=False, kind="stable")
        misses = rows[~is_detected]
        groups = (("worst", "worst images", worst), ("misses", f"{len(misses)} with no detection", misses))
        for suffix, label, selected in groups:
            records = selected.to_dict("records")
            ranking = [_create_ranked_image(row, error_name) for row in records]
            entries = [
                GalleryEntry(_encode_thumbnail(output_directory, row), image.file, image.caption)
                for row, image in zip(records[:_GALLERY_SIZE], ranking, strict=False)
            ]
            if entries:
                caption = legend + _SKYLINE_LEGEND * any(_get_skyline(row).size for row in records[:1])
                galleries.append(
                    Gallery(f"{model.name}-{suffix}", f"{model.name}: {label}", caption, entries, ranking)
                )
        for prompt in rows.groupby("prompt")["ranked_error"].mean().nlargest(_MAX_PROMPTS).index:
            group = rows[rows["prompt"] == prompt]
            prompt_rows.append(
                [model.name, prompt, len(group), estimate_mean(group["ranked_error"], group["series"])]
            )
    caption = f"Each model's worst prompts, at most {_MAX_PROMPTS}. Brackets: 95% bootstrap intervals."
    columns = [MODEL, Column("Prompt"), IMAGES, Column(f"{error_name} ↓")]
    return [*galleries, Table("prompts", "Error by prompt", caption, columns, prompt_rows)]


def _get_skyline(row: Mapping[Any, Any]) -> np.ndarray:
    """Return the measured heights. They are empty if no horizon was requested, and in scores before 0.4."""
    has_skyline = isinstance(row["skyline"], str) and pd.notna(row["target_y"])
    return np.array(row["skyline"].split() if has_skyline else [], float)


def _encode_thumbnail(output_directory: Path, row: Mapping[Any, Any]) -> str:
    panel = create_panel(output_directory, row)
    size = (_THUMBNAIL_WIDTH, max(_THUMBNAIL_WIDTH * panel.image.shape[0] // panel.image.shape[1], 1))
    image = np.array(Image.fromarray(panel.image).resize(size))  # first, so that the line is thin
    panel = replace(panel, image=draw_skyline(image, _get_skyline(row), None))
    return encode_image_uri(render_contact_sheet([[panel]], _THUMBNAIL_WIDTH))


def _create_ranked_image(row: Mapping[Any, Any], error_name: str) -> RankedImage:
    skyline, (requested_box, measured_box) = _get_skyline(row), get_box_edges(row)
    starts_line = np.isnan([np.nan, *skyline[:-1]])
    measured = "".join(
        f"{'M' if starts_line[index] else 'L'}{(index + 0.5) / len(skyline):.3f} {skyline[index]:g}"
        for index in np.flatnonzero(~np.isnan(skyline)).tolist()
    )
    requested = f"M0 {row['target_y']:g}H1" * pd.notna(row["target_y"])
    caption = f"{error_name} {row['ranked_error']:.3f}, seed {row['seed']}: {row['prompt']}"
    return RankedImage(
        row["file"], caption, requested + _format_box(requested_box), measured + _format_box(measured_box)
    )


def _format_box(edges: Edges | None) -> str:
    return "M{0:.3f} {1:.3f}H{2:.3f}V{3:.3f}H{0:.3f}Z".format(*edges) if edges else ""
