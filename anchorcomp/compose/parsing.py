"""Parses the values that users give for each part of a composition, and for an aspect ratio."""

__lazy_modules__ = ["anchorcomp.data.annotations.painted", "scipy.interpolate"]

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy.interpolate import PchipInterpolator

from anchorcomp.composition.tilt import compute_cell_centres
from anchorcomp.composition.types import MAX_TILT, OUTLINE_POINTS, Box, Layout
from anchorcomp.data.annotations.painted import rasterize_boxes, read_layout
from anchorcomp.utils.errors import UserError, require, suggest_name

NAMED_HORIZONS = {"upper-third": 1 / 3, "middle": 1 / 2, "lower-third": 2 / 3}
NAMED_POINTS = {
    "upper-left": (1 / 3, 1 / 3),
    "upper-right": (2 / 3, 1 / 3),
    "lower-left": (1 / 3, 2 / 3),
    "lower-right": (2 / 3, 2 / 3),
    "centre": (1 / 2, 1 / 2),
}
SUBJECT_SIDE = 0.35  # of a subject that is given as a point, as a fraction of the frame's shorter side
MAX_SKYLINE_HEIGHTS = 4096

HorizonLike = float | str
type SkylineLike = str | Sequence[float] | np.ndarray
SubjectLike = Box | str | Sequence[float]
LayoutLike = Layout | str | PathLike[str] | Sequence[tuple[str, SubjectLike]]


def parse_horizon(value: HorizonLike) -> float:
    """Parse 0.333, "1/3", "33%" or one of NAMED_HORIZONS."""
    if isinstance(value, str) and value.strip()[:1].isalpha():
        return NAMED_HORIZONS[_normalize_name("horizon", value, NAMED_HORIZONS)]
    height = parse_number("horizon", value)
    require(0 < height < 1, f"horizon={value} must lie between 0, the top edge, and 1, the bottom edge.")
    return height


def parse_tilt(value: float | str) -> float:
    """Parse a camera roll in degrees, positive where the right end is lower."""
    degrees = parse_number("tilt", value)
    require(abs(degrees) <= MAX_TILT, f"tilt={value} must be from {-MAX_TILT:g} to {MAX_TILT:g} degrees.")
    return degrees


def parse_skyline(value: SkylineLike) -> np.ndarray:
    """Return the outline through heights at evenly spaced columns, from the left edge to the right edge.

    The interpolation is monotone between two heights, so it adds no peak.
    """
    parts = split_values(value)
    require(
        2 <= len(parts) <= MAX_SKYLINE_HEIGHTS,
        f"skyline= needs 2 to {MAX_SKYLINE_HEIGHTS} heights, such as 0.6,0.3,0.55, not {len(parts)}.",
    )
    heights = [parse_number("skyline", part) for part in parts]
    for height in heights:
        require(
            0 <= height <= 1, f"skyline height {height} must be from 0, the top edge, to 1, the bottom edge."
        )
    interpolate = PchipInterpolator(np.linspace(0, 1, len(heights)), heights)
    return interpolate(compute_cell_centres(OUTLINE_POINTS)).astype(np.float32)


def parse_box(value: SubjectLike, aspect: float, key: str = "subject") -> Box:
    """Parse one of NAMED_POINTS, a centre, or a centre and a size, in a frame of the ratio `aspect`."""
    parts: Sequence[Any]
    if isinstance(value, Box):
        parts = astuple(value)
    elif isinstance(value, str) and value.strip()[:1].isalpha():
        parts = NAMED_POINTS[_normalize_name(key, value, NAMED_POINTS)]
    else:
        parts = split_values(value)
    require(
        len(parts) in (2, 4),
        f"{key}={value} must be x,y or x,y,width,height (its centre and size, as fractions of the frame), "
        f"or one of: {', '.join(NAMED_POINTS)}.",
    )
    x, y, *size = (parse_number(key, part) for part in parts)
    box = Box(x, y, *(size or (SUBJECT_SIDE / max(aspect, 1), SUBJECT_SIDE * min(aspect, 1))))
    require(
        0 <= box.x <= 1 and 0 <= box.y <= 1 and 0 < box.width <= 1 and 0 < box.height <= 1,
        f"{key}={value} must hold fractions of the frame, from 0 to 1, and a size above 0.",
    )
    return box


def parse_layout(
    value: LayoutLike, classes: Sequence[str], aspect: float, legend: str | PathLike[str] | None = None
) -> Layout:
    """Read a painted mask or a file of boxes, or rasterise (class, box) pairs with smaller boxes on top."""
    if isinstance(value, Layout):
        return value
    if isinstance(value, str | PathLike):
        return read_layout(Path(value), classes, Path(legend) if legend else None)
    require(
        isinstance(value, Sequence)
        and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value),
        'layout must be the path of a mask, or pairs such as [("sky", (0.5, 0.2, 1, 0.4))].',
    )
    return rasterize_boxes([(name, parse_box(box, aspect, f"layout: {name}")) for name, box in value])


def parse_aspect(text: float | str) -> float:
    """Return width over height for "3:2", "3x2" or "1.5"."""
    width, *height = (parse_number("aspect", side) for side in re.split("[:xX]", str(text), maxsplit=1))
    require(all(0 < side < math.inf for side in (width, *height)), f"aspect={text} must be like 3:2 or 1.5.")
    return width / height[0] if height else width


def parse_number(key: str, value: Any) -> float:
    """Parse a decimal, a fraction or a percentage. Errors name `key`."""
    text = str(convert_array(value)).strip().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        if "/" in text:
            return float(Fraction(text))
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except (ValueError, ZeroDivisionError) as error:
        raise UserError(f"{key}={value} is not a number.") from error


def split_values(value: Any) -> list[Any]:
    """Return the items of a sequence, array or tensor, or of text with commas, semicolons or spaces."""
    value = convert_array(value)
    if isinstance(value, str):
        return re.split(r"[\s,;]+", value.strip())
    return list(value) if isinstance(value, Iterable) else [value]


def convert_array(value: Any) -> Any:
    """Return an array or tensor as Python numbers in nested lists, and any other `value` unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _normalize_name(key: str, text: str, choices: Iterable[str]) -> str:
    name = "-".join(re.split(r"[\s_-]+", text.strip().lower()))
    name = name.replace("center", "centre").replace("top", "upper").replace("bottom", "lower")
    require(name in choices, f"{key}={text} is not a valid name. {suggest_name(name, choices)}")
    return name
