"""Encodes the training photos and their captions once, for all adapters to use."""

__lazy_modules__ = [
    "anchorcomp.data.annotations.store",
    "anchorcomp.model.base",
    "anchorcomp.training.cache",
]

from dataclasses import replace
from pathlib import Path
from typing import Any

from anchorcomp.config.settings import Settings
from anchorcomp.config.training import TrainSettings
from anchorcomp.data.annotations.store import iter_experiment_photos
from anchorcomp.model.base import Base
from anchorcomp.model.checkpoint import compute_base_digest
from anchorcomp.stages.extract import Extraction
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.training.cache import format_prompt, write_shard
from anchorcomp.training.shared_cache import fetch_shard, publish_shard
from anchorcomp.utils.io import compute_digest

_ENCODING_KEYS = ("width", "height", "zoom", "caption_prefix", "caption_suffix")  # of `train.`


def get_encoding_overrides(settings: Settings, train: TrainSettings) -> dict[str, Any]:
    """Return the values of a variant's `train` that need another encoding than the experiment's."""
    values = {key: getattr(train, key) for key in _ENCODING_KEYS}
    return {key: value for key, value in values.items() if value != getattr(settings.train, key)}


def plan_encoding(
    settings: Settings,
    overrides: dict[str, Any],
    extraction: Extraction,
    base_digest: str,
    base_steps: tuple[Step, ...],
) -> Step:
    """A photo's shard depends on its content, so adding photos moves few of the others."""
    train = replace(settings.train, **overrides)
    suffix = f"-{compute_digest(overrides)[:8]}" if overrides else ""
    directory = f"cache/{compute_digest(base_digest, train.width, train.height, train.zoom)}"
    inputs = compute_digest(directory, extraction.digest, train.caption_prefix, train.caption_suffix)
    shard_count = 1 << (max(extraction.photo_count - 1, 0) // train.shard_size).bit_length()
    tasks = []
    for index in range(shard_count):
        shard = f"{index:05d}{suffix}"
        args = {"file": f"{directory}/{shard}.safetensors", "index": index, "shards": shard_count}
        args |= {"train": overrides} if overrides else {}
        tasks.append(Task("encode", shard, compute_digest(inputs, args), args))
    return Step(f"encode{suffix}", tuple(tasks), (extraction.steps[-1], *base_steps), gpu=True)


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    return [settings.output_directory / task.args["file"]]


def run_encoding(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    """Encode one shard, reusing what the experiment's cache and the shared `cache=` hold."""
    train, (path,) = replace(settings.train, **task.args.get("train", {})), list_outputs(settings, task)
    photos = [
        photo
        for photo in iter_experiment_photos(settings)
        if photo.split == "train" and int(photo.sha, 16) % task.args["shards"] == task.args["index"]
    ]
    content_digest = compute_digest(
        sorted((photo.sha, format_prompt(photo.caption, train)) for photo in photos)
    )
    shared_directory = _get_shared_directory(settings, train)
    if shared_directory and fetch_shard(shared_directory, content_digest, path):
        context.progress.log(f"Reused a shard of {len(photos)} photos from cache={settings.cache}.")
        return [path]
    base = Base(
        settings.base_source,
        offload=settings.offload,
        quantization=settings.quantization,
        vae_precision=settings.vae_precision,
    )
    write_shard(path, photos, settings.photo_directory, base, train, context.progress, shared_directory)
    if shared_directory:
        publish_shard(shared_directory, content_digest, path)
    return [path]


def _get_shared_directory(settings: Settings, train: TrainSettings) -> Path | None:
    """The key has the base's weights, since two small bases with equal settings can differ on GPUs."""
    if not settings.cache:
        return None
    base_digest = compute_base_digest(settings.base_source)
    if settings.quantization:
        base_digest = compute_digest(base_digest, settings.quantization)
    if settings.vae_precision != "fp32":  # other experiments did not request these latents
        base_digest = compute_digest(base_digest, settings.vae_precision)
    return Path(settings.cache, compute_digest(base_digest, train.width, train.height, train.zoom))
