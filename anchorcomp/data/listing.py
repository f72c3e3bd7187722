"""Lists the photos, sidecar captions and tables of a data directory without opening any file."""

import heapq
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from anchorcomp.data.cells import replace_surrogates
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.ledger import LEDGER_FILE

PHOTO_SUFFIXES = frozenset({
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "tif", "tiff", "bmp", "gif", "avif", "heic", "heif",
    "hif", "jp2", "ppm", "pgm", "tga",
})  # fmt: skip
SIDECAR_SUFFIXES = ("txt", "caption")
TABLE_SUFFIXES = ("csv", "tsv", "json", "jsonl")
METADATA_NAMES = ("metadata.csv", "metadata.jsonl")  # Hugging Face's, which need not hold captions
OVERLAY_SUFFIX = ".overlay.jpg"
MAX_SHARDS = 256  # a power of two, so that a shard of any smaller power of two is a union of these

# The reasons that skipped.csv gives for a path that is not read.
OUTPUT_REASON = "it is an output of anchorcomp"
BROKEN_LINK_REASON = "it is a symbolic link whose target is missing"
_EXPERIMENT_REASON = "it is an experiment directory of anchorcomp"
_DUPLICATE_REASON = "it is a link to a directory that is already read"
_COMPANION_REASON = "it is a mask or control image of another photo"
_KIND_SUFFIX = "[-_ ]?(data|images|imgs?|maps)"
_DIRECTORY_REASONS = {
    re.compile(rf"(^|/)((reg|regulari[sz]ation)({_KIND_SUFFIX})?|class[-_ ]images)/$"): (
        "it is in a directory of regularisation images; rename that to train on them"
    ),
    re.compile(rf"(^|/)(masks?|_?controls?|conditioning|depth)({_KIND_SUFFIX})?/$"): (
        "it is in a directory of masks or control images; rename that to train on them"
    ),
    re.compile(r"(^|/)(model|output|workspace)/([^/]+/)?(samples?|validation_images)/$"): (
        "it is in a directory of another trainer's samples"
    ),
}
_UNSUPPORTED_FORMATS = {
    "Export camera RAW and JPEG XL as JPEG": "arw cr2 cr3 dng jxl nef orf pef raf rw2 srw",
    "Export Parquet and Arrow as image files with a metadata.csv": "arrow parquet",
    "Unpack archives": "7z rar tar tgz zip",
}
_SYSTEM_NAMES = frozenset(
    {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "Thumbs.db", "desktop.ini", "Icon\r"}
)
_COMPANION_KINDS = ("mask", "matte", "seg", "depth", "canny", "lineart", "openpose", "control", "inpaint")
_COMPANION_NAME = re.compile(rf"(.+)[-_.](?:{'|'.join(_COMPANION_KINDS)})\.\w+", re.IGNORECASE)
_MAX_DESCRIBED_SUFFIXES = 8
_MAX_TABLE_CANDIDATES = 16  # per directory and suffix; more files than this are per-photo metadata

type SkipCallback = Callable[[str, str], None]  # receives a relative path and the reason


class FileEntry(NamedTuple):
    name: str  # relative to the data directory
    size: int
    time: int  # changes whenever the content may have changed


class WalkEntry(NamedTuple):
    directory: str  # relative to the root: "" or "a/b/"
    entry: os.DirEntry[str]
    stem: str  # normalised; a sidecar has the stem of its photo
    suffix: str  # normalised, without the dot


@dataclass
class Listing:
    """The files of one shard. Files with the same stem are in the same shard."""

    photos: list[FileEntry] = field(default_factory=list)
    sidecars: list[FileEntry] = field(default_factory=list)
    directories: set[str] = field(default_factory=set)  # directories with photos of any shard: "" or "a/b/"
    tables: list[str] = field(default_factory=list)  # candidate caption tables, the same in every shard
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by relative path


@dataclass
class DirectoryScan:
    """Counts and checksums of a data directory. Its memory use does not grow with the photo count."""

    photos: int = 0
    sidecars: int = 0
    directories: set[str] = field(default_factory=set)
    tables: list[str] = field(default_factory=list)  # candidate caption tables
    other_suffixes: Counter[str] = field(default_factory=Counter)  # the remaining files, by suffix
    # For each of MAX_SHARDS, checksums of its file names with their sizes, and with their times.
    sizes: list[int] = field(default_factory=lambda: [0] * MAX_SHARDS)
    times: list[int] = field(default_factory=lambda: [0] * MAX_SHARDS)


def normalize_name(name: str) -> str:
    """Return `name` in lower case and Unicode NFC, the form in which names are compared."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).lower()


def split_suffix(name: str) -> tuple[str, str]:
    """Split "a.jpg" into ("a", "jpg"). Return (`name`, "") unless the suffix is in PHOTO_SUFFIXES."""
    stem, _, suffix = name.rpartition(".")
    return (stem, suffix) if stem and suffix in PHOTO_SUFFIXES else (name, "")


def compute_shard_index(stem: str, shard_count: int) -> int:
    return _compute_checksum(stem) % shard_count


def _compute_checksum(text: str) -> int:
    return crc32(text.encode("utf-8", "surrogatepass"))


def compute_shard_count(photo_count: int, shard_size: int) -> int:
    """Return a power of two, so that a photo's shard changes only when `photo_count` doubles or halves."""
    return min(1 << ((photo_count - 1) // shard_size).bit_length(), MAX_SHARDS)


def get_size_and_time(file: os.DirEntry[str] | Path) -> tuple[int, int]:
    """Return the size and mtime + ctime of `file`. `cp -p` and `rsync` restore mtime, but not ctime."""
    try:
        status = file.stat()
    except OSError:  # reported when the file is read
        return 0, 0
    return status.st_size, status.st_mtime_ns + status.st_ctime_ns


def has_caption_table_name(name: str) -> bool:
    return "caption" in name.lower() or name.lower() in METADATA_NAMES


def describe_ignored_files(suffix_counts: Mapping[str, int]) -> str:
    """Return the counts of the most common suffixes, and the fix for any that hold photos or captions."""
    counts = ", ".join(
        f"{count:,} {f'.{suffix}' if suffix else 'without a suffix'}"
        for suffix, count in Counter(suffix_counts).most_common(_MAX_DESCRIBED_SUFFIXES)
    )
    fixes = [fix for fix, suffixes in _UNSUPPORTED_FORMATS.items() if suffix_counts.keys() & suffixes.split()]
    return replace_surrogates(". ".join([f"files not read: {counts}", *fixes])) if counts else ""


def scan_directory(root: Path, output_directory: Path, masks: Sequence[str] = ()) -> DirectoryScan:
    """Scan `root` except `output_directory` and `masks`. Raise UserError if all its images are skipped."""
    scan, candidates = DirectoryScan(), _TableCandidates()
    examples: dict[str, str] = {}  # the first skipped path, by reason

    def record_skip(name: str, reason: str) -> None:
        examples.setdefault(reason, name)
        if reason != _EXPERIMENT_REASON:  # a new time updates the audit, and leaves training current
            scan.times[compute_shard_index(name, MAX_SHARDS)] += _compute_checksum(name)

    for directory, entry, stem, suffix in _walk_dataset(root, [output_directory, *masks], record_skip):
        if suffix in PHOTO_SUFFIXES:
            scan.photos += 1
            scan.directories.add(directory)
        elif suffix in SIDECAR_SUFFIXES:
            scan.sidecars += 1
        else:
            scan.other_suffixes[suffix] += 1
            candidates.add_file(directory, entry.name, suffix)
            continue
        size, time = get_size_and_time(entry)
        checksum = _compute_checksum(directory + entry.name) ** 2  # squared, or two renames could cancel
        shard = compute_shard_index(stem, MAX_SHARDS)
        scan.sizes[shard] += checksum * (size + 1)
        scan.times[shard] += checksum * time
    if examples and not scan.photos:
        details = " ".join(f"Skipped {name}: {reason}." for reason, name in examples.items())
        raise UserError(f"data={root} holds no photos. {details}")
    scan.tables = candidates.list_tables()
    return scan


def list_shard(
    root: Path,
    output_directory: Path | None = None,
    shard: int = 0,
    shard_count: int = 1,
    masks: Sequence[str] = (),
) -> Listing:
    """List the files of `shard` under `root`, except `output_directory` and `masks`, sorted by name."""
    listing, candidates = Listing(), _TableCandidates()

    def record_skip(name: str, reason: str) -> None:
        if compute_shard_index(name, shard_count) != shard:
            return
        if reason in _DIRECTORY_REASONS.values():  # each image is counted
            listing.skipped |= {name + file: reason for file in iter_image_files(root / name)}
        else:
            listing.skipped[name] = reason

    for directory, entry, stem, suffix in _walk_dataset(root, [output_directory, *masks], record_skip):
        if suffix in PHOTO_SUFFIXES:
            listing.directories.add(directory)
        elif suffix not in SIDECAR_SUFFIXES:
            candidates.add_file(directory, entry.name, suffix)
            continue
        if compute_shard_index(stem, shard_count) == shard:
            files = listing.photos if suffix in PHOTO_SUFFIXES else listing.sidecars
            files.append(FileEntry(directory + entry.name, *get_size_and_time(entry)))
    listing.photos.sort()
    listing.sidecars.sort()
    listing.tables = candidates.list_tables()
    return listing


class _TableCandidates:
    """Collects the candidate caption tables: by name at any depth, by suffix in the top two levels."""

    def __init__(self) -> None:
        self._by_name: list[str] = []
        self._by_suffix: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add_file(self, directory: str, name: str, suffix: str) -> None:
        if suffix not in TABLE_SUFFIXES:
            return
        if has_caption_table_name(name):
            self._by_name.append(directory + name)
        elif directory.count("/") <= 1 and len(self._by_suffix[directory, suffix]) <= _MAX_TABLE_CANDIDATES:
            self._by_suffix[directory, suffix].append(directory + name)

    def list_tables(self) -> list[str]:
        groups = (names for names in self._by_suffix.values() if len(names) <= _MAX_TABLE_CANDIDATES)
        return sorted(self._by_name) + sorted(name for names in groups for name in names)


def walk_directory(root: Path, *excluded: Path | str | None) -> Iterator[WalkEntry]:
    """Yield each visible file under `root`, outside experiments and the `excluded` directories."""
    return _walk_tree(root, excluded, lambda name, reason: None, {})


def iter_image_files(directory: Path) -> Iterator[str]:
    """Yield the path of each image under `directory`, relative to it."""
    return (
        item.directory + item.entry.name
        for item in walk_directory(directory)
        if item.suffix in PHOTO_SUFFIXES
    )


def _walk_dataset(
    root: Path, excluded: Iterable[Path | str | None], on_skip: SkipCallback
) -> Iterator[WalkEntry]:
    """Walk `root`, passing overlays and other trainers' auxiliary images to `on_skip`."""
    for item in _walk_tree(root, excluded, on_skip, _DIRECTORY_REASONS):
        if item.suffix in PHOTO_SUFFIXES and (reason := _get_skip_reason(root, item)):
            on_skip(item.directory + item.entry.name, reason)
        else:
            yield item


def _get_skip_reason(root: Path, item: WalkEntry) -> str:
    """Return why the name of the image `item` shows that it is not a photo, or ""."""
    name = item.entry.name
    if name.endswith(OVERLAY_SUFFIX) and split_suffix(name.removesuffix(OVERLAY_SUFFIX).lower())[1]:
        return OUTPUT_REASON
    if item.stem.endswith(("-masklabel", "-condlabel")):  # OneTrainer
        return _COMPANION_REASON
    if item.stem.endswith(_COMPANION_KINDS) and (match := _COMPANION_NAME.fullmatch(name)):
        suffixes = (variant for suffix in PHOTO_SUFFIXES for variant in (suffix, suffix.upper()))
        if any((root / item.directory / f"{match[1]}.{suffix}").exists() for suffix in suffixes):
            return _COMPANION_REASON
    return ""


def _walk_tree(
    root: Path,
    excluded: Iterable[Path | str | None],
    on_skip: SkipCallback,
    directory_reasons: dict[re.Pattern[str], str],
) -> Iterator[WalkEntry]:
    """Visit each directory once, under the path with the fewest symbolic links."""
    excluded_inodes = {_get_inode(Path(path)) for path in excluded if path and Path(path).is_dir()}
    visited_inodes = set()
    queue = [(0, "")]  # the number of links on a directory's path, and that path
    while queue:
        link_count, directory = heapq.heappop(queue)
        path = Path(f"{root}/{directory}")
        try:
            inode = _get_inode(path)
            if directory and inode in excluded_inodes:
                continue
            reasons = [text for name, text in directory_reasons.items() if name.search(directory.lower())]
            if inode in visited_inodes:
                reasons.append(_DUPLICATE_REASON)
            if directory and _is_experiment(path):
                reasons.append(_EXPERIMENT_REASON)
            if reasons:
                on_skip(directory, reasons[-1])
                continue
            visited_inodes.add(inode)
            for entry in _scan_entries(path):
                if entry.is_symlink() and not os.access(path / entry.name, os.F_OK):
                    on_skip(directory + entry.name, BROKEN_LINK_REASON)
                elif entry.is_dir():
                    heapq.heappush(queue, (link_count + entry.is_symlink(), f"{directory}{entry.name}/"))
                else:
                    stem, dot, suffix = normalize_name(entry.name).rpartition(".")
                    stem = split_suffix(stem)[0] if suffix in SIDECAR_SUFFIXES else stem
                    yield WalkEntry(directory, entry, stem, dot and suffix)
        except OSError as error:
            raise UserError(f"Cannot list {path}: {error.strerror}. Make it readable or move it.") from error


def _scan_entries(path: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the visible entries of `path`. With a descriptor, each `stat` resolves only one name."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(descriptor) as entries:
            yield from (
                entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_NAMES
            )
    finally:
        os.close(descriptor)


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_experiment(path: Path) -> bool:
    """Experiments of releases up to 0.2.0 have no ledger."""
    markers = [[LEDGER_FILE], ["settings.json", "stamps"]]
    return any(all(os.access(path / name, os.F_OK) for name in names) for names in markers)
