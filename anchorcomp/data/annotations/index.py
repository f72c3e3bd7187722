"""Matches annotation sources to photos. Shapes are buffered in a scratch file rather than in memory."""

import os
import pickle
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import IO, Any

from anchorcomp.composition.types import Box
from anchorcomp.config.data import MAPS, MASKS, PANOPTIC
from anchorcomp.data.annotations import coco, maps
from anchorcomp.data.annotations.boxes import BoxTable
from anchorcomp.data.annotations.discovery import infer_split
from anchorcomp.data.annotations.regions import InvalidAnnotationError, SegmentMap
from anchorcomp.data.annotations.source import AnnotationSource
from anchorcomp.data.images import MAX_PIXELS
from anchorcomp.data.labels import PhotoIndex, split_file_name
from anchorcomp.data.listing import FileEntry, Listing, iter_image_files, normalize_name
from anchorcomp.data.tables import InvalidTableError, iter_json_items, read_json_list, translate_read_errors
from anchorcomp.utils.errors import require


@dataclass(slots=True)
class PhotoAnnotations:
    """The annotations of one photo. The first source that has the photo determines `kind`."""

    kind: str
    split: str = ""
    image_id: str = ""
    size: tuple[int, int] = (0, 0)  # as a JSON file states it
    shape_spans: "array[int]" = field(default_factory=lambda: array("q"))  # scratch offsets and sizes
    image_files: tuple[tuple[str, Any], ...] = ()  # each path with its labels or its class
    error_message: str = ""


class PhotoMatcher:
    """Finds the photo that an annotation names, by the same rules as for captions."""

    def __init__(self, root: Path, files: Sequence[str]) -> None:
        directories = {name[: name.rfind("/") + 1] for name in files}
        self._root = root
        self._index = PhotoIndex(Listing([FileEntry(name, 0, 0) for name in files], [], directories))

    def create_lookup(self, source: Path) -> Callable[[str], tuple[str, float]]:
        """Return a function from a name to (photo, match score). Photos near `source` take precedence.

        The photo is "" if none or several match.
        """
        is_nested = source.parent.is_relative_to(self._root) and source.parent != self._root
        source_directory = (
            normalize_name(f"{source.parent.relative_to(self._root).as_posix()}/") if is_nested else ""
        )

        def find_photo(name: str) -> tuple[str, float]:
            directory, stem, suffix = split_file_name(name.replace("\\", "/"))
            for scope in dict.fromkeys([source_directory, ""]):
                matches, score = self._index.find_directories(directory, stem, source_directory, scope)
                if len(matches) == 1:
                    return self._index.get_photos(matches[0], stem, suffix)[0], score
            return "", 0

        return find_photo


class AnnotationIndex:
    def __init__(self, matcher: PhotoMatcher, scratch: IO[bytes]) -> None:
        self.annotations: dict[str, PhotoAnnotations] = {}
        self.classes: dict[str, None] = {}  # in the sources' order
        self.source_counts: list[dict[str, Any]] = []
        self.has_stuff = False  # whether a JSON file has such a category
        self._matcher, self._scratch = matcher, scratch
        self._scratch_size = 0

    def add_source(self, source: AnnotationSource) -> None:
        add_source = self._add_image_source if source.kind in (MAPS, MASKS) else self._add_json_source
        with translate_read_errors(Path(source.path), "annotations"):
            try:
                counts = add_source(source)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"has no {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
                raise InvalidTableError(f"It is not in COCO's format: an entry {cause}") from error
        self.source_counts.append({"kind": source.kind, "path": source.path, **counts})

    def read_pickled_shapes(self, annotations: PhotoAnnotations) -> list[bytes]:
        self._scratch.flush()
        spans = batched(annotations.shape_spans, 2)
        return [os.pread(self._scratch.fileno(), size, offset) for offset, size in spans]

    def _register_photo(self, photo: str, kind: str, split: str) -> PhotoAnnotations | None:
        """Return the annotations of `photo`, or None if a source of another `kind` has it."""
        annotations = self.annotations.setdefault(photo, PhotoAnnotations(kind))
        if annotations.kind != kind:
            return None
        annotations.split = max(annotations.split, split)  # "val" wins over "train"
        return annotations

    def _add_image_source(self, source: AnnotationSource) -> dict[str, int]:
        directory = Path(source.path)
        labels = maps.read_labels(source) if source.kind == MAPS else {0: source.detail, 1: maps.OTHER}
        self.classes |= dict.fromkeys(labels.values())
        find_photo, names = self._matcher.create_lookup(directory), sorted(iter_image_files(directory))
        best_matches: dict[str, tuple[float, str]] = {}
        for name in names:
            photo, score = max(
                find_photo(name), find_photo(f"{directory.name}/{name}"), key=lambda pair: (pair[1], pair[0])
            )
            if photo and (photo not in best_matches or score > best_matches[photo][0]):
                best_matches[photo] = score, name
        for photo, (_, name) in best_matches.items():
            split = infer_split(f"{directory.name}/{Path(name).parent}")
            if annotations := self._register_photo(photo, source.kind, split):
                classes = labels if source.kind == MAPS else source.detail
                annotations.image_files += ((str(directory / name), classes),)
        return {"images": len(names), "with_a_photo": len(best_matches)}

    def _add_json_source(self, source: AnnotationSource) -> dict[str, int]:
        path = Path(source.path)
        categories = coco.read_categories(path)
        require(bool(categories), f"{path} lists no categories, so its shapes have no classes.")
        self.classes |= dict.fromkeys(category.name for category in categories.values())
        self.has_stuff |= any(category.layer == coco.STUFF for category in categories.values())
        find_photo = self._matcher.create_lookup(path)
        split = infer_split(path.name) or infer_split(path.parent.name)
        kind = PANOPTIC if source.kind == PANOPTIC else "shapes"  # COCO and LVIS files combine
        counts, annotations_by_id = Counter(images=0, with_a_photo=0), {}
        for image in read_json_list(path, "images"):
            photo = next(filter(None, (find_photo(name)[0] for name in coco.list_image_names(image))), "")
            counts.update(images=1, with_a_photo=int(bool(photo)))
            if photo and (annotations := self._register_photo(photo, kind, split)):
                annotations.image_id = str(image["id"])
                annotations.size = int(image["width"]), int(image["height"])
                annotations_by_id[image["id"]] = annotations
        for entry in iter_json_items(path, "annotations") if annotations_by_id else ():
            if not (annotations := annotations_by_id.get(entry["image_id"])):
                continue
            try:
                for shape in coco.iter_shapes(entry, categories):
                    size = self._scratch.write(pickle.dumps(tuple(shape)))
                    annotations.shape_spans.extend((self._scratch_size, size))
                    self._scratch_size += size
            except InvalidAnnotationError as error:
                annotations.error_message = str(error)
            if source.kind == PANOPTIC:
                annotations.image_files += ((str(Path(source.detail, entry["file_name"])), None),)
        return counts


def read_segment_map(annotations: PhotoAnnotations, pickled_shapes: Sequence[bytes]) -> SegmentMap:
    """Decode one photo's `annotations`, with the result of `AnnotationIndex.read_pickled_shapes`."""
    if annotations.error_message:
        raise InvalidAnnotationError(annotations.error_message)
    if annotations.kind == MASKS:
        return maps.read_masks([(Path(path), name) for path, name in annotations.image_files])
    if annotations.kind == MAPS:
        return maps.read_map(Path(annotations.image_files[0][0]), annotations.image_files[0][1])
    shapes = [coco.Shape(*pickle.loads(content)) for content in pickled_shapes]
    if annotations.image_files:
        return coco.read_panoptic(Path(annotations.image_files[0][0]), shapes)
    width, height = annotations.size
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise InvalidAnnotationError(f"its size is given as {width}x{height}")
    return coco.rasterize_shapes(shapes, width, height)


def match_subjects(
    table: BoxTable, find_photo: Callable[[str], tuple[str, float]]
) -> tuple[dict[str, Box], list[str]]:
    """Return the largest box of each photo in `table`, and the names that match no photo."""
    boxes: dict[str, Box] = {}
    unmatched = []
    for row in table.rows:
        if not (photo := find_photo(row.name)[0]):
            unmatched.append(row.name)
        elif row.box:
            boxes[photo] = max(boxes.get(photo, row.box), row.box, key=lambda box: box.width * box.height)
    return boxes, unmatched
