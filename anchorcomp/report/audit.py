"""Writes `audit.html` and `annotations.html`, which show the result of extraction before any training."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

import cv2
import numpy as np

from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import Settings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.annotations.legend import Colour, assign_class_colours, format_hex_colour
from anchorcomp.data.annotations.store import Annotations, read_experiment_photos
from anchorcomp.data.cells import replace_surrogates
from anchorcomp.data.images import FULL_WINDOW, UnreadableImageError, read_trimmed_image
from anchorcomp.data.listing import describe_ignored_files
from anchorcomp.data.merge import ExtractionSummary, list_confidence_thresholds
from anchorcomp.detectors.saliency import resize_image
from anchorcomp.utils.pages import encode_image_uri, write_page
from anchorcomp.utils.rendering import HORIZON_COLOUR, draw_skyline

AUDIT_PAGE, ANNOTATIONS_PAGE = "audit.html", "annotations.html"
_MAX_ANNOTATED_PHOTOS, _MAX_CLASSES_PER_PHOTO = 24, 6
_THUMBNAIL_SIDE = 400
_MIN_GALLERY_CONFIDENCE = 0.5  # for "Most confident", unless a recipe requires more
_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w./])/(?:[^/:'\"]+/)+")  # inside a message


def write_audit(
    settings: Settings,
    summary: ExtractionSummary,
    tables: Sequence[str],
    other_files: Mapping[str, int],
    *,
    clip: bool,
) -> Path:
    """Write the audit page. `other_files` counts unread files by suffix; `clip` is whether CLIP was used."""
    thresholds = list_confidence_thresholds(settings)
    min_confidence = max([_MIN_GALLERY_CONFIDENCE, *thresholds])
    confident = [photo for photo in summary.most_confident if photo.anchor.horizon_conf >= min_confidence]
    galleries = {
        "Most confident": confident,
        "Least confident": [photo for photo in summary.least_confident if photo not in confident],
        "No horizon found": summary.without_horizon,
    }
    path = settings.output_directory / AUDIT_PAGE
    write_page(
        path,
        "anchorcomp.report",
        AUDIT_PAGE,
        directory=replace_surrogates(settings.photo_directory.name),
        extract=settings.extract,
        condition=get_condition(settings.condition),
        summary=summary,
        warnings=summary.list_warnings(settings),
        thresholds=thresholds,
        tables=tables,
        other_files=describe_ignored_files(other_files),
        clip=clip,
        shorten_path=_shorten_path,
        galleries={
            title: [(photo, _render_skyline(settings.photo_directory, photo)) for photo in photos]
            for title, photos in galleries.items()
            if photos
        },
    )
    return path


def write_annotations(settings: Settings) -> Path:
    """Write the page of annotation sources and filters, with examples of the layouts and subjects."""
    annotations = Annotations(settings)
    colours = {name: colour for colour, name in assign_class_colours(annotations.classes).items()}
    photos = sorted(read_experiment_photos(settings), key=lambda photo: photo.sha)[:_MAX_ANNOTATED_PHOTOS]
    path = settings.output_directory / ANNOTATIONS_PAGE
    write_page(
        path,
        "anchorcomp.report",
        ANNOTATIONS_PAGE,
        record=annotations.metadata,
        condition=get_condition(settings.condition),
        shorten_path=_shorten_path,
        remove_directories=lambda message: _ABSOLUTE_DIRECTORY.sub("", message),
        colours={name: format_hex_colour(colour) for name, colour in colours.items()},
        gallery=[
            (photo, *_render_annotations(settings.photo_directory, photo, annotations, colours))
            for photo in photos
        ],
    )
    return path


def _shorten_path(path: str) -> str:
    """Reduce an absolute POSIX or Windows `path` to its last component, because users share these pages."""
    parsed = PureWindowsPath(path)
    return replace_surrogates(parsed.name if parsed.root else path)


def _render_annotations(
    root: Path, photo: Photo, annotations: Annotations, colours: Mapping[str, Colour]
) -> tuple[str, list[str]]:
    """Return a data URI of `photo` with its layout and subject overlaid, and its largest classes."""
    if (rgb := _read_thumbnail(root, photo)) is None:
        return "", []
    height, width = rgb.shape[:2]
    layout, subject = annotations.read_layout(photo), annotations.get_subject(photo)
    if layout:
        resized = layout.crop(FULL_WINDOW, width, height)
        regions, tint = resized.regions, resized.paint_classes(colours)
        rgb = np.where(regions[..., None] > 0, rgb // 2 + tint // 2, rgb)
        rgb[cv2.morphologyEx(regions, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 0] = 255
    if subject:
        left, top, right, bottom = np.multiply(subject.edges, (width, height) * 2).astype(int).tolist()
        cv2.rectangle(rgb, (left, top), (right, bottom), HORIZON_COLOUR, 3)
    return encode_image_uri(rgb), list(dict.fromkeys(layout.classes if layout else ()))[
        :_MAX_CLASSES_PER_PHOTO
    ]


def _render_skyline(root: Path, photo: Photo) -> str:
    """Return a data URI of `photo` with its skyline and horizon overlaid."""
    if (rgb := _read_thumbnail(root, photo)) is None:
        return ""
    horizon_y = photo.anchor.horizon_y if photo.anchor.horizon_conf else None
    return encode_image_uri(draw_skyline(rgb, photo.skyline, horizon_y))


def _read_thumbnail(root: Path, photo: Photo) -> np.ndarray | None:
    try:
        rgb = read_trimmed_image(root / photo.file, _THUMBNAIL_SIDE)
    except UnreadableImageError:  # removed since it was measured
        return None
    scale = _THUMBNAIL_SIDE / max(photo.width, photo.height)
    return resize_image(rgb, max(round(photo.width * scale), 1), max(round(photo.height * scale), 1))
