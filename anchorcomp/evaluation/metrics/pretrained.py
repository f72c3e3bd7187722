"""The papers' metrics that need weights: CLIP score through open_clip, and NIQE and FID through pyiqa."""

__lazy_modules__ = ["open_clip", "torch", "safetensors.torch", "anchorcomp.utils.device"]

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import load_file

from anchorcomp.evaluation.metrics.custom import Metric
from anchorcomp.evaluation.suites import EvaluationSample
from anchorcomp.utils.device import get_default_device

type FeatureExtractor = Callable[[Sequence[np.ndarray]], np.ndarray]  # uint8 [H, W, 3] each -> float32 [N, D]


def load_clip(path: str, architecture: str) -> Metric:
    """Return the cosine similarity of the prompt and the image's central square, by the weights at `path`."""
    device = get_default_device()
    model, transform = open_clip.create_model_from_pretrained(architecture, path, device=device)
    model.eval()
    tokenizer = open_clip.get_tokenizer(architecture)

    @torch.inference_mode()
    def compute_clip_score(rgb: np.ndarray, sample: EvaluationSample) -> float:
        image = model.encode_image(transform(Image.fromarray(rgb))[None].to(device), normalize=True)
        text = model.encode_text(tokenizer([sample.prompt]).to(device), normalize=True)
        return float((image * text).sum())

    return compute_clip_score


def load_niqe(path: str) -> Metric:
    """Return NIQE with the parameters in the .mat file `path`."""
    model = import_module("pyiqa").create_metric("niqe", pretrained_model_path=path)
    return lambda rgb, _: float(model(torch.tensor(rgb).permute(2, 0, 1)[None] / 255))


def load_inception(path: str) -> FeatureExtractor:
    """Return an extractor of Inception's 2,048 pooled features, after a bilinear resize as in pytorch-fid."""

    def load_weights(network: Any, _url: str) -> None:
        is_safetensors = path.endswith(".safetensors")
        network.load_state_dict(load_file(path) if is_safetensors else torch.load(path, weights_only=True))

    inception, device = import_module("pyiqa.archs.inception"), get_default_device()
    with patch.object(inception, "load_pretrained_network", load_weights):  # it downloads, and runs pickles
        model = inception.InceptionV3().to(device).eval()

    @torch.inference_mode()
    def extract_features(images: Sequence[np.ndarray]) -> np.ndarray:
        pixels = torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2) / 255
        return model(pixels, resize_input=True, normalize_input=True)[0].flatten(1).cpu().numpy()

    return extract_features


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the distance (Heusel et al., 2017) between Gaussians fitted to two [N, D] sets, with N >= 2.

    With covariances A'A and B'B, the trace of their product's square root is the sum of the singular values
    of AB'. That needs no matrix square root, and holds with fewer samples than features.
    """
    means = [features.mean(axis=0, dtype=float) for features in (first, second)]
    a, b = (
        np.asarray(np.linalg.qr((features - mean) / np.sqrt(len(features) - 1), mode="r"))
        for features, mean in zip((first, second), means, strict=True)
    )
    covariance_term = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return float(np.square(means[0] - means[1]).sum() + covariance_term)
