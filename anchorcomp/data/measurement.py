"""Measures photos in parallel, with one thread per worker process."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

import cv2
from joblib import Parallel, delayed, parallel_config

from anchorcomp.data.images import UnreadableImageError, decode_photo
from anchorcomp.data.records import Measurement
from anchorcomp.data.split import compute_perceptual_hash
from anchorcomp.detectors.registry import load_detector

MIN_SIDE = 16
_MIN_PHOTOS_PER_WORKER = 64  # measuring fewer takes less time than starting a worker


def measure_photo(path: Path, detector_name: str) -> Measurement:
    """Run the detector `detector_name` on `path`. The result's `problem` says why a file is unusable."""
    detector = load_detector(detector_name)
    try:
        photo = decode_photo(path, detector.min_side)
    except UnreadableImageError as error:
        return Measurement(problem=error.reason)
    if min(photo.width, photo.height) < MIN_SIDE:
        return Measurement(problem=f"it has a side of under {MIN_SIDE} pixels")
    detection = detector(photo.rgb)
    return Measurement(
        width=photo.width,
        height=photo.height,
        anchor=tuple(map(float, astuple(detection.anchor))),
        skyline=tuple(round(y, 4) for y in detection.skyline.tolist()),
        perceptual_hash=compute_perceptual_hash(photo.rgb),
    )


def measure_photos(paths: Sequence[Path], detector_name: str, cpu_count: int) -> Iterator[Measurement]:
    """Yield the measurements in the order of `paths`, using at most `cpu_count` cores."""
    worker_count = max(1, min(cpu_count, len(paths) // _MIN_PHOTOS_PER_WORKER))
    with parallel_config("loky", inner_max_num_threads=1):
        parallel = Parallel(worker_count, return_as="generator")
        yield from parallel(delayed(_measure_on_one_thread)(path, detector_name) for path in paths)


def _measure_on_one_thread(path: Path, detector_name: str) -> Measurement:
    cv2.setNumThreads(1)  # OpenCV ignores OMP_NUM_THREADS, and workers do not inherit this setting
    return measure_photo(path, detector_name)
