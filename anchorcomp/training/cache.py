"""The cache of latents and prompt embeddings. Each is computed once and keyed by its content."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from anchorcomp.config.training import TrainSettings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.model.base import Base
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.training.views import list_views, read_views
from anchorcomp.utils.concurrency import map_ahead
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import atomic_write, compute_digest
from anchorcomp.utils.progress import Progress

VERSION = "1"
_MAX_READER_THREADS = 8  # each can hold a photo at its full size


def format_prompt(caption: str, train: TrainSettings) -> str:
    """Return `caption` between `train.caption_prefix` and `train.caption_suffix`."""
    if train.caption_suffix:
        caption = caption.removesuffix(".")
    return f"{train.caption_prefix}{caption}{train.caption_suffix}"


class EncodingCache:
    """Reads the shards `paths` through memory maps, so that memory use does not grow with the photo count."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._shard_by_key: dict[str, Any] = {}
        self._directory: Path | None = None
        for path in paths:
            self.add_shard(path)

    def add_shard(self, path: Path) -> None:
        """Index the entries of `path`. Raise UserError if it is damaged or has another format version."""
        try:
            shard = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"The cache shard {path} is unreadable ({error}). Delete it and run the command again."
            ) from error
        version = (shard.metadata() or {}).get("version")
        require(
            version == VERSION,
            f"The cache shard {path} has format version {version}, and this release reads version {VERSION}. "
            "Upgrade anchorcomp, or delete it and run the command again.",
        )
        self._shard_by_key |= dict.fromkeys(shard.keys(), shard)
        self._directory = path.parent

    def __contains__(self, key: str) -> bool:
        return key in self._shard_by_key

    def read_tensor(self, key: str, description: str) -> Tensor:
        if key not in self:
            raise UserError(
                f"The cache {self._directory} has no entry for {description}. "
                "Delete that directory and run the command again."
            )
        return self._shard_by_key[key].get_tensor(key)

    def read_latent(self, photo: Photo, view_index: int) -> Tensor:
        """Return the mean and standard deviation of a view's latent: [2, C, h, w]."""
        return self.read_tensor(_format_latent_key(photo, view_index), photo.file)

    def read_prompt(self, prompt: str) -> PromptEmbeddings:
        """Return the float32 embedding of `prompt`, as a batch of one."""
        tokens_key, pooled_key = _format_prompt_keys(prompt)
        description = f"the prompt {prompt!r}"
        pooled = self.read_tensor(pooled_key, description).float()[None] if pooled_key in self else None
        return PromptEmbeddings.from_tokens([self.read_tensor(tokens_key, description).float()], pooled)


def write_shard(
    path: Path,
    photos: Sequence[Photo],
    photo_directory: Path,
    base: Base,
    train: TrainSettings,
    progress: Progress,
    shared_directory: Path | None = None,
) -> None:
    """Encode `photos` and their captions to `path`, reusing shards beside it and in `shared_directory`."""
    base.checkpoint.check_size("train.width x train.height", train.width, train.height)
    existing = EncodingCache()
    directories = filter(None, (shared_directory, path.parent))
    for shard_path in (file for directory in directories for file in directory.glob("[0-9a-f]*.safetensors")):
        try:
            existing.add_shard(shard_path)
        except UserError:
            progress.log(f"Not reusing {shard_path}: it is damaged or has another format version.")
    entries: dict[str, Tensor] = {}
    missing: dict[tuple[tuple[int, int], ...], list[Photo]] = {}  # by the sizes of their views
    for photo in photos:
        sizes = tuple((view.width, view.height) for view in list_views(photo, train, base.downscale))
        keys = [_format_latent_key(photo, index) for index in range(len(sizes))]
        if all(key in existing for key in keys):
            entries |= {key: existing.read_tensor(key, photo.file) for key in keys}
        else:
            missing.setdefault(sizes, []).append(photo)
    batches = [
        batch
        for sizes, group in missing.items()
        for batch in batched(group, max(base.max_encoded_pixels // max(map(math.prod, sizes)), 1))
    ]
    reused_count, encoded_count = len(photos) - sum(map(len, batches)), 0
    progress("photos", reused_count, len(photos), encoded=0)
    for batch, latents_by_view in _encode_batches(batches, photo_directory, base, train):
        for view_index, latents in enumerate(latents_by_view):
            for photo, latent in zip(batch, latents, strict=True):
                entries[_format_latent_key(photo, view_index)] = _convert_to_half(latent, base, photo.file)
        encoded_count += len(batch)
        progress("photos", reused_count + encoded_count, len(photos), encoded=encoded_count)
    for prompt in {"", *(format_prompt(photo.caption, train) for photo in photos)}:
        prompt_keys = _format_prompt_keys(prompt)
        embedding = (
            existing.read_prompt(prompt) if prompt_keys[0] in existing else base.encode_prompt([prompt])
        )
        for key, tensor in zip(prompt_keys, (embedding.list_tokens()[0], embedding.pooled[0]), strict=True):
            if tensor.numel():
                entries[key] = _convert_to_half(tensor, base, f"the prompt {prompt!r}")
    with atomic_write(path) as temporary_path:
        save_file(entries, temporary_path, {"version": VERSION})


def _encode_batches(
    batches: Sequence[Sequence[Photo]], photo_directory: Path, base: Base, train: TrainSettings
) -> Iterator[tuple[Sequence[Photo], list[Tensor]]]:
    """Yield each batch with [B, 2, C, h, w] for each of its views. Threads read the next batches."""

    def read_batch(batch: Sequence[Photo]) -> list[np.ndarray]:
        views = (read_views(photo_directory, photo, train, base.downscale) for photo in batch)
        return [np.stack(images) for images in zip(*views, strict=True)]

    thread_count = min(torch.get_num_threads(), _MAX_READER_THREADS)
    for batch, views in zip(batches, map_ahead(read_batch, batches, thread_count, thread_count), strict=True):
        yield batch, [base.encode_images(images).cpu() for images in views]


def _format_latent_key(photo: Photo, view_index: int) -> str:
    return f"latent.{photo.sha}.{view_index}"


def _format_prompt_keys(prompt: str) -> tuple[str, str]:
    """Return the keys of the tokens and of the pooled embedding, which some families lack."""
    digest = compute_digest(prompt)
    return f"text.{digest}", f"pooled.{digest}"


def _convert_to_half(tensor: Tensor, base: Base, description: str) -> Tensor:
    """Return `tensor` in float16, or in bfloat16 if it exceeds that range, as a language model's can."""
    tensor = tensor.cpu()
    magnitude = float(tensor.abs().max())  # NaN if any value is
    require(
        math.isfinite(magnitude),
        f"base={base.source} encodes {description} to values that are not finite. Check the base's weights.",
    )
    fits_float16 = magnitude <= torch.finfo(torch.float16).max
    return tensor.to(torch.float16 if fits_float16 else torch.bfloat16).contiguous()
