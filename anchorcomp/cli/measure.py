"""`anchorcomp measure`: prints the anchors of photos as CSV on standard output."""

__lazy_modules__ = [
    "numpy",
    "anchorcomp.data.anchor_table",
    "anchorcomp.data.images",
    "anchorcomp.data.measurement",
    "anchorcomp.data.records",
    "anchorcomp.detectors.registry",
    "anchorcomp.utils.rendering",
]

import argparse
import csv
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from anchorcomp.data.anchor_table import ANCHOR_COLUMNS, format_anchor_cells
from anchorcomp.data.cells import escape_cell, replace_surrogates
from anchorcomp.data.images import is_overlay, read_trimmed_image, save_overlay
from anchorcomp.data.listing import OUTPUT_REASON, OVERLAY_SUFFIX, list_shard
from anchorcomp.data.measurement import measure_photos
from anchorcomp.data.records import Measurement
from anchorcomp.detectors.registry import load_detector
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.rendering import draw_skyline

_OVERLAY_SIDE = 1024
_OVERLAY_FORMATS = (".png", ".jpg", ".jpeg", ".webp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PHOTO_OR_DIRECTORY")
    parser.add_argument("--detector", default="skyline", help="skyline (the default), paper or dinov2")
    parser.add_argument(
        "--overlay",
        type=Path,
        metavar="PATH",
        help="save the photos with their skylines overlaid: to a directory, or one photo to a .png or .jpg",
    )
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="cores to use (default: 1)")


def run_command(args: argparse.Namespace) -> int:
    """Measure `args.paths`. Return the exit status, which is 1 if no photo could be read."""
    photos = list(_iter_photo_paths(args.paths))
    overlay_paths = _get_overlay_paths(photos, args.overlay) if args.overlay else {}
    for path in overlay_paths.values():
        require(
            not os.path.lexists(path) or is_overlay(path),
            f"--overlay would replace {path}, which is not an overlay. Choose another path, or delete it.",
        )
    load_detector(args.detector)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["file", *ANCHOR_COLUMNS])
    measured_count = 0
    for photo, measurement in zip(photos, measure_photos(photos, args.detector, args.jobs), strict=True):
        if measurement.problem:
            _print_skipped(photo, measurement.problem)
            continue
        measured_count += 1
        writer.writerow(
            [escape_cell(replace_surrogates(str(photo))), *format_anchor_cells(measurement.anchor)]
        )
        if overlay_paths:
            _write_overlay(photo, measurement, overlay_paths[photo])
    return 0 if measured_count else 1


def _print_skipped(path: Path, reason: str) -> None:
    print(replace_surrogates(f"Skipped {path}: {reason}."), file=sys.stderr)


def _iter_photo_paths(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield each file in `paths`, and the images other than overlays in each directory."""
    for path in paths:
        require(path.exists(), f"{path} does not exist. Name a photo or a directory of photos.")
        if not path.is_dir():
            yield path
            continue
        listing = list_shard(path)
        for name, reason in sorted(listing.skipped.items()):
            if reason != OUTPUT_REASON:
                _print_skipped(path / name, reason)
        photos = [path / photo.name for photo in listing.photos if not is_overlay(path / photo.name)]
        require(bool(photos), f"{path} holds no photos.")
        yield from photos


def _get_overlay_paths(photos: Sequence[Path], target: Path) -> dict[Path, Path]:
    """Map `photos` to `target`. In a directory, each keeps its relative path and suffix, so none collide."""
    if target.suffix.lower() in _OVERLAY_FORMATS and not target.is_dir():
        require(
            len(photos) == 1, f"--overlay {target} is one image. For {len(photos)} photos, name a directory."
        )
        require(
            target.resolve() != photos[0].resolve(), f"--overlay {target} would replace the photo itself."
        )
        return {photos[0]: target}
    require(target.is_dir() or not target.exists(), f"--overlay {target} is a file. Name a directory.")
    absolute_paths = {photo: Path(os.path.normpath(photo.absolute())) for photo in photos}
    common_directory = os.path.commonpath([path.parent for path in absolute_paths.values()])
    return {
        photo: target / f"{path.relative_to(common_directory)}{OVERLAY_SUFFIX}"
        for photo, path in absolute_paths.items()
    }


def _write_overlay(photo: Path, measurement: "Measurement", path: Path) -> None:
    horizon_y, confidence = measurement.anchor[:2]
    rgb = read_trimmed_image(photo, _OVERLAY_SIDE)
    try:
        save_overlay(
            path, draw_skyline(rgb, np.array(measurement.skyline), horizon_y if confidence else None)
        )
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
