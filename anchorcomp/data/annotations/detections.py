"""`<out>/subjects`: the detected subjects, in one file per shard. Each photo is detected only once."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import batched
from pathlib import Path

from anchorcomp.composition.types import Box
from anchorcomp.config.settings import Settings
from anchorcomp.data.anchor_table import iter_photos
from anchorcomp.data.images import read_trimmed_image
from anchorcomp.detectors.subject import SHORT_SIDE, load_subject_detector
from anchorcomp.utils.fingerprint import is_well_formed
from anchorcomp.utils.io import read_json, remove_path, write_json
from anchorcomp.utils.progress import Progress

VERSION = 1
SUBJECTS_DIRECTORY = "subjects"
_CHUNK_SIZE = 64  # photos in memory


def detect_shard(
    settings: Settings, detector_digest: str, shard_index: int, shard_count: int, progress: Progress
) -> Path:
    """Detect the subjects of the shard's photos that have no stored result. Return the shard's file."""
    output_directory = settings.output_directory
    files = {
        photo.sha: photo.file
        for photo in iter_photos(output_directory)
        if int(photo.sha, 16) % shard_count == shard_index
    }
    intact_paths = filter(
        is_well_formed, _list_shard_paths(output_directory)
    )  # a truncated file is detected again
    boxes = {sha: box for sha, box in _read_shards(intact_paths, detector_digest) if sha in files}
    pending, stored_count = [sha for sha in files if sha not in boxes], len(boxes)
    for shas in batched(pending, _CHUNK_SIZE):
        images = [read_trimmed_image(settings.photo_directory / files[sha], SHORT_SIDE) for sha in shas]
        boxes |= zip(shas, load_subject_detector(settings.subject.detector)(images), strict=True)
        progress("photos", len(boxes) - stored_count, len(pending))
    progress.log(f"ran the subject detector on {len(pending)} of {len(files)} photos")
    path = _get_shard_path(output_directory, shard_index, shard_count)
    rows = {sha: box and " ".join(f"{value:.5f}" for value in astuple(box)) for sha, box in boxes.items()}
    write_json(path, {"detector": detector_digest, "subjects": rows}, version=VERSION)
    return path


def remove_other_shards(output_directory: Path, shard_count: int) -> None:
    """Delete the files that were written for another `shard_count`."""
    for path in set(_list_shard_paths(output_directory)) - {
        _get_shard_path(output_directory, index, shard_count) for index in range(shard_count)
    }:
        remove_path(path)


def _get_shard_path(output_directory: Path, shard_index: int, shard_count: int) -> Path:
    return output_directory / SUBJECTS_DIRECTORY / f"{shard_index:03d}-of-{shard_count:03d}.json"


def read_detections(output_directory: Path, detector_digest: str) -> Iterator[tuple[str, Box | None]]:
    """Yield (photo SHA, subject) for each stored result of the detector with `detector_digest`."""
    return _read_shards(_list_shard_paths(output_directory), detector_digest)


def _list_shard_paths(output_directory: Path) -> list[Path]:
    return sorted(
        path
        for path in (output_directory / SUBJECTS_DIRECTORY).glob("*.json")
        if re.fullmatch(r"\d{3,}-of-\d{3,}", path.stem)
    )


def _read_shards(paths: Iterable[Path], detector_digest: str) -> Iterator[tuple[str, Box | None]]:
    for path in paths:
        content = read_json(path, version=VERSION)
        if content["detector"] == detector_digest:
            for sha, row in content["subjects"].items():
                yield sha, Box(*map(float, row.split())) if row else None
