"""Reads COCO instances, stuff and panoptic files, and LVIS. pycocotools converts polygons to RLE."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from anchorcomp.data.annotations.regions import InvalidAnnotationError, SegmentMap
from anchorcomp.data.annotations.rle import MaskStack, decode_runs
from anchorcomp.data.cells import replace_surrogates
from anchorcomp.data.images import open_image
from anchorcomp.data.tables import read_json_list

STUFF, CROWD, THING = range(3)  # a later layer covers an earlier one
_STUFF_IDS, _STUFF_OTHER = range(92, 184), 183
_MAX_COORDINATE_FACTOR = 4  # times the image size: pycocotools allocates by a polygon's perimeter


class Category(NamedTuple):
    name: str  # empty means unlabelled
    layer: int


class Shape(NamedTuple):
    name: str
    layer: int
    segmentation: Any  # polygons or either form of RLE; in a panoptic file, the segment's id


def read_categories(path: Path) -> dict[Any, Category]:
    """Return the categories in `path` by id.

    Stuff is any with `isthing: 0`, and COCO-Stuff's ids in a file that has `banner` at 92.
    """
    entries = {entry["id"]: entry for entry in read_json_list(path, "categories")}
    is_stuff_file = entries.get(_STUFF_IDS[0], {}).get("name") == "banner"
    categories = {}
    for category_id, entry in entries.items():
        is_thing = entry.get("isthing", not (is_stuff_file and category_id in _STUFF_IDS))
        name = " ".join(replace_surrogates(str(entry["name"])).split())
        is_unlabelled = is_stuff_file and (category_id, name) == (_STUFF_OTHER, "other")
        categories[category_id] = Category("" if is_unlabelled else name, THING if is_thing else STUFF)
    return categories


def list_image_names(image: Mapping[str, Any]) -> list[str]:
    """Return the possible file names of `image`, best first. LVIS has COCO's 2014 names, or none."""
    names = ["/".join((image.get("coco_url") or "").split("/")[-2:]), image.get("file_name")]
    return [name for name in names if name] or [f"{image['id']:0>12}"]


def iter_shapes(annotation: Mapping[str, Any], categories: Mapping[Any, Category]) -> Iterator[Shape]:
    """Yield the shapes of one entry of `annotations`. One without a segmentation uses its `bbox`."""
    for segment in annotation.get("segments_info", [annotation]):
        if segment["category_id"] not in categories:
            raise InvalidAnnotationError(f"the file has no category {segment['category_id']!r}")
        name, layer = categories[segment["category_id"]]
        segmentation = segment.get("segmentation") if segment is annotation else segment["id"]
        if not segmentation and segment is annotation and segment.get("bbox"):
            x, y, width, height = segment["bbox"]
            segmentation = [[x, y, x + width, y, x + width, y + height, x, y + height]]
        if name and (segmentation or segment is annotation):
            yield Shape(name, CROWD if layer == THING and segment.get("iscrowd") else layer, segmentation)


def rasterize_shapes(shapes: Sequence[Shape], width: int, height: int) -> SegmentMap:
    """Rasterize `shapes` with things over crowds over stuff and, within a layer, smaller over larger."""
    try:
        encoded = [
            (shape, text) for shape in shapes if (text := _encode_rle(shape.segmentation, width, height))
        ]
        masks = decode_runs([text for _, text in encoded], width * height)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InvalidAnnotationError(f"a segmentation is damaged ({error})") from error
    areas = [int(np.add.reduce(runs[1::2])) for runs in masks]
    order = sorted(range(len(masks)), key=lambda index: (encoded[index][0].layer, -areas[index]))
    stack = MaskStack((height, width), {index + 1: masks[index] for index in order})
    segment_map = _create_segment_map(stack, [shape for shape, _ in encoded])
    return replace(segment_map, empty_shape_count=len(shapes) - sum(area > 0 for area in areas))


def read_panoptic(path: Path, shapes: Sequence[Shape]) -> SegmentMap:
    with open_image(path) as image:
        ids = np.asarray(image.convert("RGBA")).view("<u4")[..., 0] & 0xFFFFFF
    segment_ids = np.zeros(ids.shape, np.uint16)
    for segment_id, shape in enumerate(shapes, 1):
        segment_ids[ids == shape.segmentation] = segment_id
    return _create_segment_map(segment_ids, shapes)


def _create_segment_map(segment_ids: np.ndarray | MaskStack, shapes: Sequence[Shape]) -> SegmentMap:
    instance_ids = {segment_id for segment_id, shape in enumerate(shapes, 1) if shape.layer != STUFF}
    return SegmentMap(
        segment_ids, {segment_id: shape.name for segment_id, shape in enumerate(shapes, 1)}, instance_ids
    )


def _encode_rle(segmentation: Any, width: int, height: int) -> bytes | None:
    """Return `segmentation` as compressed RLE, or None if it has no polygon of three or more points."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"its size is {segmentation['size']}, in an image of [{height}, {width}]")
        if isinstance(segmentation["counts"], str):
            return segmentation["counts"].encode()
        if sum(segmentation["counts"]) != width * height:
            raise ValueError("its runs do not cover the image")
        return rle.frPyObjects(segmentation, height, width)["counts"]
    # pycocotools would read a polygon of two points as a box.
    polygons = [
        points
        for points in (segmentation if isinstance(segmentation[0], list) else [segmentation])
        if len(points) >= 6
    ]
    if any(
        max(max(points), -min(points)) > _MAX_COORDINATE_FACTOR * max(width, height) for points in polygons
    ):
        raise ValueError("a polygon lies far outside the image")
    if not polygons:
        return None
    parts = rle.frPyObjects(polygons, height, width)
    return (rle.merge(parts) if len(parts) > 1 else parts[0])["counts"]
