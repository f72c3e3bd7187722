"""Reads and writes `anchors.csv`, which has one row for each photo that extraction kept."""

__lazy_modules__ = ["numpy", "anchorcomp.composition.types"]

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from anchorcomp.composition.types import Anchor
from anchorcomp.data.cells import escape_cell, unescape_cell
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import atomic_write

TABLE_FILE = "anchors.csv"
VERSION = 1
ANCHOR_COLUMNS = ("horizon_y", "horizon_conf", "avg_saliency", "fg_ratio")
_OTHER_COLUMNS = ("category", "split", "caption", "width", "height", "sha", "skyline", "version")

# `dataclass` resolves lazy imports in annotations, but not inside aliases. Planning must not load NumPy.
type _Anchor = Anchor
type _Array = np.ndarray


@dataclass(frozen=True, slots=True, eq=False)
class Photo:
    file: str  # relative to `settings.photo_directory`
    sha: str  # SHA-256 of the file
    width: int  # upright, without black bars
    height: int
    caption: str
    category: str  # empty if it has none
    split: str  # "train" or "val"
    anchor: _Anchor
    skyline: _Array  # float32 [SKYLINE_COLUMNS], NaN where a column has no sky


def format_anchor_cells(values: Iterable[float]) -> list[str]:
    """Format `values`, given in the order of ANCHOR_COLUMNS."""
    return [f"{value:.4f}" for value in values]


def write_photos(output_directory: Path, photos: Iterable[Photo], name: str = TABLE_FILE) -> Path:
    """Write `photos` to the table `name` in `output_directory`, and return its path."""
    path = output_directory / name
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", *ANCHOR_COLUMNS, *_OTHER_COLUMNS])
        for photo in photos:
            anchor = format_anchor_cells(getattr(photo.anchor, column) for column in ANCHOR_COLUMNS)
            labels = [escape_cell(photo.category), photo.split, escape_cell(photo.caption)]
            skyline = " ".join(f"{y:.4g}" for y in photo.skyline.tolist())
            details = [photo.width, photo.height, photo.sha, skyline]
            writer.writerow([escape_cell(photo.file), *anchor, *labels, *details, VERSION])
    return path


def read_photos(output_directory: Path) -> list[Photo]:
    """Return the experiment's photos, sorted by file name."""
    return sorted(iter_photos(output_directory), key=lambda photo: photo.file)


def iter_photos(output_directory: Path) -> Iterator[Photo]:
    path, command = output_directory / TABLE_FILE, f"`anchorcomp extract out={output_directory}`"
    require(path.is_file(), f"{path} is missing. Run {command} first.")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, restval="")
        try:
            yield from map(_parse_row, rows)
        except (KeyError, ValueError, csv.Error) as error:
            raise UserError(
                f"{path}, line {rows.line_num}, is not in format version {VERSION} ({error}). "
                f"Run {command} to apply its corrections and rebuild it."
            ) from error


def _parse_row(row: dict[str, str]) -> Photo:
    if row["version"] != str(VERSION):
        raise ValueError(f"its version is {row['version']!r}")
    return Photo(
        file=unescape_cell(row["file"]),
        sha=row["sha"],
        width=int(row["width"]),
        height=int(row["height"]),
        caption=unescape_cell(row["caption"]),
        category=unescape_cell(row["category"]),
        split=row["split"],
        anchor=Anchor(**{column: float(row[column]) for column in ANCHOR_COLUMNS}),
        skyline=np.array(row["skyline"].split(), np.float32),
    )
