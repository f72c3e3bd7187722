"""Joins photos to their captions and categories."""

import math
import posixpath
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from anchorcomp.config.data import AUTO, FILENAMES, SIDECARS, ExtractSettings
from anchorcomp.data.categories import (
    IMAGE_DIRECTORY_NAMES,
    KeywordClassifier,
    has_repeat_count,
    infer_directory_categories,
    normalize_category,
)
from anchorcomp.data.listing import FileEntry, Listing, compute_shard_index, normalize_name, split_suffix
from anchorcomp.data.tables import MAX_CAPTION_LENGTH, CaptionRow, describe_table, read_rows

_MAX_EXAMPLES = 5
_YOLO_LABEL = re.compile(r"\d+(\s+-?\d*\.?\d+(e[-+]?\d+)?){4,}")  # a class index and coordinates
_TRAINER_SYNTAX = re.compile(r"\[trigger\]|\{[^{}|]*\|[^{}]*\}|\|\|\|")  # of ai-toolkit and kohya
_ABSOLUTE_PATH = re.compile(r"/|~/|\w+:/")  # also a drive letter or a URL scheme


@dataclass
class Label:
    caption: str = ""
    # "sidecar", "table", "filename", "correction", or "category" for the category's name
    caption_from: str = ""
    category: str = ""
    # "column", "folder", "correction", "keywords", "clip", "weak keywords" or "fallback"; stored values
    category_from: str = ""

    @property
    def is_ambiguous(self) -> bool:
        return self.category_from not in ("column", "folder", "correction", "keywords")

    def use_category_as_caption(self) -> None:
        self.caption = self.category.replace("_", " ")
        self.caption_from = "category" if self.caption else ""


@dataclass
class CaptionWarnings:
    """Counts of the inputs that were ignored or altered, by cause, with the first few of each."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add_warning(self, cause: str, examples: Sequence[str], count: int = 1) -> None:
        self.counts[cause] += count
        self.examples[cause] = sorted([*self.examples.get(cause, []), *examples])[:_MAX_EXAMPLES]


@dataclass
class LabelResult:
    labels: dict[str, Label]  # this and the next two by photo
    sidecars: dict[str, FileEntry] = field(default_factory=dict)
    caption_files: dict[str, str] = field(default_factory=dict)  # the file that gave the caption
    warnings: CaptionWarnings = field(default_factory=CaptionWarnings)

    def add_caption(self, photo: str, caption: str, source: str, file: str) -> None:
        """Set the caption of `photo` from `file`. If it already has a different one, add a warning."""
        label = self.labels[photo]
        if caption and not label.caption:
            label.caption, label.caption_from, self.caption_files[photo] = caption, source, file
        elif caption and caption != label.caption:
            used_file = self.caption_files[photo]
            if used_file == file:
                self.warnings.add_warning(f"Additional captions of one photo, ignored in {file}", [photo])
            else:
                self.warnings.add_warning("Conflicting captions", [f"{photo}: used {used_file}, not {file}"])


class PhotoIndex:
    """Finds photos by normalised directory, stem and suffix."""

    def __init__(self, listing: Listing) -> None:
        self.directories = {normalize_name(directory) for directory in listing.directories}
        self._sorted_directories = sorted(self.directories)
        self._photos: dict[str, dict[str, list[str]]] = defaultdict(dict)  # by stem and directory
        for photo in listing.photos:
            directory, stem, _ = split_file_name(photo.name)
            self._photos[stem].setdefault(directory, []).append(photo.name)
        self._get_tails = lru_cache(maxsize=1024)(self._index_tails)

    def has_photos_under(self, directory: str) -> bool:
        index = bisect_left(self._sorted_directories, directory)
        return any(name.startswith(directory) for name in self._sorted_directories[index : index + 1])

    def get_photos(self, directory: str, stem: str, suffix: str) -> list[str]:
        """Return the photos named `stem` in `directory`: those with `suffix`, or else all of them.

        A table therefore still matches after its photos are converted to another format.
        """
        names = self._photos.get(stem, {}).get(directory, [])
        return [name for name in names if name.lower().endswith(f".{suffix}")] or names

    def find_directories(
        self, directory: str, stem: str, table_directory: str, scope: str
    ) -> tuple[list[str], float]:
        """Return the directories under `scope` that a row's `directory` and `stem` can refer to, and a score.

        The score is infinite for an exact path from `table_directory` or `scope`. Otherwise it grows with
        the number of trailing path components that are equal.
        """
        for start in (table_directory, scope):
            resolved = _get_directory(posixpath.normpath(f"{start}{directory}_"))
            if resolved in self._photos.get(stem, {}):
                return [resolved], math.inf
            if directory and resolved in self.directories:
                return [], 0
        components, tails = _split_components(directory), self._get_tails(stem, scope)
        for length in range(len(components), -1, -1):
            if matches := tails.get(components[len(components) - length :]):
                break
        else:
            return [], 0
        if length == len(components) or (length and _ABSOLUTE_PATH.match(directory)) or len(matches) > 1:
            return matches, length + 1
        # The rest of the row's path differs, so the rest of the photo's must not name anything else.
        rest = _split_components(matches[0].removeprefix(scope))[: -length or None]
        return (matches, length + 1) if IMAGE_DIRECTORY_NAMES.issuperset(rest) else ([], 0)

    def _index_tails(self, stem: str, scope: str) -> dict[tuple[str, ...], list[str]]:
        """Map each trailing run of path components to the directories under `scope` that hold `stem`."""
        tails = defaultdict(list)
        for directory in self._photos.get(stem, {}):
            if directory.startswith(scope):
                components = _split_components(directory)
                for start in range(len(components) + 1):
                    tails[components[start:]].append(directory)
        return tails


def label_photos(
    root: Path,
    listing: Listing,
    tables: Sequence[str],
    settings: ExtractSettings,
    shard: int = 0,
    shard_count: int = 1,
) -> LabelResult:
    """Label the photos in `listing`. Each takes its first caption: from a sidecar, then `tables` in order."""
    result = LabelResult({photo.name: Label() for photo in listing.photos})
    index = PhotoIndex(listing)
    if settings.captions in (AUTO, SIDECARS):
        _join_sidecars(root, listing.sidecars, index, result)
    for name in result.labels if settings.captions == FILENAMES else ():
        result.add_caption(name, " ".join(Path(name).stem.replace("_", " ").split()), "filename", name)
    for table in tables:
        rows = read_rows(root / table)
        rows = (row for row in rows if compute_shard_index(_split_row_path(row)[1], shard_count) == shard)
        _join_table(Path(table).name if Path(table).is_absolute() else table, rows, index, result)
    if shard == 0 and settings.captions == AUTO:
        for table in sorted(set(listing.tables) - set(tables)):
            result.warnings.add_warning(
                "Tables not read (name two columns `file` and `caption`, or set extract.captions=FILE)",
                [describe_table(root, table)],
            )

    directory_categories = infer_directory_categories(listing.directories, settings)
    classifier = KeywordClassifier(settings)
    for name, label in result.labels.items():
        if has_repeat_count(_get_directory(name)):
            result.warnings.add_warning("Photos whose directory has a repeat count, which is ignored", [name])
        if _TRAINER_SYNTAX.search(label.caption):
            result.warnings.add_warning("Captions with [trigger], {a|b} or |||, kept as plain text", [name])
        if not label.category and (category := directory_categories[_get_directory(name)]):
            label.category, label.category_from = category, "folder"
        if not label.caption:
            label.use_category_as_caption()
        if not label.category:
            category, is_decided = classifier.classify_caption(label.caption)
            if category:
                label.category, label.category_from = category, "keywords" if is_decided else "weak keywords"
            elif fallback := normalize_category(settings.fallback_category):
                label.category, label.category_from = fallback, "fallback"
    return result


def _join_sidecars(root: Path, sidecars: Sequence[FileEntry], index: PhotoIndex, result: LabelResult) -> None:
    for sidecar in sidecars:
        directory, stem, suffix = split_file_name(sidecar.name.rpartition(".")[0])
        directories = [directory]
        if "caption" in directory and directory not in index.directories:  # captions/a.txt for images/a.jpg
            directories = _find_sidecar_directories(index, directory, stem)
        photos = index.get_photos(directories[0], stem, suffix) if len(directories) == 1 else []
        if not photos:
            result.warnings.add_warning("Text files that match no photo", [sidecar.name])
            continue
        caption = _read_sidecar(root, sidecar.name, result.warnings)
        for photo in photos:
            if not result.labels[photo].caption:
                result.sidecars[photo] = sidecar
            result.add_caption(photo, caption, "sidecar", sidecar.name)


def _find_sidecar_directories(index: PhotoIndex, directory: str, stem: str) -> list[str]:
    """Match the path after the captions directory: under the path before it, or else anywhere."""
    before, after = re.split(r"[^/]*caption[^/]*/", directory, maxsplit=1)
    return (
        index.find_directories(after, stem, before, before)[0]
        or index.find_directories(after, stem, "", "")[0]
    )


def _read_sidecar(root: Path, name: str, warnings: CaptionWarnings) -> str:
    """Return the caption in the text file `name`, or "" if it has none."""
    try:
        with (root / name).open(encoding="utf-8-sig") as file:
            text, is_truncated = file.read(MAX_CAPTION_LENGTH), bool(file.read(1))
    except (OSError, UnicodeDecodeError):
        warnings.add_warning("Caption files that cannot be read as UTF-8 text", [name])
        return ""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if lines and _YOLO_LABEL.fullmatch(lines[0]):
        warnings.add_warning("Text files that hold YOLO labels instead of a caption", [name])
        return ""
    if is_truncated:
        warnings.add_warning(f"Caption files truncated to {MAX_CAPTION_LENGTH:,} characters", [name])
    if len(lines) > 1:
        warnings.add_warning("Caption files whose lines were joined into one caption", [name])
    return " ".join(text.split())


class _RowMatch(NamedTuple):
    row: CaptionRow
    directory: str  # this and the suffix as the row gives them, normalised
    suffix: str
    score: float  # from `PhotoIndex.find_directories`


def _join_table(table: str, rows: Iterator[CaptionRow], index: PhotoIndex, result: LabelResult) -> None:
    for (directory, stem), matches in _match_rows(table, rows, index, result.warnings).items():
        best_score = max(match.score for match in matches)
        best_directories = {match.directory for match in matches if match.score == best_score}
        for match in matches:
            row = match.row
            if match.score < best_score or (best_score < math.inf and len(best_directories) > 1):
                result.warnings.add_warning(f"Rows that match no photo, in {table}", [row.file])
                continue
            if row.unread_columns:
                columns = ", ".join(row.unread_columns)
                cause = f"Rows without a `caption` column in {table}, whose unread columns are {columns}"
                result.warnings.add_warning(cause, [row.file])
            category = normalize_category(row.category)
            for photo in index.get_photos(directory, stem, match.suffix):
                result.add_caption(photo, " ".join(row.caption.split()), "table", table)
                label = result.labels[photo]
                if category and not label.category:
                    label.category, label.category_from = category, "column"
                elif category and category != label.category:
                    example = f"{photo}: used {label.category}, not {category} from {table}"
                    result.warnings.add_warning("Conflicting categories", [example])


def _match_rows(
    table: str, rows: Iterator[CaptionRow], index: PhotoIndex, warnings: CaptionWarnings
) -> dict[tuple[str, str], list[_RowMatch]]:
    """Group `rows` by the directory and stem of the photo that each refers to."""
    matches = defaultdict(list)
    table_directory = normalize_name(_get_directory(table))
    # A table among photos describes only those; a table in a directory without photos can describe any.
    scope = table_directory if index.has_photos_under(table_directory) else ""
    for row in rows:
        directory, stem, suffix = _split_row_path(row)
        directories, score = index.find_directories(directory, stem, table_directory, scope)
        if len(directories) == 1:
            matches[directories[0], stem].append(_RowMatch(row, directory, suffix, score))
        else:
            cause = (
                "Rows that match photos in several directories" if directories else "Rows that match no photo"
            )
            warnings.add_warning(f"{cause}, in {table}", [row.file])
    return matches


def _split_row_path(row: CaptionRow) -> tuple[str, str, str]:
    return split_file_name(row.file.replace("\\", "/"))


def _get_directory(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _split_components(directory: str) -> tuple[str, ...]:
    return tuple(name for name in directory.split("/") if name not in ("", ".", ".."))


def split_file_name(name: str) -> tuple[str, str, str]:
    """Return the normalised directory, stem and suffix of the path `name`."""
    normalized = normalize_name(name)
    directory = _get_directory(normalized)
    return directory, *split_suffix(normalized[len(directory) :])
