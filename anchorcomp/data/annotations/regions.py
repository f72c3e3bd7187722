"""Converts a segment map to a layout, in the frame of the upright photo without black bars."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from anchorcomp.composition.types import LAYOUT_SIZE, MAX_REGIONS, Box, Layout, Window
from anchorcomp.data.annotations.rle import MaskStack
from anchorcomp.data.images import FULL_WINDOW, decode_photo, get_exif_transpose, open_image

MIN_BLOB_FRACTION = 0.001  # of the frame. A class's smaller blobs count as one region together


class InvalidAnnotationError(Exception):
    """One photo's annotation cannot be used. The message is the reason."""


@dataclass(frozen=True, eq=False)
class SegmentMap:
    segment_ids: np.ndarray | MaskStack  # integers [H, W]; an id without a class is unlabelled
    classes: Mapping[int, str]
    instance_ids: Collection[int] = ()  # each is one region; any other segment is split into blobs
    empty_shape_count: int = 0  # source shapes that enclose no pixel

    def sample_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the ids [len(rows), len(columns)] at the ascending indices `rows` and `columns`."""
        ids = self.segment_ids
        return np.ascontiguousarray(
            ids.sample_pixels(rows, columns) if isinstance(ids, MaskStack) else ids[rows][:, columns]
        )


def convert_to_layout(segment_map: SegmentMap, window: Window = FULL_WINDOW) -> Layout:
    """Return the part of `segment_map` inside `window`, with its regions sorted by area."""
    segment_ids = segment_map.sample_pixels(*_compute_sample_indices(segment_map.segment_ids.shape, window))
    height, width = segment_ids.shape
    # Regions are numbered on the horizontal runs of equal ids, which are far fewer than the pixels.
    pixels = segment_ids.ravel()
    is_start = np.concatenate(([True], pixels[1:] != pixels[:-1]))
    is_start[::width] = True
    starts = np.flatnonzero(is_start)
    lengths, run_ids = np.concatenate((starts[1:], [width * height])) - starts, pixels[starts]
    run_regions = np.zeros(len(starts), np.intp)
    classes: list[str] = []
    for segment_id in np.flatnonzero(np.bincount(run_ids)).tolist():
        if segment_id in segment_map.classes:
            (runs,) = (run_ids == segment_id).nonzero()
            is_instance = segment_id in segment_map.instance_ids
            blob_ids, count = (
                (1, 1) if is_instance else _label_blobs(segment_ids, starts[runs], lengths[runs])
            )
            run_regions[runs] = blob_ids + len(classes)
            classes += [segment_map.classes[segment_id]] * count
    areas = np.bincount(run_regions, lengths)[1:]
    selected = np.argsort(-areas, kind="stable")[:MAX_REGIONS]
    ranks = np.zeros(len(classes) + 1, np.uint8)
    ranks[selected + 1] = np.arange(1, len(selected) + 1)
    regions = ranks[run_regions].repeat(lengths).reshape(height, width)
    return Layout(regions, tuple(classes[index] for index in selected.tolist()))


def _label_blobs(
    segment_ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray | int, int]:
    """Return the region id, from 1, of each run of one segment, and the number of ids."""
    width = segment_ids.shape[1]
    top = int(starts[0]) // width // 2 * 2  # OpenCV numbers the blobs by 2x2 blocks
    mask = segment_ids[top : int(starts[-1]) // width + 1] == segment_ids.flat[starts[0]]
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    if count == 2:
        return 1, 1
    labels = labels.ravel()[starts - top * width]
    is_large = np.bincount(labels, lengths) >= MIN_BLOB_FRACTION * segment_ids.size
    is_small = ~is_large[labels]
    large_ids = is_large.cumsum() + is_small.any()
    return np.where(is_small, 1, large_ids[labels]), int(large_ids[-1])


@lru_cache(maxsize=1024)
def _compute_sample_indices(shape: tuple[int, int], window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of a map of `shape` that the layout of `window` samples."""
    size = np.subtract(window[2:], window[:2]) * shape[::-1]
    width, height = (size * min(LAYOUT_SIZE / size.max(), 1)).round().clip(1).astype(int).tolist()
    rows = Layout(np.arange(shape[0])[:, None], ()).crop(window, 1, height).regions
    columns = Layout(np.arange(shape[1])[None], ()).crop(window, width, 1).regions
    return rows.ravel(), columns.ravel()


_QUARTER_ROTATIONS = (
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
)


@dataclass(frozen=True)
class AnnotationFrame:
    size: tuple[int, int]  # upright, with any bars
    window: Window  # inside the bars
    quarter_rotation: Image.Transpose | None  # from EXIF, if it swaps width and height

    @classmethod
    def from_photo(cls, path: Path, content_size: tuple[int, int]) -> "AnnotationFrame":
        """Return the frame of the photo at `path`. It is decoded only if `content_size` shows it has bars."""
        with open_image(path) as image:
            transpose = transpose if (transpose := get_exif_transpose(image)) in _QUARTER_ROTATIONS else None
            if sorted(image.size) == sorted(content_size):
                return cls(content_size, FULL_WINDOW, transpose)
        photo = decode_photo(path, LAYOUT_SIZE)
        left, top, right, bottom = photo.window
        size = round(photo.width / (right - left)), round(photo.height / (bottom - top))
        return cls(size, photo.window, transpose)

    def transform_layout(self, segment_map: SegmentMap) -> Layout:
        """Return the layout of `segment_map`, which has the upright or the stored photo's aspect ratio."""
        height, width = segment_map.segment_ids.shape
        if _has_same_aspect_ratio((width, height), self.size):
            return convert_to_layout(segment_map, self.window)
        if self.quarter_rotation is None or not _has_same_aspect_ratio((height, width), self.size):
            raise InvalidAnnotationError(
                f"its mask is {width}x{height}, and the photo {self.size[0]}x{self.size[1]}"
            )
        segment_ids = segment_map.sample_pixels(np.arange(height), np.arange(width))
        transposed = Image.fromarray(segment_ids).transpose(self.quarter_rotation)
        return convert_to_layout(replace(segment_map, segment_ids=np.asarray(transposed)), self.window)

    def transform_box(self, box: Box, *, is_in_pixels: bool) -> Box | None:
        """Return `box` in fractions of the frame without bars, or None if most of it is outside."""
        width, height = self.size if is_in_pixels else (1, 1)
        return Box(box.x / width, box.y / height, box.width / width, box.height / height).crop(self.window)


def _has_same_aspect_ratio(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Return whether two sizes have the same aspect ratio, up to rounding of the smaller one."""
    (width, height), (other_width, other_height) = sorted([first, second])
    return abs(width * other_height - height * other_width) <= max(other_width, other_height)
