"""Reads the layouts that users request: a file of boxes, or a mask painted in any editor."""

__lazy_modules__ = ["scipy.ndimage", "scipy.spatial"]

import csv
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from anchorcomp.composition.types import LAYOUT_SIZE, MAX_REGIONS, Box, Layout
from anchorcomp.data.annotations.boxes import read_boxes
from anchorcomp.data.annotations.legend import (
    MAX_COLOUR_DISTANCE,
    Colour,
    assign_class_colours,
    find_legend,
    format_hex_colour,
    read_legend,
    read_small_file,
    resolve_class,
)
from anchorcomp.data.annotations.regions import MIN_BLOB_FRACTION, SegmentMap, convert_to_layout
from anchorcomp.data.images import apply_exif_orientation, open_image
from anchorcomp.data.listing import PHOTO_SUFFIXES
from anchorcomp.data.tables import InvalidTableError, translate_read_errors
from anchorcomp.utils.errors import UserError, require

_CLASS_COLUMNS = ("class", "label", "class_name", "category", "name", "object")
_BACKGROUND_COLOURS: tuple[Colour, ...] = (
    (255, 255, 255),
    (0, 0, 0),
)  # unlabelled, unless the legend has them
_MIN_TOLERANCE = 8  # the RGB distance that always matches, however close the legend's colours are
_MAX_FLAT_RANGE = 12  # of a channel in a patch of one colour
_MAX_SIZE = 1024


def read_layout(path: Path, classes: Sequence[str], legend: Path | None = None) -> Layout:
    """Read a painted mask or a file of boxes.

    `legend` defaults to a file beside the mask, and otherwise to `assign_class_colours`.
    """
    require(path.is_file(), f"{path} is not a file. Name a painted mask, or a CSV or JSON file of boxes.")
    if path.suffix[1:].lower() not in PHOTO_SUFFIXES:
        return rasterize_boxes(_read_box_file(path, classes))
    legend = legend or find_legend(path)
    colours = read_legend(legend, classes) if legend else assign_class_colours(classes)
    with open_image(path) as image:
        rgba = np.asarray(apply_exif_orientation(image).convert("RGBA"))
    try:
        layout = parse_painted_layout(rgba, colours)
    except UserError as error:
        hint = f"To define other colours, write lines like `#87ceeb sky` in {path.with_suffix('.txt')}."
        raise UserError(f"{path}: {error} {f'Its legend is {legend}.' if legend else hint}") from error
    require(bool(layout.classes), f"{path} has no painted region: it is all transparent, white or black.")
    return layout


def rasterize_boxes(boxes: Sequence[tuple[str, Box]]) -> Layout:
    """Return a layout with a region for each of `boxes`, in frame fractions, smaller over larger."""
    require(len(boxes) <= MAX_REGIONS, f"A layout has at most {MAX_REGIONS} boxes, not {len(boxes):,}.")
    regions = np.zeros((LAYOUT_SIZE, LAYOUT_SIZE), np.uint8)
    ordered = sorted(boxes, key=lambda pair: -pair[1].width * pair[1].height)
    for region_id, (name, box) in enumerate(ordered, 1):
        edges = np.clip(box.edges, 0, 1)
        require(
            bool((edges[2:] > edges[:2]).all()),
            f"The box of {name} covers none of the frame, which goes from 0 to 1 each way.",
        )
        left, top, right, bottom = (edges * LAYOUT_SIZE).round().astype(int).tolist()
        left, top = min(left, LAYOUT_SIZE - 1), min(top, LAYOUT_SIZE - 1)
        regions[top : max(bottom, top + 1), left : max(right, left + 1)] = region_id
    return Layout(regions, tuple(name for name, _ in ordered)).select_largest(MAX_REGIONS)


def parse_painted_layout(rgba: np.ndarray, legend: Mapping[Colour, str]) -> Layout:
    """Return a region for each blob in `rgba`, uint8 [H, W, 4].

    Transparent pixels are unlabelled, as are white and black ones unless `legend` has those colours.
    """
    if (scale := _MAX_SIZE / max(rgba.shape[:2])) < 1:
        size = max(round(rgba.shape[1] * scale), 1), max(round(rgba.shape[0] * scale), 1)
        rgba = np.asarray(Image.fromarray(rgba).resize(size, Image.Resampling.NEAREST))
    rgb, is_transparent = np.ascontiguousarray(rgba[..., :3]), rgba[..., 3] < 128
    background = [
        colour
        for colour in _BACKGROUND_COLOURS
        if all(math.dist(colour, other) > MAX_COLOUR_DISTANCE for other in legend)
    ]
    codes, code_indices = np.unique(rgb @ np.array([1 << 16, 1 << 8, 1]), return_inverse=True)
    tree = KDTree([*legend, *background])
    tolerances = (tree.query(tree.data, [2])[0][:, 0] / 4).clip(_MIN_TOLERANCE, MAX_COLOUR_DISTANCE)
    distances, nearest = tree.query(codes[:, None] >> [16, 8, 0] & 255)
    names = [*dict.fromkeys(legend.values())]
    ids_by_colour = np.array(
        [names.index(name) + 1 for name in legend.values()] + [0] * len(background), np.uint16
    )
    segment_ids = np.where(is_transparent, 0, ids_by_colour[nearest][code_indices]).astype(np.uint16)
    distances = np.where(is_transparent, 0, distances[code_indices])
    if distances.any():
        segment_ids = _assign_edge_pixels(
            rgb, segment_ids, distances > tolerances[nearest][code_indices], legend
        )
    return convert_to_layout(SegmentMap(segment_ids, dict(enumerate(names, 1))))


def _assign_edge_pixels(
    rgb: np.ndarray, segment_ids: np.ndarray, is_unmatched: np.ndarray, legend: Mapping[Colour, str]
) -> np.ndarray:
    """Assign edge pixels and noise to the nearest solid patch, since two blended colours can match a third.

    Raise UserError if a large enough area has a colour that is not in `legend`.
    """
    kernel = np.ones((3, 3), np.uint8)
    is_flat = cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, kernel).max(axis=2) <= _MAX_FLAT_RANGE
    is_solid = cv2.morphologyEx(segment_ids, cv2.MORPH_GRADIENT, kernel) == 0
    is_solid &= cv2.dilate(is_unmatched.view(np.uint8), kernel) == 0
    blends = rgb[is_unmatched & is_flat]  # a soft edge is flat too, but has no dominant colour
    min_area = MIN_BLOB_FRACTION * is_unmatched.size
    if len(modal := _select_modal_colours(blends)) >= max(min_area, len(blends) / 8):
        raise _create_colour_error(modal[len(modal) // 2], legend)
    if len(patches := rgb[_find_unmatched_patches(rgb, is_unmatched)]) >= min_area:
        modal = _select_modal_colours(patches)
        raise _create_colour_error(modal[len(modal) // 2], legend)
    if is_unmatched.mean() > 0.5 or not is_solid.any():
        if is_unmatched.any():
            raise _create_colour_error(rgb[is_unmatched][is_unmatched.sum() // 2], legend)
        return segment_ids
    rows, columns = distance_transform_edt(~is_solid, return_distances=False, return_indices=True)
    assigned: np.ndarray = segment_ids[rows, columns]
    return assigned


def _find_unmatched_patches(rgb: np.ndarray, is_unmatched: np.ndarray) -> np.ndarray:
    """Return the unmatched pixels in uniform squares half as wide as a minimal blob. Soft edges vary more."""
    side = max(round(math.sqrt(MIN_BLOB_FRACTION * is_unmatched.size) / 2) | 1, 3)
    square = np.ones((side, side), np.uint8)
    is_uniform = cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, square).max(axis=2) <= min(
        2 * (side - 1), _MIN_TOLERANCE
    )
    return cv2.dilate(cv2.erode(is_unmatched.view(np.uint8), square) & is_uniform, square) > 0


def _select_modal_colours(colours: np.ndarray) -> np.ndarray:
    """Return the rows of `colours`, [N, 3], that fall in the most frequent colour bin."""
    bins = colours // 8 @ np.array([1 << 10, 1 << 5, 1])
    modal: np.ndarray = colours[bins == np.bincount(bins, minlength=1).argmax()]
    return modal


def _create_colour_error(colour: np.ndarray, legend: Mapping[Colour, str]) -> UserError:
    nearest = min(legend, key=lambda legend_colour: float(np.linalg.norm(colour.astype(int) - legend_colour)))
    return UserError(
        f"The colour {format_hex_colour(tuple(colour))} is not in the legend. "
        f"The nearest is {format_hex_colour(nearest)}, {legend[nearest]}."
    )


def _read_box_file(path: Path, classes: Sequence[str]) -> list[tuple[str, Box]]:
    with translate_read_errors(path, "boxes"):
        text = read_small_file(path)
        lines = _convert_json_to_csv(text) if path.suffix.lower() == ".json" else io.StringIO(text)
        table = read_boxes(lines, _CLASS_COLUMNS, "class")
        if table.is_in_pixels:
            raise InvalidTableError("Its numbers look like pixels. Give fractions of the frame, from 0 to 1")
        if empty := [row.line for row in table.rows if not row.box]:
            raise InvalidTableError(f"Line {empty[0]} has no numbers")
        if not table.rows:
            raise InvalidTableError("It has none")
    return [(resolve_class(row.name, classes, path), row.box) for row in table.rows if row.box]


def _convert_json_to_csv(text: str) -> Iterator[str]:
    """Return CSV lines for a JSON list of records, whose keys become the columns."""
    try:
        records = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidTableError(f"Line {error.lineno} is not valid JSON ({error.msg})") from error
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InvalidTableError(
            'It must be a list like [{"class": "sky", "left": 0, "top": 0, "right": 1, "bottom": 0.4}]'
        )
    lines = io.StringIO()
    writer = csv.DictWriter(lines, list({key: None for record in records for key in record}))
    writer.writeheader()
    writer.writerows(records)
    lines.seek(0)
    return lines
