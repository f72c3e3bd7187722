"""Plans the numbered images of `draw --prompts` and `--count`, and finds those that are finished."""

__lazy_modules__ = ["anchorcomp.compose.loading", "anchorcomp.steering.pretrained"]

import itertools
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from anchorcomp.compose.loading import resolve_order
from anchorcomp.compose.orders import Order
from anchorcomp.compose.outputs import check_output_paths, get_sibling_path
from anchorcomp.compose.prompt_file import PromptRow
from anchorcomp.compose.reference import read_reference
from anchorcomp.sampling.metadata import GenerationRequest, ImageMetadata, check_ranges, read_metadata
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.steering.serialization import AdapterConfig
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.fingerprint import compute_file_sha
from anchorcomp.utils.io import compute_digest

DIGEST_KEY = "request_digest"  # in an image's record
MAX_BATCH_IMAGES = 100_000  # in one command
_BATCH_PIXELS, _MAX_DEFAULT_BATCH_SIZE = 2**21, 8
_RANDOM_SEED_LIMIT = 10**6
# A column -> the options that its cell replaces besides its own, because they cannot be combined with it.
_REPLACED_OPTIONS = {"like": ("horizon", "skyline"), "horizon": ("like",), "skyline": ("like",)}


@dataclass(frozen=True)
class PlannedRow:
    location: str
    order: Order  # of its first image; the others' seeds count up
    has_fixed_seed: bool
    paths: list[Path]


@dataclass(frozen=True)
class PendingImage:
    path: Path
    request: GenerationRequest
    digest: str  # of everything that the image depends on, except its seed


def select_random_seed() -> int:
    return secrets.randbelow(_RANDOM_SEED_LIMIT)


def plan_rows(
    rows: Sequence[PromptRow], defaults: Mapping[str, Any], config: AdapterConfig, count: int, out: Path
) -> list[PlannedRow]:
    """Check each row, whose cells replace `defaults`, and name its `count` images. This needs no torch."""
    require(
        1 <= count * len(rows) <= MAX_BATCH_IMAGES,
        f"--count {count} with {len(rows):,} prompt(s) must give 1 to {MAX_BATCH_IMAGES:,} images.",
    )
    first_seed, read_cached_reference = defaults.get("seed", select_random_seed()), cache(read_reference)
    planned = []
    for index, row in enumerate(rows):
        fields = {**defaults, "seed": first_seed + index * count}
        for name, replaced_names in _REPLACED_OPTIONS.items():
            if name in row.fields:
                fields |= dict.fromkeys(replaced_names)
        fields |= row.fields
        with _locate_errors(row.location):
            photo = fields.pop("like", None)
            order = Order(**fields, spare_seeds=0)
            check_ranges(seed=order.seed + count - 1)
            size = order.compute_size(config.width, config.height)
            order = replace(order, like=read_cached_reference(photo, *size)) if photo else order
        if not row.location:
            labels = [f"{number:04d}" for number in range(1, count + 1)]
        else:
            labels = [f"{index + 1:04d}" + f"-{number}" * (count > 1) for number in range(1, count + 1)]
        is_prefix = out.suffix.lower() == ".png"
        paths = [get_sibling_path(out, label) if is_prefix else out / f"{label}.png" for label in labels]
        planned.append(PlannedRow(row.location, order, "seed" in defaults or "seed" in row.fields, paths))
    return planned


def check_existing_files(rows: Sequence[PlannedRow], *, overwrite: bool) -> None:
    """Raise UserError if a path cannot be written, or holds a file that no batch wrote."""
    paths = (path for row in rows for path in row.paths)
    check_output_paths((path for path in paths if DIGEST_KEY not in read_metadata(path)), overwrite=overwrite)


def list_pending_images(
    rows: Sequence[PlannedRow], adapter: "PretrainedAdapter", weights_digest: str, *, overwrite: bool
) -> tuple[list[PendingImage], int]:
    """Return the images to generate, and the number of finished ones.

    Raise UserError if an existing image is of another request, unless `overwrite` is true.
    """
    pending, finished_count, compute_cached_sha = [], 0, cache(compute_file_sha)
    for row in rows:
        with _locate_errors(row.location):
            request = resolve_order(row.order, adapter)
        record = ImageMetadata(request=replace(request, seed=0, image=None), base="").to_record()
        image = request.image and (compute_cached_sha(Path(request.image)), request.image_strength)
        digest = compute_digest(record, image, weights_digest)
        for seed, path in enumerate(row.paths, request.seed):
            if overwrite or not os.path.lexists(path):
                pending.append(PendingImage(path, replace(request, seed=seed), digest))
                continue
            existing = read_metadata(path)
            require(
                existing.get(DIGEST_KEY) == digest and (existing["seed"] == seed or not row.has_fixed_seed),
                f"{path} exists, and has another prompt, seed, option or model than "
                f"{row.location or 'this command'} requests. Delete it, choose another --out, or add "
                "--overwrite.",
            )
            finished_count += 1
    return pending, finished_count


def group_batches(images: Sequence[PendingImage], batch_size: int | None) -> list[Sequence[PendingImage]]:
    """Group the images that can share a denoising loop. `batch_size` defaults to about two megapixels."""
    groups: dict[str, list[PendingImage]] = {}
    for image in images:
        request, composition = image.request, image.request.composition
        is_requested = bool(composition.anchor or composition.subject or composition.layout)
        shared = replace(request, prompt="", seed=0, composition=None, image=None)  # type: ignore[arg-type]
        groups.setdefault(
            repr((shared, is_requested, bool(request.image), abs(float(composition.tilt)))), []
        ).append(image)
    batches: list[Sequence[PendingImage]] = []
    for group in groups.values():
        pixel_count = group[0].request.width * group[0].request.height
        default_size = min(max(_BATCH_PIXELS // pixel_count, 1), _MAX_DEFAULT_BATCH_SIZE)
        batches += itertools.batched(group, batch_size or default_size)
    return batches


@contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}" if location else str(error)) from error
