"""Checks annotation sources against the photos, and computes their digests, while planning."""

from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from anchorcomp.config.data import MAPS, MASKS, PANOPTIC
from anchorcomp.config.settings import Settings
from anchorcomp.data.annotations.boxes import read_subjects
from anchorcomp.data.annotations.coco import list_image_names
from anchorcomp.data.annotations.discovery import AnnotationSources
from anchorcomp.data.annotations.source import AnnotationSource
from anchorcomp.data.labels import split_file_name
from anchorcomp.data.listing import PHOTO_SUFFIXES, get_size_and_time, iter_image_files, walk_directory
from anchorcomp.data.tables import iter_json_items, translate_read_errors
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.fingerprint import compute_file_sha
from anchorcomp.utils.io import compute_digest

_MAX_SCANNED_JSON_BYTES, _HEADER_BYTES = 32 << 20, 64 << 10
MAX_HASHED_BYTES, MAX_HASHED_FILES = 64 << 20, 2000


def check_annotation_names(settings: Settings, sources: AnnotationSources) -> None:
    """Raise UserError if `sources` name none of the photos. Only stems are compared, until one matches."""
    files = walk_directory(settings.photo_directory, settings.output_directory, *sources.masks)
    stems = {stem for _, _, stem, suffix in files if suffix in PHOTO_SUFFIXES}
    if sources.table:
        names = [row.name for row in read_subjects(Path(sources.table)).rows if row.box]
        require(bool(names), f"subject.table={sources.table} holds no boxes.")
        _require_matching_name(names, stems, f"subject.table={sources.table}", settings)
    elif all(map(_can_list_names_quickly, sources.layouts)):
        by_size = sorted(sources.layouts, key=lambda source: Path(source.path).stat().st_size)
        paths = " or ".join(source.path for source in sources.layouts)
        try:
            _require_matching_name(
                (name for source in by_size for name in _iter_names(source)), stems, paths, settings
            )
        except (KeyError, TypeError, AttributeError):  # the stage reports the malformed entry
            return


def _require_matching_name(
    names: Iterable[str], stems: Set[str], description: str, settings: Settings
) -> None:
    example = ""
    for name in names:
        if split_file_name(name.replace("\\", "/"))[1] in stems:
            return
        example = example or f" It names others, such as {name}."
    raise UserError(
        f"No photo in data={settings.photo_directory} is annotated in {description}.{example} "
        "Give the photos and the annotations that belong together."
    )


def _can_list_names_quickly(source: AnnotationSource) -> bool:
    """Return False for a large JSON file whose `images` come after its annotations."""
    path = Path(source.path)
    if source.kind in (MAPS, MASKS) or path.stat().st_size <= _MAX_SCANNED_JSON_BYTES:
        return True
    with path.open("rb") as file:
        return b'"images"' in file.read(_HEADER_BYTES)


def _iter_names(source: AnnotationSource) -> Iterator[str]:
    path = Path(source.path)
    if source.kind in (MAPS, MASKS):
        yield from iter_image_files(path)
        return
    with translate_read_errors(path, "annotations"):
        for image in iter_json_items(path, "images"):
            yield from list_image_names(image)


def compute_source_digests(sources: AnnotationSources) -> tuple[str, str]:
    """Return a digest of the content of `sources`, and one of the unhashed files' modification times.

    The first files are hashed, and the rest identified by name and size. The second digest only reruns the
    stage, so copying a dataset does not invalidate training unless the stage then stores different content.
    """
    descriptions, time_sum, hashed_bytes = [], 0, 0
    for index, (name, path) in enumerate(_iter_source_files(sources)):
        size, time = get_size_and_time(path)
        is_hashed = size and index < MAX_HASHED_FILES and hashed_bytes + size <= MAX_HASHED_BYTES
        descriptions.append(f"{name} {size} {_compute_sha_if_readable(path) if is_hashed else ''}")
        time_sum, hashed_bytes = (
            time_sum + (0 if is_hashed else time),
            hashed_bytes + (size if is_hashed else 0),
        )
    kinds = [(source.kind, source.detail if source.kind == MASKS else "") for source in sources.layouts]
    return compute_digest(kinds, descriptions), compute_digest(time_sum)


def _compute_sha_if_readable(path: Path) -> str:
    try:
        return compute_file_sha(path)
    except OSError:  # the stage reports it
        return ""


def _iter_source_files(sources: AnnotationSources) -> Iterator[tuple[str, Path]]:
    """Yield each file of `sources` with a name that does not depend on the dataset's location."""
    if sources.table:
        yield "subjects", Path(sources.table)
    for source in sources.layouts:
        path = Path(source.path)
        if source.kind == MAPS:
            yield "labels", Path(source.detail)
        if source.kind not in (MAPS, MASKS):
            yield path.name, path
        if source.kind in (MAPS, MASKS, PANOPTIC):
            directory = Path(source.detail) if source.kind == PANOPTIC else path
            yield from (
                (f"{directory.name}/{name}", directory / name) for name in sorted(iter_image_files(directory))
            )
