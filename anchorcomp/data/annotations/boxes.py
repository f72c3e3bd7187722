"""Reads tables of boxes: the user's subjects, and layouts made of boxes."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from anchorcomp.composition.types import Box
from anchorcomp.data.tables import (
    FILE_COLUMNS,
    InvalidTableError,
    find_column,
    read_csv,
    translate_read_errors,
)

_WIDTH_COLUMNS, _HEIGHT_COLUMNS = (
    ("width", "w", "box_width", "subject_width"),
    ("height", "h", "box_height", "subject_height"),
)
_LEFT_COLUMNS, _TOP_COLUMNS = ("left", "xmin", "x0", "x1"), ("top", "ymin", "y0", "y1")
_CENTRE_COLUMNS = [
    (
        f"c{axis}",
        f"{axis}c",
        f"centre_{axis}",
        f"center_{axis}",
        f"{axis}_centre",
        f"{axis}_center",
        f"subject_{axis}",
        axis,
    )
    for axis in "xy"
]
# The first format whose four columns a table has applies. Beside corners, `width` and `height` are
# often those of the photo.
_FORMATS = (
    ("corners", (("x0",), ("y0",), ("x1",), ("y1",))),
    ("corners", (_LEFT_COLUMNS, _TOP_COLUMNS, ("right", "xmax", "x2"), ("bottom", "ymax", "y2"))),
    ("corner and size", (_LEFT_COLUMNS, _TOP_COLUMNS, _WIDTH_COLUMNS[::-1], _HEIGHT_COLUMNS[::-1])),
    ("centre and size", (*_CENTRE_COLUMNS, _WIDTH_COLUMNS[::-1], _HEIGHT_COLUMNS[::-1])),
)
_REQUIRED_COLUMNS = "x, y, width and height (centre and size) or left, top, right and bottom"
_MAX_FRACTION = 2  # a row with a larger number is in pixels


class BoxRow(NamedTuple):
    line: int
    name: str  # of a photo or a class
    box: Box | None


@dataclass(frozen=True)
class BoxTable:
    rows: list[BoxRow]
    is_in_pixels: bool


def read_subjects(path: Path) -> BoxTable:
    with translate_read_errors(path, "subjects"), path.open(encoding="utf-8-sig", newline="") as file:
        return read_boxes(file, FILE_COLUMNS, "file")


def read_boxes(lines: Iterator[str], key_columns: Sequence[str], key_title: str) -> BoxTable:
    """Parse the CSV `lines`. A row whose numbers are all empty has no box.

    `key_columns` are the accepted names of the first column, which messages call `key_title`.
    """

    def select_columns(names: Sequence[str]) -> Sequence[int]:
        indices = [find_column(names, key_columns), *_detect_format(names)[1]]
        return indices if min(indices) >= 0 else ()

    advice = f"It needs a `{key_title}` column, and {_REQUIRED_COLUMNS}"
    header, cells = read_csv(lines, select_columns, advice)
    box_format, rows, ambiguous_number = _detect_format(header)[0], [], ""
    first_line_by_unit: dict[bool, int] = {}  # True: pixels; False: fractions
    for line, (name, *texts) in cells:
        if not name and any(texts):
            raise InvalidTableError(f"Line {line} has no {key_title}")
        if name:
            numbers = [_parse_number(text, line) for text in texts] if any(texts) else []
            if numbers:
                first_line_by_unit.setdefault(max(numbers) > _MAX_FRACTION, line)
            ambiguous_number = ambiguous_number or next(
                (f"Line {line} has {text}" for text in texts if _has_ambiguous_comma(text)), ""
            )
            rows.append(BoxRow(line, name, _create_box(box_format, numbers, line) if numbers else None))
    if len(first_line_by_unit) > 1:
        pixel_line, fraction_line = first_line_by_unit[True], first_line_by_unit[False]
        raise InvalidTableError(
            f"Line {pixel_line} looks like pixels, and line {fraction_line} like fractions"
        )
    is_in_pixels = True in first_line_by_unit
    if is_in_pixels and ambiguous_number:
        raise InvalidTableError(f"{ambiguous_number}, which may be thousands or decimals. Remove the comma")
    if box_format == "centre and size":
        _check_centres(rows, 0.01 if not is_in_pixels else 1)
    return BoxTable(rows, is_in_pixels)


def _detect_format(names: Sequence[str]) -> tuple[str, list[int]]:
    """Return the first box format that the header `names` has, and the indices of its columns."""
    formats = (
        (box_format, [find_column(names, candidates) for candidates in columns])
        for box_format, columns in _FORMATS
    )
    return next(((box_format, indices) for box_format, indices in formats if min(indices) >= 0), ("", [-1]))


def _has_ambiguous_comma(text: str) -> bool:
    return bool(re.fullmatch(r"[1-9]\d?,\d{3}", text))


def _parse_number(text: str, line: int) -> float:
    try:
        value = float(text.removesuffix("%").removesuffix("px").replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InvalidTableError(f"Line {line} has {text!r} where a number is expected")
    return value / 100 if text.endswith("%") else value


def _create_box(box_format: str, numbers: Sequence[float], line: int) -> Box:
    x, y, width, height = numbers
    if box_format == "corners":
        box = Box.from_edges(*numbers)
    else:
        box = (
            Box(*numbers) if box_format == "centre and size" else Box.from_edges(x, y, x + width, y + height)
        )
    if min(box.width, box.height) <= 0:
        raise InvalidTableError(f"The box on line {line} has no area. Its columns were read as {box_format}")
    return box


def _check_centres(rows: Iterable[BoxRow], margin: float) -> None:
    """Reject `rows` whose x and y look like COCO's top left corners: as centres, many leave the frame."""
    boxes = [(row.line, row.box) for row in rows if row.box]
    outside = [line for line, box in boxes if min(box.edges[:2]) < -margin]
    if len(outside) >= max(3, len(boxes) / 4) or any(min(box.x, box.y) == 0 for _, box in boxes):
        raise InvalidTableError(
            f"The box on line {(outside or [boxes[0][0]])[0]} starts outside the image, as x and y are its "
            "centre. If they are its top left corner, name the columns left and top"
        )
