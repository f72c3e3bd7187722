"""The image sets that evaluate a refiner, and their scores.

Each set is a directory under `<out>/refined`. A test case has the same file name in every set.
"""

__lazy_modules__ = [
    "cv2",
    "numpy",
    "PIL",
    "anchorcomp.data.anchor_table",
    "anchorcomp.data.annotations.store",
    "anchorcomp.data.images",
    "anchorcomp.evaluation.scores",
    "anchorcomp.evaluation.scoring",
    "anchorcomp.sampling.metadata",
]

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from anchorcomp.config.settings import Settings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.annotations.store import read_experiment_photos
from anchorcomp.data.images import read_center_crop, read_image
from anchorcomp.evaluation.scores import Scores, create_empty_features, read_scores
from anchorcomp.evaluation.scoring import detect_horizons
from anchorcomp.evaluation.suites import Shard, get_scores_path
from anchorcomp.sampling.metadata import read_metadata, write_image
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import atomic_write
from anchorcomp.utils.progress import Progress

PHOTOS, GENERATED = "photos", "generated"  # the sources of input images
# The input images; the photos among them before halving; and other photos of that size.
INPUT, ORIGINAL, REFERENCE = SOURCE_SETS = ("input", "original", "reference")
BICUBIC = "bicubic"
_BATCH_SIZE = 8

type Case = tuple[np.ndarray, dict[str, Any]]  # an image, with its source, number, series, prompt and seed


def get_set_directory(output_directory: Path, name: str) -> Path:
    return output_directory / "refined" / name


def get_set_scores_path(output_directory: Path, name: str) -> Path:
    return get_scores_path(output_directory / "refined", name)


def list_set_files(directory: Path) -> list[Path]:
    patterns = (f"{source}-[0-9][0-9][0-9][0-9].png" for source in (PHOTOS, GENERATED))
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def halve_image(rgb: np.ndarray) -> np.ndarray:
    """Return `rgb` at half its size, as the refiner's input in training and in evaluation."""
    size = rgb.shape[1] // 2, rgb.shape[0] // 2
    return np.array(Image.fromarray(rgb).resize(size, Image.Resampling.LANCZOS))


def read_case(path: Path) -> Case:
    metadata = read_metadata(path)
    require("source" in metadata, f"{path} is damaged. Delete it, and run `anchorcomp all` to recreate it.")
    return read_image(path), metadata


def write_set(directory: Path, cases: Iterable[Case], case_count: int, progress: Progress) -> list[Path]:
    """Replace `directory` with `cases`, atomically. Return it and its files."""
    with atomic_write(directory) as temporary_path:
        temporary_path.mkdir()
        for done, (rgb, metadata) in enumerate(cases, 1):
            write_image(temporary_path / f"{metadata['source']}-{metadata['number']:04d}.png", rgb, metadata)
            progress(f"{directory.name} images", done, case_count)
    return [directory, *list_set_files(directory)]


def write_cases(settings: Settings, shards: Sequence[Shard], progress: Progress) -> list[Path]:
    """Write the input, original and reference sets, and return their paths.

    Generated inputs come from `shards`, which belong to one suite. Photos come from the held-out photos that
    are at least as large as an upscaled image.
    """
    max_count = settings.refine.pictures
    width, height = 2 * settings.generate.width, 2 * settings.generate.height
    photos = [
        photo
        for photo in sorted(read_experiment_photos(settings), key=lambda photo: photo.sha)
        if photo.split == "val" and photo.width >= width and photo.height >= height
    ]
    photo_count = min(max_count, len(photos) // 2)
    originals, references = photos[:photo_count], photos[photo_count : photo_count + 2 * max_count]
    samples = [(shard, sample) for shard in shards for sample in shard.list_samples()]
    indices = np.linspace(0, len(samples) - 1, min(max_count, len(samples))).round().astype(int)

    def iter_photo_cases(selected: Sequence[Photo]) -> Iterator[Case]:
        for number, photo in enumerate(selected):
            rgb = read_center_crop(settings.photo_directory / photo.file, (width, height))
            yield rgb, _create_metadata(PHOTOS, number, number, photo.caption, number)

    generated = (
        (
            read_image(settings.output_directory / shard.get_image_path(sample)),
            _create_metadata(GENERATED, number, sample.series, sample.prompt, sample.seed),
        )
        for number, (shard, sample) in enumerate(samples[index] for index in indices)
    )
    halved = ((halve_image(rgb), metadata) for rgb, metadata in iter_photo_cases(originals))
    sets = {
        INPUT: (chain(halved, generated), photo_count + len(indices)),
        ORIGINAL: (iter_photo_cases(originals), photo_count),
        REFERENCE: (iter_photo_cases(references), len(references)),
    }
    return [
        path
        for name, (cases, case_count) in sets.items()
        for path in write_set(get_set_directory(settings.output_directory, name), cases, case_count, progress)
    ]


def score_set(settings: Settings, name: str, progress: Progress) -> Scores:
    """Return a row and a feature vector for each image of the set `name`."""
    paths = list_set_files(get_set_directory(settings.output_directory, name))
    rows, features = [], []
    for batch in batched(paths, _BATCH_SIZE):
        images, batch_metadata = zip(*map(read_case, batch), strict=True)
        detections, batch_features = detect_horizons(settings.evaluate.judge, images)
        features.append(batch_features)
        for path, rgb, metadata, detection in zip(batch, images, batch_metadata, detections, strict=True):
            row = {"file": path.name, "source": metadata["source"], "series": metadata["series"]}
            row |= {"horizon_y": detection.anchor.horizon_y, "horizon_conf": detection.anchor.horizon_conf}
            if metadata["source"] == PHOTOS and name not in SOURCE_SETS:
                original, _ = read_case(get_set_directory(settings.output_directory, ORIGINAL) / path.name)
                row["psnr"] = cv2.PSNR(rgb, original)
            rows.append(row)
        progress("images", len(rows), len(paths))
    return Scores(rows, np.concatenate(features) if features else create_empty_features())


def read_set_scores(output_directory: Path, name: str) -> Scores:
    return read_scores(get_set_scores_path(output_directory, name))


def _create_metadata(source: str, number: int, series: int, prompt: str, seed: int) -> dict[str, Any]:
    return {"source": source, "number": number, "series": series, "prompt": prompt, "seed": seed}
