"""`measure_image` reports the horizon, tilt and skyline of one image. It needs no torch and no download."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from anchorcomp.composition.tilt import compute_tilt_offsets, fit_tilt
from anchorcomp.composition.types import Detection
from anchorcomp.data.images import read_trimmed_image
from anchorcomp.detectors.registry import load_detector
from anchorcomp.utils.errors import require

type ImageLike = Image.Image | np.ndarray | str | PathLike[str]

_DETECTOR = "skyline"
_DECODED_SIDE = 768


@dataclass(frozen=True, eq=False)
class ImageMeasurement:
    """Heights are fractions of the image's height, from its top. None means that no horizon was detected."""

    horizon: float | None  # the skyline's median height
    tilt: float | None  # of a line fitted to the skyline: degrees, positive where the right end is lower
    skyline: np.ndarray  # the height at the centre of each of 64 columns; NaN where a column has no sky
    aspect: float  # the image's width over its height

    def compute_centre_horizon(self, tilt: float) -> float | None:
        """Return the horizon at the frame's centre, given that the camera was rolled by `tilt` degrees."""
        if self.horizon is None or not tilt:
            return self.horizon
        offsets = compute_tilt_offsets(tilt, self.aspect, len(self.skyline))
        return float(np.nanmedian(self.skyline - offsets))


def measure_image(image: ImageLike) -> ImageMeasurement:
    """Measure `image`: a path, a PIL image, or an [H, W, 3] array of uint8 or of floats from 0 to 1."""
    rgb = convert_to_rgb(image)
    detection, aspect = detect_skyline(rgb), rgb.shape[1] / rgb.shape[0]
    horizon = get_horizon(detection)
    tilt = None if horizon is None else fit_tilt(detection.skyline, aspect)
    return ImageMeasurement(horizon, tilt, detection.skyline, aspect)


def convert_to_rgb(image: ImageLike) -> np.ndarray:
    """Return upright uint8 [H, W, 3]. A file is decoded at a reduced size and without black bars."""
    if isinstance(image, str | PathLike):
        return read_trimmed_image(Path(image).expanduser(), _DECODED_SIDE)
    if isinstance(image, Image.Image):
        return np.array(ImageOps.exif_transpose(image).convert("RGB"))
    array = np.asarray(image)
    if array.dtype.kind == "f" and ((array >= 0) & (array <= 1)).all():
        array = (array * 255).round().astype(np.uint8)
    require(
        array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size > 0,
        "An image must be a path, a PIL image, or an [H, W, 3] array of uint8 or of floats from 0 to 1. "
        f"This {type(image).__name__} has shape {list(array.shape)} and dtype {array.dtype}.",
    )
    return array


def detect_skyline(rgb: np.ndarray) -> Detection:
    return load_detector(_DETECTOR)(rgb)


def get_horizon(detection: Detection) -> float | None:
    return detection.anchor.horizon_y if detection.anchor.horizon_conf else None
