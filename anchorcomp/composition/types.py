"""The composition that is requested of an image or detected in one.

Lengths are fractions of the frame, measured from its top left corner.
"""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter

Window = tuple[float, float, float, float]  # left, top, right and bottom
Grid = tuple[int, int]  # rows and columns

SKYLINE_COLUMNS = 64
OUTLINE_POINTS = 32
NO_HORIZON_Y = 0.5
MIN_SKY_COLUMNS = 0.25  # a smaller fraction of columns with sky is a gap between trees or walls
EDGE_MARGIN = 0.02  # a skyline this near the bottom edge means an image of sky alone
MIN_SIZE_MULTIPLE = 8  # pixels; stock pipelines need it of each side
MAX_TILT = 15.0  # degrees, either way
MAX_REGIONS = 255  # in a layout; an adapter may use fewer
LAYOUT_SIZE = 256  # the side of the region map that an adapter receives

_MIN_VISIBLE_FRACTION = 0.5  # of a subject's box, for a crop to count as showing it
_OUTLINE_MARGIN = 0.1  # how far outside the frame an outline follows the skyline
_OUTLINE_FILTER_SIZE = 5  # points; the median filter removes towers and trees, which the model adds itself


@dataclass(frozen=True, slots=True)
class Anchor:
    """The anchor paper's four conditioning values. No horizon is `NO_HORIZON_Y` with confidence 0."""

    horizon_y: float
    horizon_conf: float
    avg_saliency: float
    fg_ratio: float


@dataclass(frozen=True, slots=True, eq=False)
class Detection:
    """A horizon detector's result for one image."""

    anchor: Anchor
    skyline: np.ndarray  # float32 [SKYLINE_COLUMNS]: the sky's lower edge, NaN where a column has no sky


@dataclass(frozen=True, slots=True)
class Box:
    x: float  # of the centre
    y: float
    width: float
    height: float

    @classmethod
    def from_edges(cls, left: float, top: float, right: float, bottom: float) -> "Box":
        return cls((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)

    @property
    def edges(self) -> Window:
        half_width, half_height = self.width / 2, self.height / 2
        return self.x - half_width, self.y - half_height, self.x + half_width, self.y + half_height

    def crop(self, window: Window) -> "Box | None":
        """Return the part inside `window`, in fractions of it, or None if most of the box is outside."""
        start, size = np.array(window[:2]), np.subtract(window[2:], window[:2])
        visible = Box.from_edges(
            *((np.reshape(self.edges, (2, 2)) - start) / size).clip(0, 1).ravel().tolist()
        )
        visible_area = visible.width * visible.height * size.prod()
        return visible if visible_area > _MIN_VISIBLE_FRACTION * self.width * self.height else None


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """Regions that do not overlap, each of one class. The map covers the frame, whatever its resolution."""

    regions: np.ndarray  # uint8 [H, W]: 0 is unlabelled, and n is the region of `classes[n - 1]`
    classes: tuple[str, ...]  # a class appears once for each of its instances

    def crop(self, window: Window, width: int, height: int) -> "Layout":
        """Resample `window` to `width` x `height`. Regions outside it stay listed, with no pixels."""
        left, top, right, bottom = window
        rows, columns = (
            ((low + (high - low) * (np.arange(count) + 0.5) / count) * side).astype(int).clip(0, side - 1)
            for low, high, count, side in (
                (top, bottom, height, self.regions.shape[0]),
                (left, right, width, self.regions.shape[1]),
            )
        )
        return Layout(self.regions[rows][:, columns], self.classes)

    def compute_areas(self) -> np.ndarray:
        """Return each region's pixel count."""
        return np.bincount(self.regions.ravel(), minlength=len(self.classes) + 1)[1:]

    def paint_classes(self, colours: Mapping[str, Sequence[int]]) -> np.ndarray:
        """Return uint8 [H, W, 3] with each region in its class's entry of `colours`, on black."""
        return np.array([(0, 0, 0), *(colours[name] for name in self.classes)], np.uint8)[self.regions]

    def select_largest(self, count: int) -> "Layout":
        """Return at most `count` regions, largest first. The others become unlabelled."""
        areas = self.compute_areas()
        selected = [index for index in np.argsort(-areas, kind="stable")[:count].tolist() if areas[index]]
        new_indices = np.zeros(len(self.classes) + 1, np.uint8)
        new_indices[np.add(selected, 1, dtype=int, casting="unsafe")] = np.arange(1, len(selected) + 1)
        return Layout(new_indices[self.regions], tuple(self.classes[index] for index in selected))


@dataclass(frozen=True, slots=True, eq=False)
class Composition:
    """A part that is None is left to the model."""

    anchor: Anchor | None = None
    subject: Box | None = None
    layout: Layout | None = None
    outline: np.ndarray | None = None  # the smoothed skyline, as `compute_outline` returns it
    # Camera roll in degrees, positive where the right end is lower. `outline` is that of the level camera.
    tilt: float = 0.0
    is_level_frame: bool = False  # the pixels are rotated by `tilt` later, so the model must not follow it


def compute_crop_horizon(
    skyline: np.ndarray, left: float, top: float, right: float, bottom: float
) -> float | None:
    """Return the median height of `skyline` within a crop, as a fraction of the crop's height.

    The crop's edges are fractions of the photo. Return None if it holds too little sky, or only sky.
    """
    first = min(round(left * len(skyline)), len(skyline) - 1)
    columns = skyline[first : max(round(right * len(skyline)), first + 1)]
    edges = sorted(columns[columns > top].tolist())  # NaN compares false
    if len(edges) < MIN_SKY_COLUMNS * len(columns):
        return None
    lower, upper = edges[(len(edges) - 1) // 2], edges[len(edges) // 2]
    horizon = ((min(lower, bottom) + min(upper, bottom)) / 2 - top) / (bottom - top)
    return horizon if horizon < 1 - EDGE_MARGIN else None


def compute_outline(skyline: np.ndarray, left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """Return the smoothed heights of `skyline` at `OUTLINE_POINTS` columns of a crop, as fractions of it."""
    positions = left + (right - left) * (np.arange(OUTLINE_POINTS) + 0.5) / OUTLINE_POINTS
    edges = np.interp(positions * len(skyline) - 0.5, np.arange(len(skyline)), np.nan_to_num(skyline, nan=-1))
    heights = ((edges - top) / (bottom - top)).clip(-_OUTLINE_MARGIN, 1 + _OUTLINE_MARGIN)
    return median_filter(heights, _OUTLINE_FILTER_SIZE, mode="nearest").astype(np.float32)


def compute_central_window(width: int, height: int, frame_width: int, frame_height: int) -> Window:
    """Return the largest central window of a `width` x `height` photo that has the frame's aspect ratio."""
    ratio = (frame_width / frame_height) / (width / height)
    half_width, half_height = min(ratio, 1) / 2, min(1 / ratio, 1) / 2
    return 0.5 - half_width, 0.5 - half_height, 0.5 + half_width, 0.5 + half_height
