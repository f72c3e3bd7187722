"""Zero-shot CLIP classification of photos with no other category. Extraction never downloads the weights."""

__lazy_modules__ = ["open_clip", "torch", "PIL", "anchorcomp.data.images"]

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from zlib import crc32

import open_clip
import torch
from PIL import Image

from anchorcomp.config.data import NONE, ExtractSettings
from anchorcomp.data.categories import list_categories
from anchorcomp.data.images import read_trimmed_image
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.hub import Download
from anchorcomp.utils.io import compute_digest

_WEIGHTS_FILE = "open_clip_model.safetensors"
_PROMPT = "a landscape photograph of {}"
_BATCH_SIZE = 8
_DECODED_SIDE = 336


def find_weights(settings: ExtractSettings) -> Path | None:
    """Return the local file of `extract.clip_weights`, or None if it is not downloaded or not needed."""
    source = settings.clip_weights
    if source == NONE or len(list_categories(settings)) < 2:
        return None
    if Path(source).is_file():
        return Path(source)
    require(
        source.count("/") == 1 and not source.endswith((".safetensors", ".bin", ".pt", ".pth")),
        f"extract.clip_weights={source} is not a file, a hub name or {NONE}.",
    )
    with suppress(UserError):
        return _create_download(settings).find_directory(_WEIGHTS_FILE) / _WEIGHTS_FILE
    return None


def fetch_weights(settings: ExtractSettings) -> None:
    """Download `extract.clip_weights` unless it is local or `none`."""
    if settings.clip_weights != NONE and not find_weights(settings):
        download = _create_download(settings)
        download.fetch(lambda: download.find_directory(_WEIGHTS_FILE))


def _create_download(settings: ExtractSettings) -> Download:
    advice = f"To extract without CLIP, set extract.clip_weights={NONE}."
    return Download("extract.clip_weights", settings.clip_weights, [_WEIGHTS_FILE], advice)


def compute_classifier_digest(weights_path: Path, settings: ExtractSettings) -> str:
    """Return a digest of all that the predictions depend on. It samples the weights, which are large."""
    with weights_path.open("rb") as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(size // 2)
        sample = crc32(file.read(1 << 16))
    return compute_digest(
        settings.clip_model, weights_path.resolve().name, size, sample, _PROMPT, list_categories(settings)
    )


def classify_photos(
    paths: Sequence[Path], weights_path: Path, settings: ExtractSettings, cpu_count: int
) -> Iterator[tuple[str, float]]:
    """Yield the most probable of `extract.categories` for each of `paths`, with its probability."""
    torch.set_num_threads(cpu_count)
    try:
        model, _, preprocess = open_clip.create_model_and_transforms(
            settings.clip_model, pretrained=str(weights_path)
        )
    except Exception as error:  # torch, safetensors and pickle raise unrelated types
        raise UserError(
            f"{weights_path} does not hold weights for extract.clip_model={settings.clip_model} "
            f"({str(error).splitlines()[0]}). Correct extract.clip_model, or set extract.clip_weights={NONE}."
        ) from error
    model.eval().requires_grad_(False)
    categories = list_categories(settings)
    tokens = open_clip.get_tokenizer(settings.clip_model)([_PROMPT.format(name) for name in categories])
    text_features = model.encode_text(tokens, normalize=True)  # [C, D]
    images = (preprocess(Image.fromarray(read_trimmed_image(path, _DECODED_SIDE))) for path in paths)
    for batch in batched(images, _BATCH_SIZE):
        image_features = model.encode_image(torch.stack(batch), normalize=True)  # [B, D]
        best = (model.logit_scale.exp() * image_features @ text_features.T).softmax(dim=1).max(dim=1)
        yield from zip([categories[index] for index in best.indices], best.values.tolist(), strict=True)
