"""Camera roll: the model generates a larger, level frame, whose pixels are then rotated and cropped.

A model that is given only a tilted skyline keeps waves level and trunks upright, which reads as a slope.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from anchorcomp.composition.tilt import compute_cell_centres, compute_tilt_offsets
from anchorcomp.composition.types import MIN_SIZE_MULTIPLE, Composition


@dataclass(frozen=True, slots=True)
class LevelFrame:
    """A frame of `width` x `height` pixels with the same centre as the image that is cut from it."""

    width: int
    height: int
    image_width: int
    image_height: int

    @classmethod
    def from_tilt(cls, image_width: int, image_height: int, tilt: float, downscale: int) -> Self:
        """Return the smallest frame that covers the image when it is rotated by `tilt` degrees."""
        if not tilt:
            return cls(image_width, image_height, image_width, image_height)
        size_multiple = math.lcm(MIN_SIZE_MULTIPLE, downscale)
        sine, cosine = abs(math.sin(math.radians(tilt))), math.cos(math.radians(tilt))
        width, height = (
            math.ceil((side * cosine + other_side * sine) / size_multiple) * size_multiple
            for side, other_side in ((image_width, image_height), (image_height, image_width))
        )
        return cls(max(width, image_width), max(height, image_height), image_width, image_height)

    def convert_composition(self, composition: Composition) -> Composition:
        """Convert `composition` from the image's coordinates to this frame's."""
        if (self.width, self.height) == (self.image_width, self.image_height):
            return composition
        anchor, subject, outline = composition.anchor, composition.subject, composition.outline
        matrix = self._compute_matrix(composition.tilt)

        def convert_points(x: np.ndarray | float, y: np.ndarray | float) -> np.ndarray:
            pixels = [x * self.image_width - 0.5, y * self.image_height - 0.5, np.ones_like(x)]
            return ((matrix @ np.array(pixels)).T + 0.5) / (self.width, self.height)

        if anchor:
            anchor = replace(anchor, horizon_y=float(convert_points(0.5, anchor.horizon_y)[1]))
        if subject:
            x, y = convert_points(subject.x, subject.y).tolist()
            width, height = subject.width * self.image_width, subject.height * self.image_height
            subject = replace(subject, x=x, y=y, width=width / self.width, height=height / self.height)
        if outline is not None:
            centres, aspect = compute_cell_centres(len(outline)), self.image_width / self.image_height
            tilted = outline + compute_tilt_offsets(composition.tilt, aspect, len(outline))
            positions, heights = convert_points(centres, tilted).T
            # A cliff can rotate into an overhang.
            outline = np.interp(centres, np.maximum.accumulate(positions), heights).astype(np.float32)
        return replace(composition, anchor=anchor, subject=subject, outline=outline, is_level_frame=True)

    def rotate_image(self, pixels: np.ndarray, tilt: float) -> np.ndarray:
        """Return the image, given this frame's `pixels`: [height, width, 3], as uint8 or float32."""
        size = (self.image_width, self.image_height)
        if (self.width, self.height) == size:
            return pixels
        flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            pixels, self._compute_matrix(tilt), size, flags=flags, borderMode=cv2.BORDER_REPLICATE
        )

    def _compute_matrix(self, tilt: float) -> np.ndarray:
        """Return the affine map, [2, 3], from the image's pixel indices to this frame's."""
        centre = (self.image_width - 1) / 2, (self.image_height - 1) / 2
        matrix: np.ndarray = cv2.getRotationMatrix2D(centre, tilt, 1)
        matrix[:, 2] += np.array([self.width - self.image_width, self.height - self.image_height]) / 2
        return matrix
