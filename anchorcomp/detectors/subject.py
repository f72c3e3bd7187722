"""Detects an image's subject with a DETR-family object detector. Importing this module loads no torch."""

__lazy_modules__ = ["torch", "transformers", "anchorcomp.detectors.saliency", "anchorcomp.utils.device"]

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModelForObjectDetection, logging

from anchorcomp.composition.types import Box
from anchorcomp.detectors.saliency import resize_image
from anchorcomp.utils.device import get_default_device
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.fingerprint import compute_file_sha
from anchorcomp.utils.hub import Download
from anchorcomp.utils.io import compute_digest

METHOD = 1  # increment when an image would get a different subject
SHORT_SIDE = 480  # the smallest that DETR was trained at
MIN_SCORE = 0.7
MIN_AREA, MAX_AREA = 0.002, 0.8  # fractions of the frame; excludes details and the background
_MAX_LONG_SIDE, _STRIDE, _BATCH_SIZE = 800, 32, 8
_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


def select_subject(corners: np.ndarray, scores: np.ndarray) -> Box | None:
    """Return the box with the highest score times area among those within the score and area limits.

    `corners` is [N, 4] in fractions of the frame, and `scores` is [N].
    """
    edges = corners.clip(0, 1)
    areas = (edges[:, 2:] - edges[:, :2]).prod(axis=1)
    priority = scores * areas * (scores >= MIN_SCORE) * (areas >= MIN_AREA) * (areas <= MAX_AREA)
    return Box.from_edges(*edges[priority.argmax()].tolist()) if priority.any() else None


class SubjectDetector:
    def __init__(self, directory: Path) -> None:
        logging.disable_progress_bar()
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # suppresses a list of DETR's unused counters
        try:
            self._processor = AutoImageProcessor.from_pretrained(directory)
            model, loading_info = AutoModelForObjectDetection.from_pretrained(
                directory, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"subject.detector: {directory} is not an object detector ({cause})") from error
        finally:
            logging.set_verbosity(verbosity)
        missing_count = len(loading_info["missing_keys"])
        require(
            not missing_count,
            f"subject.detector: {directory} lacks {missing_count} of its weights. Save it again.",
        )
        self._model = model.to(get_default_device()).eval()

    def __call__(self, images: Sequence[np.ndarray]) -> list[Box | None]:
        """Return the subject of each uint8 [H, W, 3] image. Images are batched by size, to avoid padding."""
        indices_by_size = defaultdict(list)
        for index, rgb in enumerate(images):
            indices_by_size[_compute_input_size(rgb)].append(index)
        boxes: dict[int, Box | None] = {}
        for size, indices in indices_by_size.items():
            for batch in batched(indices, _BATCH_SIZE):
                boxes |= zip(batch, self._detect_batch([images[i] for i in batch], size), strict=True)
        return [boxes[index] for index in range(len(images))]

    def _detect_batch(self, images: Sequence[np.ndarray], size: tuple[int, int]) -> list[Box | None]:
        resized = [resize_image(rgb, *size) for rgb in images]
        inputs = self._processor(resized, do_resize=False, return_tensors="pt").to(self._model.device)
        with torch.no_grad():
            results = self._processor.post_process_object_detection(self._model(**inputs), threshold=0)
        return [
            select_subject(result["boxes"].cpu().numpy(), result["scores"].cpu().numpy())
            for result in results
        ]


def _compute_input_size(rgb: np.ndarray) -> tuple[int, int]:
    height, width = rgb.shape[:2]
    scale = min(SHORT_SIDE / min(width, height), _MAX_LONG_SIDE / max(width, height)) / _STRIDE
    return max(round(width * scale), 1) * _STRIDE, max(round(height * scale), 1) * _STRIDE


@cache
def load_subject_detector(name: str) -> SubjectDetector:
    return SubjectDetector(fetch_subject_detector(name))


def check_subject_detector(name: str) -> Path:
    """Return the directory of `name`, which is a directory or an already downloaded hub name."""
    return _create_download(name).find_directory(*_FILES)


def fetch_subject_detector(name: str) -> Path:
    """Return the directory of `name`, downloading a hub name first if necessary."""
    return _create_download(name).fetch(lambda: check_subject_detector(name))


def compute_subject_detector_digest(name: str) -> str:
    """Return a digest of the method version and the hub name, or the directory's files."""
    if not _create_download(name).is_directory:
        return compute_digest(METHOD, name)
    return compute_digest(METHOD, [compute_file_sha(check_subject_detector(name) / file) for file in _FILES])


def _create_download(name: str) -> Download:
    return Download(
        "subject.detector", name, _FILES, "Give subject.detector= a transformers object detector."
    )
