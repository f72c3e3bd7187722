"""Updates the records of one shard, measuring only the photos that are new or changed."""

__lazy_modules__ = ["anchorcomp.data.images", "anchorcomp.data.measurement"]

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from anchorcomp.config.settings import Settings
from anchorcomp.data import zero_shot
from anchorcomp.data.corrections import ensure_baseline
from anchorcomp.data.images import is_anchorcomp_output
from anchorcomp.data.labels import Label, label_photos
from anchorcomp.data.listing import OUTPUT_REASON, FileEntry, list_shard
from anchorcomp.data.measurement import measure_photos
from anchorcomp.data.records import (
    Measurement,
    Record,
    ShardHeader,
    get_shard_path,
    list_shard_paths,
    read_header,
    read_records,
    write_shard,
)
from anchorcomp.detectors.registry import compute_detector_digest
from anchorcomp.utils.fingerprint import compute_file_sha
from anchorcomp.utils.io import create_added_field
from anchorcomp.utils.progress import Progress

_HDR_SUFFIXES = (".avif", ".heic", ".heif", ".hif")  # version 1 measured these without tone mapping


@dataclass(frozen=True, kw_only=True)
class ExtractionPlan:
    """The arguments of every shard's task. The field names are stored keys."""

    shards: int
    tables: Sequence[str]
    detector: str  # from `read_pinned_detector`
    clip: str = ""  # the digest of the classifier and its categories; empty without weights
    clip_weights: str = ""
    masks: Sequence[str] = create_added_field([])  # directories whose images are annotations


def update_shard(
    settings: Settings, plan: ExtractionPlan, shard: int, cpu_count: int, progress: Progress
) -> Path:
    """Label and measure the photos of `shard`, reusing stored results. Return the path of its records."""
    root, output_directory = settings.photo_directory, settings.output_directory
    revision, installed_detector = (
        settings.extract.revision,
        compute_detector_digest(settings.extract.detector),
    )
    ensure_baseline(output_directory)
    listing = list_shard(root, output_directory, shard, plan.shards, plan.masks)
    result = label_photos(root, listing, plan.tables, settings.extract, shard, plan.shards)
    shas: dict[FileEntry, str] = {}
    measurements: dict[str, Measurement] = {}  # this and the next three by SHA-256
    detectors: dict[str, str] = {}
    predictions: dict[str, tuple[str, float]] = {}
    checked_shas = set()
    for header, record in _iter_stored_records(output_directory, shard, plan.shards):
        if record.file in result.labels:
            shas[FileEntry(record.file, record.size, record.time)] = record.sha
        if (header.detector, header.revision) == (plan.detector, revision) and (
            header.version > 1 or not record.file.lower().endswith(_HDR_SUFFIXES)
        ):
            measurements[record.sha], detectors[record.sha] = record.measurement, record.detector
            if header.version > 1:
                checked_shas.add(record.sha)
        if header.clip == plan.clip and record.guess:
            predictions[record.sha] = record.guess

    records = [
        Record(name, 0, 0, "", Measurement(reason), Label()) for name, reason in listing.skipped.items()
    ]
    for photo in listing.photos:
        sha, problem = (shas[photo], "") if photo in shas else _try_compute_sha(root, photo.name)
        if sha and sha not in checked_shas and is_anchorcomp_output(root / photo.name):
            measurements[sha] = Measurement(OUTPUT_REASON)
        record = Record(*photo, sha, Measurement(problem), result.labels[photo.name])
        if sidecar := result.sidecars.get(photo.name):
            record.sidecar = (sidecar.name, sidecar.time, _try_compute_sha(root, sidecar.name)[0])
        records.append(record)

    new_paths = {
        record.sha: root / record.file for record in records if record.sha and record.sha not in measurements
    }
    new_measurements = measure_photos(list(new_paths.values()), settings.extract.detector, cpu_count)
    for count, (sha, measurement) in enumerate(zip(new_paths, new_measurements, strict=True), 1):
        measurements[sha] = measurement
        progress("photos", count, len(new_paths))
    for record in records:
        record.measurement = measurements.get(record.sha, record.measurement)
        record.guess = predictions.get(record.sha)
        record.detector = detectors.get(record.sha, installed_detector)
    if plan.clip:
        _classify_ambiguous(records, settings, Path(plan.clip_weights), cpu_count, progress)
    progress.log(f"measured {len(new_paths)} of {len(listing.photos)} photos")
    path = get_shard_path(output_directory, shard, plan.shards)
    write_shard(path, ShardHeader(plan.detector, plan.clip, result.warnings, revision), records)
    return path


def _iter_stored_records(
    output_directory: Path, shard: int, shard_count: int
) -> Iterator[tuple[ShardHeader, Record]]:
    """Yield the intact records with a SHA-256 of every stored shard that overlaps `shard`."""
    for (stored_shard, stored_count), path in list_shard_paths(output_directory).items():
        if (shard - stored_shard) % min(shard_count, stored_count) == 0 and (header := read_header(path)):
            yield from ((header, record) for record in read_records([path], strict=False) if record.sha)


def _try_compute_sha(root: Path, name: str) -> tuple[str, str]:
    """Return (SHA-256, "") for the file `name`, or ("", reason) if it cannot be read."""
    try:
        name.encode()
        return compute_file_sha(root / name), ""
    except UnicodeEncodeError:
        return "", "its name is not valid UTF-8; rename it"
    except OSError as error:
        return "", str(error.strerror)


def _classify_ambiguous(
    records: list[Record], settings: Settings, weights_path: Path, cpu_count: int, progress: Progress
) -> None:
    """Give each ambiguous record CLIP's category if its probability reaches `extract.clip_threshold`."""
    ambiguous = [record for record in records if record.label.is_ambiguous and not record.measurement.problem]
    if unclassified := [record for record in ambiguous if not record.guess]:
        paths = [settings.photo_directory / record.file for record in unclassified]
        predictions = zero_shot.classify_photos(paths, weights_path, settings.extract, cpu_count)
        for count, (record, prediction) in enumerate(zip(unclassified, predictions, strict=True), 1):
            record.guess = prediction
            progress("photos classified by CLIP", count, len(unclassified))
    for record in ambiguous:
        if record.guess and record.guess[1] >= settings.extract.clip_threshold:
            record.label.category, record.label.category_from = record.guess[0], "clip"
