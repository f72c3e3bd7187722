"""`<out>/annotations`: the selected photos with their layouts and subjects, in four files."""

import csv
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from anchorcomp.composition.types import Box, Layout
from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import Settings
from anchorcomp.data.anchor_table import Photo, iter_photos
from anchorcomp.data.cells import escape_cell, unescape_cell
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import read_json

VERSION = 1
ANNOTATIONS_DIRECTORY = "annotations"
METADATA_FILE = "record.json"
PHOTOS_FILE = "photos.csv"
LAYOUTS_FILE = "layouts.bin"
EXCLUDED_FILE = "left_out.csv"
_BOX_COLUMNS = ("subject_x", "subject_y", "subject_width", "subject_height")


@dataclass(frozen=True, slots=True)
class StoreEntry:
    """A row of photos.csv."""

    file: str
    split: str
    caption: str
    image_id: str = ""  # in a COCO-style file
    subject: Box | None = None
    region_count: int = 0
    offset: int = 0  # of its layout in layouts.bin
    length: int = 0


class Annotations:
    """Reads the store. Coordinates are those of `read_trimmed_image`, and layouts load on demand."""

    def __init__(self, settings: Settings) -> None:
        self._directory = settings.output_directory / ANNOTATIONS_DIRECTORY
        self._has_store = get_condition(settings.condition).needs_annotations
        self.metadata = read_annotation_metadata(settings.output_directory) if self._has_store else {}
        self.classes: list[str] = self.metadata.get("classes", [])  # present in the selected photos
        self.things_only: bool = self.metadata.get("things_only", False)  # then unlabelled means background

    @cached_property
    def entries(self) -> dict[str, StoreEntry]:
        return {entry.file: entry for entry in _read_entries(self._directory)} if self._has_store else {}

    def read_layout(self, photo: Photo) -> Layout | None:
        """Return the layout of `photo`, if it has one, with the largest region first."""
        entry = self.entries.get(photo.file)
        if not entry or not entry.length:
            return None
        with (path := self._directory / LAYOUTS_FILE).open("rb") as file:
            file.seek(entry.offset)
            try:
                return _unpack_layout(file.read(entry.length))
            except zlib.error as error:
                raise UserError(f"{path} is damaged ({error}). Run `anchorcomp extract` again.") from error

    def get_subject(self, photo: Photo) -> Box | None:
        entry = self.entries.get(photo.file)
        return entry.subject if entry else None


def read_experiment_photos(settings: Settings) -> list[Photo]:
    """Return the photos that passed the annotation filters, sorted, with their final split and caption."""
    return sorted(iter_experiment_photos(settings), key=lambda photo: photo.file)


def iter_experiment_photos(settings: Settings) -> Iterator[Photo]:
    """Return an iterator over the photos of `read_experiment_photos`, in the order of anchors.csv."""
    photos = iter_photos(settings.output_directory)
    if not get_condition(settings.condition).needs_annotations:
        return photos
    entries = Annotations(settings).entries
    return (
        replace(photo, split=entry.split, caption=entry.caption)
        for photo in photos
        if (entry := entries.get(photo.file))
    )


def read_annotation_metadata(output_directory: Path) -> dict[str, Any]:
    path = output_directory / ANNOTATIONS_DIRECTORY / METADATA_FILE
    require(path.is_file(), f"{path} is missing. Run `anchorcomp extract out={output_directory}` first.")
    return read_json(path, version=VERSION)


def pack_layout(layout: Layout) -> bytes:
    """Return zlib-compressed height, width, region ids, and the regions' classes, one per line."""
    shape = np.array(layout.regions.shape, "<u2").tobytes()
    return zlib.compress(shape + layout.regions.tobytes() + "\n".join(layout.classes).encode(), 3)


def _unpack_layout(packed: bytes) -> Layout:
    content = bytearray(zlib.decompress(packed))
    height, width = np.frombuffer(content, "<u2", 2).tolist()
    regions = np.frombuffer(content, np.uint8, height * width, 4).reshape(height, width)
    return Layout(regions, tuple(content[4 + height * width :].decode().split("\n")))


def write_entries(directory: Path, entries: Iterable[StoreEntry]) -> None:
    with (directory / PHOTOS_FILE).open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["file", "image_id", "split", "caption", *_BOX_COLUMNS, "regions", "offset", "length", "version"]
        )
        for entry in entries:
            text = map(escape_cell, (entry.file, entry.image_id, entry.split, entry.caption))
            box: Sequence[str] = (
                [f"{value:.5f}" for value in astuple(entry.subject)] if entry.subject else [""] * 4
            )
            writer.writerow([*text, *box, entry.region_count, entry.offset, entry.length, VERSION])


def _read_entries(directory: Path) -> Iterator[StoreEntry]:
    with (directory / PHOTOS_FILE).open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, restval="")
        try:
            for row in rows:
                name, split, caption, image = (
                    unescape_cell(row[key]) for key in ("file", "split", "caption", "image_id")
                )
                box = Box(*(float(row[key]) for key in _BOX_COLUMNS)) if row[_BOX_COLUMNS[0]] else None
                layout_fields = (int(row[key]) for key in ("regions", "offset", "length"))
                yield StoreEntry(name, split, caption, image, box, *layout_fields)
        except (KeyError, ValueError, csv.Error) as error:
            raise UserError(
                f"{directory / PHOTOS_FILE}, line {rows.line_num}, is not in version {VERSION} of its format "
                f"({error}). Delete the file and run `anchorcomp extract` again."
            ) from error
