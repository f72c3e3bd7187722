"""Reads annotations that are images: class maps with a labels.txt, and binary masks."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from anchorcomp.config.data import MAPS
from anchorcomp.data.annotations.regions import InvalidAnnotationError, SegmentMap
from anchorcomp.data.annotations.source import LABELS_FILE, AnnotationSource
from anchorcomp.data.images import UnreadableImageError, apply_exif_orientation, open_image
from anchorcomp.data.listing import iter_image_files
from anchorcomp.data.tables import translate_read_errors
from anchorcomp.utils.errors import UserError, require

OTHER = "other"  # the black of a binary mask
_UNLABELLED_NAMES = ("unlabeled", "unlabelled")
_MAX_GREY_FRACTION = 0.1  # of a binary mask, to allow soft edges
_CHECKED_MASK_COUNT = 8  # per directory, while planning


def read_labels(source: AnnotationSource) -> dict[int, str]:
    """Return the class of each pixel value of `source`, with "" for unlabelled values."""
    path = Path(source.detail)
    with translate_read_errors(path, "classes"):
        lines = [" ".join(line.split()) for line in path.read_text(encoding="utf-8-sig").splitlines()]
    numbered = [match for line in lines if (match := re.fullmatch(r"(\d{1,5})\s*[\s:,;=]\s*(\S.*)", line))]
    names = {int(match[1]): match[2] for match in numbered} or dict(enumerate(filter(None, lines)))
    require(bool(names), f"{path} names no classes. Give it a line like `1: sky` for each.")
    if names.get(0, "").lower() not in _UNLABELLED_NAMES:
        return {255: "", **names}
    if Path(source.path).name.endswith("_pixelmaps"):  # those of COCO's stuff task store the ids themselves
        return {**names, 0: "", 183: ""}
    return {255: "", **{value - 1: name for value, name in names.items() if value}}


def read_map(path: Path, labels: dict[int, str]) -> SegmentMap:
    with open_image(path) as image:
        segment_ids = np.asarray(apply_exif_orientation(image)).astype(np.uint16)
    if segment_ids.ndim == 3:
        if segment_ids.shape[2] > 2 and (segment_ids[..., :3] != segment_ids[..., :1]).any():
            raise InvalidAnnotationError(
                f"{path.name} has colours, where a class map has one number for each pixel"
            )
        segment_ids = segment_ids[..., 0]
    if unlisted := set(np.flatnonzero(np.bincount(segment_ids.ravel())).tolist()) - labels.keys():
        raise InvalidAnnotationError(
            f"{path.name} has the value {min(unlisted)}, for which {LABELS_FILE} has no class"
        )
    return SegmentMap(segment_ids, {value: name for value, name in labels.items() if name})


def read_masks(masks: Sequence[tuple[Path, str]]) -> SegmentMap:
    """Combine one photo's `masks`, (path, class of its white). Where they overlap, the smaller wins."""
    foregrounds = sorted(
        ((_read_binary_mask(path), name) for path, name in masks), key=lambda pair: -pair[0].sum()
    )
    if len({foreground.shape for foreground, _ in foregrounds}) > 1:
        raise InvalidAnnotationError("its masks differ in size")
    segment_ids = np.zeros(foregrounds[0][0].shape, np.uint16)
    for value, (foreground, _) in enumerate(foregrounds, 1):
        segment_ids[foreground] = value
    return SegmentMap(segment_ids, dict(enumerate([OTHER, *(name for _, name in foregrounds)])))


def _read_binary_mask(path: Path) -> np.ndarray:
    """Return where the mask at `path` is white. Transparent is black, and white may be 1 or 255."""
    with open_image(path) as file:
        image = apply_exif_orientation(file)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
        grey = np.asarray(image.convert("L"))
    max_value = grey.max()
    if max_value > 1 and (max_value < 128 or ((grey > 32) & (grey < 223)).mean() > _MAX_GREY_FRACTION):
        raise InvalidAnnotationError(f"{path.name} is not black and white")
    return grey > max_value // 2


def check_mask_directory(source: AnnotationSource) -> None:
    """Raise UserError if most of the first few images of `source` cannot be read."""
    directory, errors = Path(source.path), []
    labels = read_labels(source) if source.kind == MAPS else {}
    names = list(islice(iter_image_files(directory), _CHECKED_MASK_COUNT))
    for name in names:
        try:
            read_map(directory / name, labels) if labels else _read_binary_mask(directory / name)
        except (InvalidAnnotationError, UnreadableImageError) as error:
            errors.append(str(error))
    if 2 * len(errors) > len(names):
        advice = (
            f"It was read with {source.detail}" if labels else f"Class maps need a {LABELS_FILE} beside them"
        )
        raise UserError(f"Cannot read the masks in {directory}: {errors[0]}. {advice}.")
