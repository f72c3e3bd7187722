"""The horizon detectors by name. Importing this module loads no numerical library."""

__lazy_modules__ = [
    "numpy",
    "anchorcomp.composition.types",
    "anchorcomp.detectors.evaluator",
    "anchorcomp.detectors.hough",
    "anchorcomp.detectors.skyline",
]

from functools import cache
from typing import Protocol

import numpy as np

from anchorcomp.composition.types import Detection
from anchorcomp.detectors.assets import PACKAGED_WEIGHTS
from anchorcomp.detectors.evaluator import Dinov2Evaluator
from anchorcomp.detectors.hough import HoughDetector
from anchorcomp.detectors.skyline import SkylineDetector
from anchorcomp.utils.errors import require
from anchorcomp.utils.fingerprint import compute_file_sha

# Increment a detector's version when its code gives different results. Its scores become stale.
_METHOD_VERSIONS = {"skyline": 1, "paper": 1, "dinov2": 2}
DETECTORS = tuple(_METHOD_VERSIONS)


class Detector(Protocol):
    min_side: int | None  # the minimum short side to decode an image at; None means its full size

    def __call__(self, rgb: np.ndarray) -> Detection:
        """Detect the horizon in `rgb`: uint8 [H, W, 3], upright and without black bars."""


@cache
def load_detector(name: str) -> Detector:
    _check_name(name)
    if name == "paper":
        return HoughDetector()
    if name == "skyline":
        return SkylineDetector(PACKAGED_WEIGHTS[name])
    return Dinov2Evaluator(PACKAGED_WEIGHTS[name])


@cache
def compute_detector_digest(name: str) -> str:
    """Return a digest of the method version and the weights of the detector `name`."""
    _check_name(name)
    method = f"{name}-{_METHOD_VERSIONS[name]}"
    return f"{method}-{compute_file_sha(PACKAGED_WEIGHTS[name])[:12]}" if name in PACKAGED_WEIGHTS else method


def _check_name(name: str) -> None:
    require(name in DETECTORS, f"There is no detector named {name!r}. Choose from: {', '.join(DETECTORS)}.")
