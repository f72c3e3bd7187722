"""Builds the annotation store: applies the filters in order and assigns each photo's split and caption."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import cv2
import numpy as np
from joblib import Parallel, delayed, parallel_config

from anchorcomp.composition.types import Box
from anchorcomp.conditions import get_condition
from anchorcomp.config.data import MAPS, NONE
from anchorcomp.config.settings import Settings
from anchorcomp.data.anchor_table import iter_photos
from anchorcomp.data.annotations import store
from anchorcomp.data.annotations.boxes import read_subjects
from anchorcomp.data.annotations.discovery import AnnotationSources, infer_split
from anchorcomp.data.annotations.index import (
    AnnotationIndex,
    PhotoAnnotations,
    PhotoMatcher,
    match_subjects,
    read_segment_map,
)
from anchorcomp.data.annotations.regions import AnnotationFrame, InvalidAnnotationError
from anchorcomp.data.cells import escape_cell, replace_surrogates
from anchorcomp.data.images import FULL_WINDOW, UnreadableImageError
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.progress import Progress

# In the order applied. A photo is excluded by the first that it fails.
ANNOTATED, USABLE, LABELLED = LAYOUT_FILTERS = (
    "is named by an annotation",
    "has a readable annotation with its aspect ratio",
    "has a labelled region",
)
_MAX_CAPTION_CLASSES = 5
_MAX_EXAMPLES = 5  # of each problem, in the metadata
_MAX_UNLABELLED_FRACTION = 0.5  # of class maps that include stuff
_PHOTOS_PER_WORKER = 500
_CHUNK_SIZE = 32


class _PhotoRow(NamedTuple):
    """The columns of anchors.csv that this module needs."""

    file: str
    sha: str
    size: tuple[int, int]
    split: str
    caption: str
    has_default_caption: bool  # the caption is only the category's name


class _DecodeJob(NamedTuple):
    path: Path
    size: tuple[int, int]
    annotations: PhotoAnnotations | None
    pickled_shapes: list[bytes]
    box: Box | None


class _DecodeResult(NamedTuple):
    failed_filter: str = ""
    reason: str = ""
    packed_layout: bytes = b""
    classes: tuple[str, ...] = ()  # of the regions, largest first
    subject: Box | None = None
    unlabelled_fraction: float = 0
    empty_shape_count: int = 0


class _Exclusion(NamedTuple):
    file: str
    filter: str
    reason: str


@dataclass
class _BuildResult:
    entries: list[store.StoreEntry] = field(default_factory=list)
    exclusions: list[_Exclusion] = field(default_factory=list)
    photos_by_class: Counter[str] = field(default_factory=Counter)
    empty_shapes_by_file: dict[str, int] = field(default_factory=dict)
    class_caption_count: int = 0  # photos whose caption is made of class names
    unlabelled_fraction_sum: float = 0


def build_annotation_store(
    settings: Settings,
    sources: AnnotationSources,
    detected_subjects: Mapping[str, Box],
    directory: Path,
    cpus: int,
    progress: Progress,
) -> dict[str, Any]:
    """Write the store into the new `directory`, except for its metadata, which is returned.

    `detected_subjects` is keyed by the photo's SHA.
    """
    photos = [
        _PhotoRow(
            photo.file,
            photo.sha,
            (photo.width, photo.height),
            photo.split,
            photo.caption,
            has_default_caption=photo.caption == photo.category.replace("_", " "),
        )
        for photo in iter_photos(settings.output_directory)
    ]
    uses_layout = get_condition(settings.condition).uses_layout
    matcher = PhotoMatcher(settings.photo_directory, [photo.file for photo in photos])
    boxes, is_in_pixels, unmatched_names = _read_subject_table(sources.table, matcher, len(photos))
    with TemporaryFile(dir=directory) as scratch:
        index = AnnotationIndex(matcher, scratch)
        for source in sources.layouts:
            progress.log(f"reading {source.path}")
            index.add_source(source)
        jobs = _iter_jobs(settings.photo_directory, photos, index, boxes)
        worker_count = max(1, min(cpus, len(index.annotations) // _PHOTOS_PER_WORKER))
        decoded = _decode_in_parallel(jobs, is_in_pixels, worker_count)
        result = _write_layouts(
            settings, photos, index.annotations, decoded, detected_subjects, directory, progress
        )
    _require_usable_photos(settings, sources, result)
    splits = {file: annotations.split for file, annotations in index.annotations.items()}
    if not uses_layout and sources.files:  # a COCO root
        splits = {photo.file: infer_split(str(Path(photo.file).parent)) for photo in photos}
    entries, split_rule = _assign_splits(result.entries, splits, {photo.file: photo.sha for photo in photos})
    store.write_entries(directory, entries)
    _write_exclusions(directory / store.EXCLUDED_FILE, result.exclusions)
    classes = [name for name in index.classes if result.photos_by_class[name]]
    return {
        "condition": settings.condition,
        "sources": index.source_counts,
        "mask_folders": sources.masks,
        "filters": _count_by_filter(len(photos), result.exclusions, LAYOUT_FILTERS if uses_layout else ()),
        "examples": [row for row in result.exclusions if row.filter == USABLE][:_MAX_EXAMPLES],
        "split": {"rule": split_rule, "train": 0, "val": 0, **Counter(entry.split for entry in entries)},
        "captions_from_classes": result.class_caption_count,
        "subjects": sum(entry.subject is not None for entry in entries),
        "boxes_outside": sum(entry.file in boxes and not entry.subject for entry in entries),
        "unmatched_rows": {"count": len(unmatched_names), "examples": unmatched_names[:_MAX_EXAMPLES]},
        "dropped_shapes": {
            "count": sum(result.empty_shapes_by_file.values()),
            "examples": list(result.empty_shapes_by_file)[:_MAX_EXAMPLES],
        },
        "photos_by_regions": dict(sorted(Counter(entry.region_count for entry in entries).items())),
        "classes": classes,
        "things_only": not index.has_stuff and _has_unlabelled_background(sources, result),
        "photos_by_class": {name: result.photos_by_class[name] for name in classes},
    }


def _read_subject_table(
    path: str, matcher: PhotoMatcher, photo_count: int
) -> tuple[dict[str, Box], bool, list[str]]:
    """Return each photo's box, whether the boxes are in pixels, and the names that match no photo."""
    if not path:
        return {}, False, []
    table = read_subjects(Path(path))
    boxes, unmatched_names = match_subjects(table, matcher.create_lookup(Path(path)))
    example = f" Its first row names {unmatched_names[0]}." if unmatched_names else ""
    require(bool(boxes), f"{path} has a box for none of the {photo_count:,} photos.{example}")
    return boxes, table.is_in_pixels, unmatched_names


def _iter_jobs(
    root: Path, photos: Iterable[_PhotoRow], index: AnnotationIndex, boxes: Mapping[str, Box]
) -> Iterator[_DecodeJob]:
    for photo in photos:
        annotations = index.annotations.get(photo.file)
        pickled_shapes = index.read_pickled_shapes(annotations) if annotations else []
        yield _DecodeJob(root / photo.file, photo.size, annotations, pickled_shapes, boxes.get(photo.file))


def _decode_in_parallel(
    jobs: Iterable[_DecodeJob], is_in_pixels: bool, worker_count: int
) -> Iterator[_DecodeResult]:
    with parallel_config("loky", inner_max_num_threads=1):
        parallel = Parallel(worker_count, return_as="generator", batch_size=1)
        calls = (delayed(_decode_chunk)(chunk, is_in_pixels) for chunk in batched(jobs, _CHUNK_SIZE))
        for results in parallel(calls):
            yield from results


def _decode_chunk(jobs: Sequence[_DecodeJob], is_in_pixels: bool) -> list[_DecodeResult]:
    cv2.setNumThreads(1)
    return [_decode_annotations(job, is_in_pixels) for job in jobs]


def _decode_annotations(job: _DecodeJob, is_in_pixels: bool) -> _DecodeResult:
    """Return the layout and subject of one photo, or the filter that it fails."""
    if not job.annotations and not job.box:
        return _DecodeResult(ANNOTATED, "none names it, or its name matches photos in several directories")
    try:
        segment_map = read_segment_map(job.annotations, job.pickled_shapes) if job.annotations else None
        if segment_map and not job.box and segment_map.segment_ids.shape[::-1] == job.size:
            frame = AnnotationFrame(job.size, FULL_WINDOW, None)  # the photo need not be opened
        else:
            frame = AnnotationFrame.from_photo(job.path, job.size)
        subject = job.box and frame.transform_box(job.box, is_in_pixels=is_in_pixels)
        layout = frame.transform_layout(segment_map) if segment_map else None
    except InvalidAnnotationError as error:
        return _DecodeResult(USABLE, str(error))
    except UnreadableImageError as error:  # without its directory, since the reason appears in shared files
        return _DecodeResult(USABLE, f"{error.path.name} cannot be read: {error.reason}")
    result = _DecodeResult(
        subject=subject, empty_shape_count=segment_map.empty_shape_count if segment_map else 0
    )
    if not layout or not layout.classes:
        return result._replace(failed_filter=LABELLED, reason="all of it is unlabelled")
    return result._replace(
        packed_layout=store.pack_layout(layout),
        classes=layout.classes,
        unlabelled_fraction=1 - int(np.count_nonzero(layout.regions)) / layout.regions.size,
    )


def _write_layouts(
    settings: Settings,
    photos: Sequence[_PhotoRow],
    annotations: Mapping[str, PhotoAnnotations],
    decode_results: Iterable[_DecodeResult],
    detected_subjects: Mapping[str, Box],
    directory: Path,
    progress: Progress,
) -> _BuildResult:
    """Write layouts.bin, and return the entry or the exclusion of each of `photos`."""
    result, uses_layout = _BuildResult(), get_condition(settings.condition).uses_layout
    captions_by_sha = {
        photo.sha: photo.caption for photo in photos if photo.caption and not photo.has_default_caption
    }
    with (directory / store.LAYOUTS_FILE).open("wb") as file:
        for done_count, (photo, decoded) in enumerate(zip(photos, decode_results, strict=True), 1):
            progress("photos", done_count, len(photos))
            if decoded.empty_shape_count:
                result.empty_shapes_by_file[photo.file] = decoded.empty_shape_count
            if uses_layout and decoded.failed_filter:
                result.exclusions.append(_Exclusion(photo.file, decoded.failed_filter, decoded.reason))
                continue
            image_id = annotations[photo.file].image_id if photo.file in annotations else ""
            caption = photo.caption
            if photo.has_default_caption or not caption:
                # In a COCO root, the directory's name does not describe the image.
                caption = captions_by_sha.get(photo.sha, "" if image_id else caption)
            if uses_layout and not caption and settings.extract.captions != NONE:
                largest_classes = islice(dict.fromkeys(decoded.classes), _MAX_CAPTION_CLASSES)
                caption = ", ".join(largest_classes).replace("_", " ")
                result.class_caption_count += 1
            subject = decoded.subject or detected_subjects.get(photo.sha)
            layout_fields = (len(decoded.classes), file.tell(), len(decoded.packed_layout))
            result.entries.append(
                store.StoreEntry(photo.file, photo.split, caption, image_id, subject, *layout_fields)
            )
            result.photos_by_class.update(set(decoded.classes))
            result.unlabelled_fraction_sum += decoded.unlabelled_fraction
            file.write(decoded.packed_layout)
    return result


def _write_exclusions(path: Path, exclusions: Iterable[_Exclusion]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*_Exclusion._fields, "version"])
        for row in exclusions:
            writer.writerow([*(escape_cell(replace_surrogates(cell)) for cell in row), store.VERSION])


def _require_usable_photos(settings: Settings, sources: AnnotationSources, result: _BuildResult) -> None:
    root = settings.photo_directory
    if not result.entries:
        example = max(result.exclusions, key=lambda row: LAYOUT_FILTERS.index(row.filter))
        paths = ", ".join(source.path for source in sources.layouts)
        raise UserError(
            f"No photo in {root} has a usable annotation in {paths}. "
            f"For example, {example.file}: {example.reason}."
        )
    if not get_condition(settings.condition).uses_layout and not any(
        entry.subject for entry in result.entries
    ):
        raise UserError(
            f"Every box in {sources.table} lies outside its photo. Give fractions or pixels of the photo."
            if sources.table
            else f"{settings.subject.detector} found no subject in any photo of {root}. It detects only the "
            "classes that it was trained on. Give boxes with subject.table=FILE."
        )


def _assign_splits(
    entries: list[store.StoreEntry], splits: Mapping[str, str], shas: Mapping[str, str]
) -> tuple[list[store.StoreEntry], str]:
    """Return `entries` with the annotations' `splits`, unless one would be empty, and the rule applied.

    Exact duplicates, by `shas`, stay in one split.
    """
    held_out = {shas[file] for file, split in splits.items() if split == "val"}
    official = [replace(entry, split="val" if shas[entry.file] in held_out else "train") for entry in entries]
    if {entry.split for entry in official} == {"train", "val"}:
        return official, "defined by the dataset"
    if not any(entry.split == "train" for entry in entries):
        entries = [replace(entry, split="train") for entry in entries]
    return entries, "by a hash of each photo's content"


def _count_by_filter(
    photo_count: int, exclusions: Iterable[_Exclusion], filters: Sequence[str]
) -> list[dict[str, Any]]:
    """Return how many photos each of `filters` excluded and kept, in order."""
    excluded_counts = Counter(row.filter for row in exclusions)
    rows = [{"filter": "was kept by extraction", "left_out": 0, "kept": photo_count}]
    for name in filters:
        photo_count -= excluded_counts[name]
        rows.append({"filter": name, "left_out": excluded_counts[name], "kept": photo_count})
    return rows


def _has_unlabelled_background(sources: AnnotationSources, result: _BuildResult) -> bool:
    """Return whether pixels are unlabelled. Class maps do not mark stuff, so most of theirs must be."""
    has_maps = any(source.kind == MAPS for source in sources.layouts)
    return result.unlabelled_fraction_sum / len(result.entries) > (
        _MAX_UNLABELLED_FRACTION if has_maps else 0
    )
