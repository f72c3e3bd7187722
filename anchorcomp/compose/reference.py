"""A reference photo, whose horizon and skyline a generated image follows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from anchorcomp.compose.measurement import ImageLike, convert_to_rgb, detect_skyline, get_horizon
from anchorcomp.composition.types import (
    Composition,
    Detection,
    Window,
    compute_central_window,
    compute_outline,
)
from anchorcomp.utils.errors import require
from anchorcomp.utils.rendering import draw_skyline

_DIMMED_BRIGHTNESS = 0.3


@dataclass(frozen=True, eq=False)
class Reference:
    photo: np.ndarray  # uint8 [H, W, 3]
    window: Window  # the central crop with the generated image's aspect ratio
    detection: Detection  # of that crop

    @classmethod
    def read(cls, photo: ImageLike, width: int, height: int) -> Self:
        """Detect the skyline in the crop of `photo` that suits a `width` x `height` image."""
        rgb = convert_to_rgb(photo)
        window = compute_central_window(rgb.shape[1], rgb.shape[0], width, height)
        return cls(rgb, window, detect_skyline(rgb[_compute_slices(rgb, window)]))

    @property
    def horizon(self) -> float | None:
        return get_horizon(self.detection)

    def apply_skyline(self, composition: Composition) -> Composition:
        """Return `composition`, which must have an anchor, with this photo's anchor and outline."""
        assert composition.anchor is not None
        # The photo's confidence measures detection difficulty, and a low one would request a vague horizon.
        anchor = replace(self.detection.anchor, horizon_conf=composition.anchor.horizon_conf)
        return replace(
            composition, anchor=anchor, outline=compute_outline(self.detection.skyline, 0, 0, 1, 1)
        )

    def render_preview(self) -> np.ndarray:
        """Return the photo, dimmed outside the crop, with the detected skyline and horizon."""
        preview = (self.photo * _DIMMED_BRIGHTNESS).astype(np.uint8)
        crop = _compute_slices(self.photo, self.window)
        preview[crop] = draw_skyline(self.photo[crop], self.detection.skyline, self.horizon)
        return preview


def read_reference(path: Path, width: int, height: int) -> Reference:
    """Read the photo of --like. Raise UserError if its crop has no horizon."""
    reference = Reference.read(path, width, height)
    require(
        reference.horizon is not None,
        f"No horizon was detected in {path}, cropped to the image's aspect ratio. "
        "Choose a photo with more sky, another --aspect, or --horizon.",
    )
    return reference


def _compute_slices(rgb: np.ndarray, window: Window) -> tuple[slice, slice]:
    left, top, right, bottom = np.multiply(window, rgb.shape[1::-1] * 2).round().astype(int)
    return np.s_[top : max(bottom, top + 1), left : max(right, left + 1)]
