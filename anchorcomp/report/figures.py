"""The report's images: figures, galleries, and contact sheets of rows of the results."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from PIL import Image

from anchorcomp.composition.types import Box
from anchorcomp.data.images import read_image
from anchorcomp.evaluation.metrics.horizon import EVALUATOR
from anchorcomp.evaluation.suites import BOX_FIELDS
from anchorcomp.report.labels import replace_undrawable_labels
from anchorcomp.utils.pages import encode_data_uri, encode_image_uri
from anchorcomp.utils.rendering import Edges, Panel, render_contact_sheet

SHEET_COLUMNS = 8
_SHEET_WIDTH = 1500  # of the panels of a full row
_MAX_SHEET_ROWS = 13


@dataclass(frozen=True)
class Figure:
    name: str  # of its files
    title: str
    caption: str
    files: dict[str, bytes]  # by suffix
    uri: str  # for the page
    width: int  # on the page, in CSS pixels

    @classmethod
    def from_chart(cls, name: str, title: str, caption: str, files: dict[str, bytes]) -> Self:
        width = Image.open(io.BytesIO(files["png"])).width * 3 // 5
        return cls(name, title, caption, files, encode_data_uri(files["png"], "image/png"), width)

    @classmethod
    def from_image(cls, name: str, title: str, caption: str, rgb: np.ndarray) -> Self:
        content = io.BytesIO()
        Image.fromarray(rgb).save(content, "PNG")
        return cls(name, title, caption, {"png": content.getvalue()}, encode_image_uri(rgb), rgb.shape[1])

    @classmethod
    def from_panels(
        cls,
        name: str,
        title: str,
        caption: str,
        panels: Sequence[Sequence[Panel]],
        column_count: int,
        *,
        row_labels: Iterable[str],
        column_labels: Iterable[str] = (),
        legend: Mapping[str, Sequence[int]] | None = None,
    ) -> Self:
        """Return a sheet that `column_count` panels fill. Text beyond the font's ASCII is numbered."""
        legend = legend or {}
        rows, row_note = replace_undrawable_labels(row_labels, "Row", str.isascii)
        columns, column_note = replace_undrawable_labels(column_labels, "Column", str.isascii)
        classes, class_note = replace_undrawable_labels(legend, "Class", str.isascii)
        sheet = render_contact_sheet(
            panels,
            _SHEET_WIDTH // column_count,
            row_labels=rows,
            column_labels=columns,
            legend=dict(zip(classes, legend.values(), strict=True)),
        )
        return cls.from_image(name, title, caption + row_note + column_note + class_note, sheet)


class GalleryEntry(NamedTuple):
    uri: str
    file: str  # the full-size image, relative to the experiment
    caption: str


class RankedImage(NamedTuple):
    file: str
    caption: str
    requested_path: str  # SVG path data, in fractions of the frame
    measured_path: str


@dataclass(frozen=True)
class Gallery:
    """Ranked images. The report embeds the first as `entries`, and links to a page of the whole `ranking`."""

    name: str  # of that page
    title: str
    caption: str
    entries: list[GalleryEntry]
    ranking: list[RankedImage]


def get_box_edges(row: Mapping[Any, Any]) -> tuple[Edges | None, Edges | None]:
    """Return the requested and the measured subject of `row`. Both are None if none was requested."""
    requested, measured = (
        Box(*(row[f"{prefix}_{name}"] for name in BOX_FIELDS)).edges
        if pd.notna(row.get(f"{prefix}_x"))
        else None
        for prefix in ("target_subject", "subject")
    )
    return requested, measured if requested else None


def create_panel(
    output_directory: Path, row: Mapping[Any, Any], captions: Sequence[str] = (), detector: str = EVALUATOR
) -> Panel:
    """Return the image of a `row` of the results, marked with its request and what `detector` measured."""
    requested_box, measured_box = get_box_edges(row)
    return Panel(
        read_image(output_directory / row["file"]),
        captions,
        row["target_y"] if pd.notna(row["target_y"]) else None,
        row[f"{detector}horizon_y"] if row[f"{detector}horizon_conf"] else None,
        requested_box,
        measured_box,
    )


def build_sweep_sheet(
    name: str,
    title: str,
    caption: str,
    output_directory: Path,
    rows: pd.DataFrame,
    swept_column: str = "target_y",
) -> Figure:
    """Return a sheet with a row for each value of `swept_column` and a column for each first series."""
    groups = list(rows[rows["series"] < SHEET_COLUMNS].groupby(swept_column))
    indices = np.unique(np.linspace(0, len(groups) - 1, _MAX_SHEET_ROWS).round().astype(int))
    selected = [groups[index] for index in indices]
    return Figure.from_panels(
        name,
        title,
        caption,
        [
            [create_panel(output_directory, row, [f"seed {row['seed']}"]) for row in group.to_dict("records")]
            for _, group in selected
        ],
        SHEET_COLUMNS,
        row_labels=[f"{value:g}" for value, _ in selected],
        column_labels=list(groups[0][1]["prompt"]),
    )
