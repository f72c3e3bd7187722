"""Finds annotation sources from file names and sampled bytes, fast enough to run while planning."""

__lazy_modules__ = ["anchorcomp.data.annotations.maps"]

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from anchorcomp.conditions import get_condition
from anchorcomp.config.data import ANNOTATION_KINDS, COCO, LVIS, MAPS, MASKS, PANOPTIC
from anchorcomp.config.settings import Settings
from anchorcomp.data.annotations.maps import check_mask_directory
from anchorcomp.data.annotations.source import (
    LABELS_FILE,
    SCENE_MASKS,
    SCENE_SUBJECTS,
    AnnotationSource,
)
from anchorcomp.data.listing import PHOTO_SUFFIXES, has_caption_table_name, iter_image_files, walk_directory
from anchorcomp.data.tables import translate_read_errors
from anchorcomp.utils.errors import UserError, require

_SPLITS_BY_NAME = {"train": "train", "training": "train"} | dict.fromkeys(
    ["val", "valid", "validation", "minival"], "val"
)
_MASK_DIRECTORY_PATTERN = re.compile(
    r"(?<![a-z])((pixel|stuffthing)?map|mask|annotation|label|segmentation|panoptic)s?(?![a-z])",
    re.IGNORECASE,
)
_SAMPLE_COUNT, _SAMPLE_BYTES = 16, 1 << 16
_MAX_JSON_FILES = 64  # per directory; more than that are sidecars of single photos
_SUPPORTED_FORMATS = (
    "COCO instances, stuff or panoptic JSON, LVIS JSON, a directory of PNG class maps with a "
    f"{LABELS_FILE}, or a directory of black and white masks"
)


@dataclass(frozen=True)
class AnnotationSources:
    layouts: list[AnnotationSource] = field(default_factory=list)
    table: str = ""  # of subjects
    # Everything discovered, selected or not. Extraction reads none of it as photos or captions.
    masks: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


def find_sources(settings: Settings) -> AnnotationSources:
    """Return the annotation sources of `settings`. A missing or unrecognized one raises UserError."""
    if settings.scenes.count:
        return _get_scene_sources(settings)
    root, layout = settings.photo_directory, settings.layout
    discovered, masks = _discover_sources(root, settings)
    named = [source for name in layout.annotations for source in _resolve_named_sources(Path(name), settings)]
    masks += [
        Path(source.detail if source.kind == PANOPTIC else source.path)
        for source in named
        if source.kind not in (COCO, LVIS)
    ]
    selected, uses_layout = [], get_condition(settings.condition).uses_layout
    if uses_layout:
        selected = list(dict.fromkeys(named)) or _select_sources(discovered, layout.source, f"data={root}")
        require(
            bool(selected),
            f"condition={settings.condition} needs annotations, and data={root} holds none. Name them with "
            f"layout.annotations=: {_SUPPORTED_FORMATS}.",
        )
    table = "" if uses_layout else settings.subject.table
    require(not table or Path(table).is_file(), f"subject.table={table} is not a file.")
    files = [source.path for source in [*discovered, *named] if source.kind in (COCO, PANOPTIC, LVIS)]
    return AnnotationSources(selected, table, sorted(set(map(str, masks))), files)


def infer_split(name: str) -> str:
    """Return the split that the last matching token of `name` gives, as in instances_val2017.json, or ""."""
    tokens = re.findall(r"[a-z]+", name.lower())
    return next((_SPLITS_BY_NAME[token] for token in reversed(tokens) if token in _SPLITS_BY_NAME), "")


def _get_scene_sources(settings: Settings) -> AnnotationSources:
    values = {"layout.annotations": settings.layout.annotations, "subject.table": settings.subject.table}
    for key, value in values.items():
        require(
            not value,
            f"{key} applies to photos, but this experiment renders scenes, which include annotations. "
            f"Name the photos with data=DIR, or clear it with {key}=.",
        )
    require(
        settings.scenes.objects,
        f"condition={settings.condition} needs scenes that have masks and a subject. "
        "Add scenes.objects=true, or name photos with data=DIR.",
    )
    masks = settings.photo_directory / SCENE_MASKS
    table = (
        ""
        if get_condition(settings.condition).uses_layout
        else str(settings.photo_directory / SCENE_SUBJECTS)
    )
    return AnnotationSources([AnnotationSource(MAPS, str(masks), str(masks / LABELS_FILE))], table)


def _resolve_named_sources(path: Path, settings: Settings) -> list[AnnotationSource]:
    key = f"layout.annotations={path}"
    require(path.exists(), f"{key} does not exist.")
    if not path.is_dir():
        source = _detect_json_source(path, named=True)
        if not source:
            raise UserError(f"{key} holds no layouts in a supported format. Name {_SUPPORTED_FORMATS}.")
        return _select_sources([source], "auto", key)
    if selected := _select_sources(_discover_sources(path, settings)[0], settings.layout.source, key):
        return selected
    require(
        not settings.photo_directory.resolve().is_relative_to(path.resolve()),
        f"{key} holds the photos and no separate annotations. Keep masks in a separate directory.",
    )
    require(any(iter_image_files(path)), f"{key} holds no annotations. Name {_SUPPORTED_FORMATS}.")
    return _select_sources([_create_mask_source(path, settings.layout.source)], "auto", key)


def _select_sources(
    sources: Sequence[AnnotationSource], requested_kind: str, key: str
) -> list[AnnotationSource]:
    """Return the `sources` of one kind, after checking them.

    `auto` prefers COCO-Stuff JSON, then maps, panoptic, COCO instances alone, LVIS, and masks.
    """
    kinds = {source.kind for source in sources}
    if not kinds:
        return []
    has_stuff = any(source.kind == COCO and "stuff" in Path(source.path).name.lower() for source in sources)
    order = ANNOTATION_KINDS if has_stuff else (MAPS, PANOPTIC, COCO, LVIS, MASKS)
    kind = min(kinds, key=order.index) if requested_kind == "auto" else requested_kind
    require(
        kind in kinds, f"layout.source={requested_kind}, but {key} holds only: {', '.join(sorted(kinds))}."
    )
    selected = [source for source in sources if source.kind == kind]
    for source in selected:
        _check_source(source)
    return selected


def _check_source(source: AnnotationSource) -> None:
    path = Path(source.path)
    if source.kind == PANOPTIC:
        require(Path(source.detail).is_dir(), f"{path} needs its PNGs in {source.detail}. Unzip them there.")
    elif source.kind in (MAPS, MASKS):
        check_mask_directory(source)
    if source.kind in (COCO, PANOPTIC, LVIS):
        require(
            _read_sample(path).rstrip().endswith(b"}"), f"{path} is truncated. Download or copy it again."
        )


def _discover_sources(root: Path, settings: Settings) -> tuple[list[AnnotationSource], list[Path]]:
    """Return the sources under `root`, and every directory of masks."""
    output_directory, requested_kind, photo_directories = (
        settings.output_directory,
        settings.layout.source,
        set(),
    )
    json_files: dict[str, list[Path]] = defaultdict(list)
    pngs: dict[str, dict[str, str]] = defaultdict(dict)  # file names by directory and stem
    for directory, entry, stem, suffix in walk_directory(root, output_directory):
        if suffix == "json" and len(json_files[directory]) <= _MAX_JSON_FILES:
            json_files[directory].append(root / directory / entry.name)
        elif suffix == "png":
            pngs[directory][stem] = entry.name
        elif suffix in PHOTO_SUFFIXES:
            photo_directories.add(directory)
    candidates = sorted(
        path for paths in json_files.values() if len(paths) <= _MAX_JSON_FILES for path in paths
    )
    sources = [source for path in candidates if (source := _detect_json_source(path, named=False))]
    only_pngs = {
        directory: names
        for directory, names in pngs.items()
        if directory and directory not in photo_directories
    }
    # Excluding a directory excludes its subdirectories, so none of them may hold photos.
    photo_ancestors = {
        name[: i + 1] for name in photo_directories for i, character in enumerate(name) if character == "/"
    }
    masks = _find_mask_directories(
        root,
        output_directory,
        {name: files for name, files in only_pngs.items() if name not in photo_ancestors},
    )
    panoptic = [Path(source.detail) for source in sources if source.kind == PANOPTIC]
    sources += [_create_mask_source(path, requested_kind) for path in masks if path not in panoptic]
    return sources, masks + panoptic


def _find_mask_directories(root: Path, output_directory: Path, pngs: dict[str, dict[str, str]]) -> list[Path]:
    """Return the directories with two of: one channel, a name like `masks`, a stem that a photo has."""
    scores = {
        directory: _has_one_channel(root / directory / min(names.values()))
        + bool(_MASK_DIRECTORY_PATTERN.search(directory))
        for directory, names in pngs.items()
    }
    stems = set()
    if 1 in scores.values():
        files = walk_directory(root, output_directory)
        stems = {
            stem
            for directory, _, stem, suffix in files
            if suffix in PHOTO_SUFFIXES and not scores.get(directory)
        }
    return sorted(
        root / name for name, score in scores.items() if score and (score > 1 or pngs[name].keys() & stems)
    )


def _has_one_channel(png: Path) -> bool:
    """Return whether the header of `png` has the greyscale or palette colour type."""
    try:
        with png.open("rb") as file:
            return file.read(26)[25:] in (b"\0", b"\3")
    except OSError:  # extraction reports it
        return False


def _create_mask_source(directory: Path, requested_kind: str) -> AnnotationSource:
    """Return class maps if a labels.txt is in or beside `directory`, and binary masks otherwise.

    A directory such as `val2017` takes its class name from its parent.
    """
    class_directory = (
        directory.parent if directory.name.lower().rstrip("0123456789") in _SPLITS_BY_NAME else directory
    )
    for location in (directory, class_directory, class_directory.parent):
        if requested_kind != MASKS and (location / LABELS_FILE).is_file():
            return AnnotationSource(MAPS, str(directory), str(location / LABELS_FILE))
    return AnnotationSource(MASKS, str(directory), " ".join(class_directory.name.split()))


def _detect_json_source(path: Path, *, named: bool) -> AnnotationSource | None:
    """Return the source that `path` holds, if any. Keypoint files repeat COCO's, so must be `named`."""
    if not named and (has_caption_table_name(path.name) or not path.is_file()):
        return None
    text = _read_sample(path)
    if not text.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") or b'"category_id"' not in text:
        return None
    if b'"segments_info"' in text:
        return AnnotationSource(PANOPTIC, str(path), str(path.with_suffix("")))
    if (b'"segmentation"' not in text and b'"bbox"' not in text) or (b'"keypoints"' in text and not named):
        return None
    return AnnotationSource(LVIS if b'"synset"' in text or b'"neg_category_ids"' in text else COCO, str(path))


def _read_sample(path: Path) -> bytes:
    """Return all of a small file, or evenly spaced chunks of a large one that include both ends."""
    with translate_read_errors(path, "annotations"), path.open("rb") as file:
        last_offset = path.stat().st_size - _SAMPLE_BYTES
        if last_offset < _SAMPLE_COUNT * _SAMPLE_BYTES:
            return file.read()
        chunks = []
        for index in range(_SAMPLE_COUNT + 1):
            file.seek(last_offset * index // _SAMPLE_COUNT)
            chunks.append(file.read(_SAMPLE_BYTES))
        return b"".join(chunks)
