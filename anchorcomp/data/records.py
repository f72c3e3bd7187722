"""The stored results of extraction: one JSON Lines file per shard, with a header and a line per photo."""

import heapq
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from anchorcomp.config.data import ExtractSettings
from anchorcomp.data.labels import CaptionWarnings, Label
from anchorcomp.detectors.registry import compute_detector_digest
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import atomic_write

VERSION = 1  # part of every extraction digest: raising it makes all experiments stale
# Version 1 measured outputs of anchorcomp and HDR as photos. Version 3 adds the header's `revision` and
# each record's `detector`.
FORMAT_VERSION = 3


@dataclass(frozen=True)
class Measurement:
    problem: str = ""  # why the photo is skipped; the other fields are then empty
    width: int = 0
    height: int = 0
    anchor: tuple[float, ...] = ()
    skyline: tuple[float, ...] = ()
    perceptual_hash: int = 0


@dataclass
class Record:
    file: str
    size: int
    time: int
    sha: str  # empty if the file was not opened
    measurement: Measurement
    label: Label
    sidecar: tuple[str, int, str] | None = None  # its name, time and SHA-256
    guess: tuple[str, float] | None = None  # CLIP's category and its probability
    detector: str = ""  # the digest of the detector that gave `measurement`


@dataclass(frozen=True)
class ShardHeader:
    detector: str  # see `read_pinned_detector`
    clip: str  # the digest of the classifier that gave the categories
    leftovers: CaptionWarnings
    revision: int = 0  # `extract.revision`
    version: int = FORMAT_VERSION


def get_shard_path(output_directory: Path, shard: int, shard_count: int) -> Path:
    return output_directory / "extract" / f"{shard:03d}-of-{shard_count:03d}.jsonl"


def list_shard_paths(output_directory: Path) -> dict[tuple[int, int], Path]:
    """Return the stored files by (shard, shard count), including those of earlier shard counts."""
    paths = sorted((output_directory / "extract").glob("[0-9][0-9][0-9]-of-[0-9][0-9][0-9].jsonl"))
    return {(int(path.stem[:3]), int(path.stem[-3:])): path for path in paths}


def write_shard(path: Path, header: ShardHeader, records: Iterable[Record]) -> None:
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="ascii") as file:
        print(json.dumps(header, default=vars), file=file)
        for record in sorted(records, key=lambda record: record.file):
            print(json.dumps(record, default=vars, separators=(",", ":")), file=file)


def read_header(path: Path) -> ShardHeader | None:
    """Return the header of the shard at `path`, or None if it is damaged. Refuse a newer format version."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.readline())
        require(
            content["version"] <= FORMAT_VERSION,
            f"{path} has format version {content['version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade anchorcomp.",
        )
        return ShardHeader(**{**content, "leftovers": CaptionWarnings(**content["leftovers"])})
    except (ValueError, KeyError, TypeError):
        return None


def read_pinned_detector(output_directory: Path, settings: ExtractSettings) -> str:
    """Return the detector digest that extraction's digests cover.

    It is that of the first extraction with `settings.detector` and `settings.revision`, so that a release
    with other weights leaves the stored anchors, and everything trained on them, current.
    """
    for header in filter(None, map(read_header, list_shard_paths(output_directory).values())):
        if header.revision == settings.revision and header.detector.startswith(f"{settings.detector}-"):
            return header.detector
    return compute_detector_digest(settings.detector)


def list_label_detectors(output_directory: Path) -> list[str]:
    """Return the digests of the detectors that measured the stored photos."""
    records = read_records(list_shard_paths(output_directory).values(), strict=False)
    return sorted({record.detector for record in records if not record.measurement.problem})


def read_records(paths: Iterable[Path], *, strict: bool = True) -> Iterator[Record]:
    """Stream the records of the shards at `paths`, sorted by file. Skip damaged lines unless `strict`."""
    return heapq.merge(*(_read_shard(path, strict) for path in paths), key=lambda record: record.file)


def _read_shard(path: Path, strict: bool) -> Iterator[Record]:
    header = read_header(path)
    defaults = {"detector": header.detector if header else ""}
    with path.open("rb") as file:
        file.readline()
        for line in file:
            try:
                content = defaults | json.loads(line)
                measurement, label = Measurement(**content.pop("measurement")), Label(**content.pop("label"))
                yield Record(**content, measurement=measurement, label=label)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                if strict:
                    raise UserError(f"{path} is damaged. Delete it and run `anchorcomp extract`.") from error
