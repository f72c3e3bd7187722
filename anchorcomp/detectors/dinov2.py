"""The frozen DINOv2 backbone, loaded once for the evaluator and for whole-image features."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Dinov2Model

from anchorcomp.detectors.assets import DINOV2_DOWNLOAD
from anchorcomp.detectors.saliency import resize_image
from anchorcomp.utils.device import get_default_device

SIZE = 224
WIDTH = 384
LAYERS = (3, 6, 9, 12)
_BATCH_SIZE = 16


@cache
def load_backbone() -> Dinov2Model:
    """Return the backbone on the default device, downloading it only if it is not cached."""
    directory = DINOV2_DOWNLOAD.fetch(lambda: DINOV2_DOWNLOAD.find_directory(*DINOV2_DOWNLOAD.files))
    model = Dinov2Model.from_pretrained(directory, dtype=torch.float32)
    return model.to(get_default_device()).requires_grad_(False).eval()


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Standardize `pixels`, [B, 3, H, W] in 0..1, with ImageNet's mean and standard deviation."""
    mean = pixels.new_tensor([[[0.485]], [[0.456]], [[0.406]]])
    std = pixels.new_tensor([[[0.229]], [[0.224]], [[0.225]]])
    return (pixels - mean) / std


def iter_batches(images: Sequence[np.ndarray]) -> Iterator[Tensor]:
    """Resize uint8 [H, W, 3] `images` and yield them as [B, 3, SIZE, SIZE] in 0..1, on the device."""
    for chunk in batched(images, _BATCH_SIZE):
        batch = np.stack([resize_image(rgb, SIZE, SIZE) for rgb in chunk])
        yield torch.from_numpy(batch).to(load_backbone().device).permute(0, 3, 1, 2) / 255


@torch.no_grad()
def encode_pixels(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the class tokens [B, WIDTH] and patch features [B, C, 16, 16] of [B, 3, SIZE, SIZE] `pixels`.

    The patch features are those of `LAYERS`, concatenated along the channels.
    """
    output = load_backbone()(normalize_pixels(pixels), output_hidden_states=True)
    patches = torch.cat(
        [F.layer_norm(output.hidden_states[layer][:, 1:], [WIDTH]) for layer in LAYERS], dim=2
    )
    return output.pooler_output, patches.unflatten(1, (16, 16)).permute(0, 3, 1, 2)


def compute_image_features(images: Sequence[np.ndarray]) -> np.ndarray:
    """Return the class token of each of `images` as float32 [N, WIDTH]."""
    tokens = [token for pixels in iter_batches(images) for token in encode_pixels(pixels)[0].cpu().numpy()]
    return np.array(tokens, np.float32).reshape(-1, WIDTH)
