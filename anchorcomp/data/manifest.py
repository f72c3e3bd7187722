"""The digest of a dataset's content, on which the digests of later stages depend.

Planning cannot read every photo, so it identifies a dataset by file names, sizes and times. Touching
or copying a directory also changes the times, and that must not invalidate training. A dataset with
unchanged names and sizes therefore keeps its digest until a file's content is found to differ: by a
time-limited comparison during planning, or else by extraction, which reads every changed file.
"""

import json
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from anchorcomp.data.listing import get_size_and_time
from anchorcomp.data.records import Record
from anchorcomp.utils.fingerprint import compute_file_sha
from anchorcomp.utils.io import atomic_write, compute_digest, read_json, write_json

VERSION = 1
COMPARISON_TIMEOUT_SECONDS = 2.0
_MANIFEST_FILE, _INVENTORY_FILE = "extract/edition.json", "extract/inventory.jsonl"


@dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    categories: dict[str, int]  # an upper bound of each category's photo count
    captioned: bool  # whether any photo has a caption, or a user's category to use as one
    ambiguous: bool  # whether any photo's category is left to CLIP
    without_horizon: list[str] = field(default_factory=list)  # categories; empty until photos are measured


@dataclass(frozen=True, kw_only=True)
class DatasetFingerprint:
    """The digests that planning can compute without opening photos."""

    outline: str  # of names, sizes, caption tables, corrections and settings
    times: str = ""
    clip: str = ""  # of the CLIP classifier; empty if its weights are not available


@dataclass(frozen=True, kw_only=True)
class DatasetManifest:
    """The dataset at the last merge. The field names are stored keys."""

    digest: str
    signs: DatasetFingerprint
    table: str  # SHA-256 of anchors.csv
    census: DatasetSummary


def read_manifest(output_directory: Path) -> DatasetManifest | None:
    """Return the manifest of the last merge, or None if there was no merge."""
    path = output_directory / _MANIFEST_FILE
    if not path.exists():
        return None
    content = read_json(path, version=VERSION)
    return DatasetManifest(
        digest=content["digest"],
        signs=DatasetFingerprint(**content["signs"]),
        table=content["table"],
        census=DatasetSummary(**content["census"]),
    )


def read_current_manifest(
    root: Path, output_directory: Path, fingerprint: DatasetFingerprint
) -> DatasetManifest | None:
    """Return the stored manifest, or None if the photos or labels under `root` are found to differ."""
    manifest = read_manifest(output_directory)
    if not manifest or manifest.signs.outline != fingerprint.outline:
        return None
    if manifest.census.ambiguous and manifest.signs.clip != fingerprint.clip:
        return None
    is_current = manifest.signs.times == fingerprint.times or _matches_inventory(root, output_directory)
    return manifest if is_current else None


def write_manifest(
    output_directory: Path,
    planned_digest: str,
    fingerprint: DatasetFingerprint,
    table_path: Path,
    summary: DatasetSummary,
) -> bool:
    """Store `planned_digest` and return True. If planning missed a change, store a new one; return False."""
    previous, table_sha = read_manifest(output_directory), compute_file_sha(table_path)
    is_as_planned = not previous or previous.digest != planned_digest or previous.table == table_sha
    digest = planned_digest if is_as_planned else compute_digest(planned_digest, table_sha)
    manifest = DatasetManifest(digest=digest, signs=fingerprint, table=table_sha, census=summary)
    write_json(output_directory / _MANIFEST_FILE, asdict(manifest), version=VERSION)
    return is_as_planned


def write_inventory(output_directory: Path, records: Iterable[Record]) -> None:
    """Store the name, time and SHA-256 of each photo and sidecar in `records`."""
    path = output_directory / _INVENTORY_FILE
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="ascii") as file:
        print(json.dumps({"version": VERSION}), file=file)
        for record in records:
            for entry in filter(None, [(record.file, record.time, record.sha), record.sidecar]):
                print(json.dumps(entry), file=file)


def _matches_inventory(root: Path, output_directory: Path) -> bool:
    """Compare the content of the files whose times changed, for at most COMPARISON_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + COMPARISON_TIMEOUT_SECONDS
    try:
        with (output_directory / _INVENTORY_FILE).open("rb") as file:
            file.readline()
            for name, stored_time, sha in map(json.loads, file):
                if time.monotonic() > deadline:
                    break
                path = root / name
                if sha and get_size_and_time(path)[1] != stored_time and compute_file_sha(path) != sha:
                    return False
    except ValueError:  # a damaged inventory leaves the comparison to extraction
        return True
    except OSError:
        return False
    return True
