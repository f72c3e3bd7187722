"""Crops an image from a larger rendered frame, which allows any size and an exact horizon."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from anchorcomp.compose.measurement import measure_image
from anchorcomp.composition.tilt import compute_cell_centres
from anchorcomp.composition.types import MIN_SIZE_MULTIPLE, Box, Composition, Window

EXACT_TOLERANCE = 0.005  # the largest horizon error of an exact image
_MARGIN = 0.1  # the fraction of the image's height that an exact crop adds above it, and again below it
_SEARCH_TOLERANCE = 0.004  # leaves room for a detector that resizes the image differently
_MAX_SEARCH_STEPS = 6


@dataclass(frozen=True, slots=True)
class Frame:
    """An image of `width` x `height` pixels, centred in a rendered frame whose sides are multiples."""

    width: int
    height: int
    has_margin: bool = False  # render taller, for an exact crop
    size_multiple: int = MIN_SIZE_MULTIPLE

    @property
    def rendered_width(self) -> int:
        return self._round_up(self.width)

    @property
    def rendered_height(self) -> int:
        return self._round_up(self.height * (1 + 2 * _MARGIN * self.has_margin))

    @property
    def left(self) -> int:
        return (self.rendered_width - self.width) // 2

    @property
    def top(self) -> int:
        return self.max_top // 2

    @property
    def max_top(self) -> int:
        return self.rendered_height - self.height

    def expand_composition(self, composition: Composition) -> Composition:
        """Convert `composition` from the image's coordinates to the rendered frame's."""
        if (self.rendered_width, self.rendered_height) == (self.width, self.height):
            return composition
        window: Window = (
            -self.left / self.width,
            -self.top / self.height,
            (self.rendered_width - self.left) / self.width,
            (self.rendered_height - self.top) / self.height,
        )
        scale, shift = self.height / self.rendered_height, self.top / self.rendered_height
        anchor, subject, layout = composition.anchor, composition.subject, composition.layout
        if (outline := composition.outline) is not None:
            centres = compute_cell_centres(len(outline))
            positions = (centres * self.rendered_width - self.left) / self.width
            outline = (np.interp(positions, centres, outline) * scale + shift).astype(np.float32)
        return Composition(
            anchor and replace(anchor, horizon_y=anchor.horizon_y * scale + shift),
            subject
            and Box(
                (subject.x * self.width + self.left) / self.rendered_width,
                subject.y * scale + shift,
                subject.width * self.width / self.rendered_width,
                subject.height * scale,
            ),
            layout and layout.crop(window, self.rendered_width, self.rendered_height),
            outline,
            composition.tilt,
        )

    def expand_image(self, rgb: np.ndarray) -> np.ndarray:
        """Fill the rendered frame around `rgb`, which has the image's size, by repeating its edges."""
        right = self.rendered_width - self.width - self.left
        return np.pad(rgb, ((self.top, self.max_top - self.top), (self.left, right), (0, 0)), "edge")

    def crop_image(self, rendered: np.ndarray, top: float | None = None) -> np.ndarray:
        """Crop `rendered`, which may be upscaled, at the row `top`. Only a fractional row resamples it."""
        scale = len(rendered) // self.rendered_height
        left, width, height = self.left * scale, self.width * scale, self.height * scale
        row = (self.top if top is None else top) * scale
        if row == int(row):
            return np.ascontiguousarray(rendered[int(row) : int(row) + height, left : left + width])
        box = (left, row, left + width, row + height)
        return np.array(Image.fromarray(rendered).resize((width, height), Image.Resampling.LANCZOS, box))

    def find_exact_top(self, rendered: np.ndarray, composition: Composition) -> float | None:
        """Return the top of the crop that best matches the horizon of `composition`, if it has one."""
        if composition.anchor is None:
            return None
        return self.find_crop_top(
            rendered,
            composition.anchor.horizon_y,
            lambda rgb: measure_image(rgb).compute_centre_horizon(composition.tilt),
        )

    def find_crop_top(
        self, rendered: np.ndarray, target: float, measure_horizon: Callable[[np.ndarray], float | None]
    ) -> float:
        """Return the top of the crop whose horizon is nearest to `target`, preferring a whole row.

        A detection depends on the crop, so `measure_horizon` runs on every candidate.
        """
        errors: dict[float, float] = {}

        def measure_error(top: float) -> float:
            if top not in errors:
                measured = measure_horizon(self.crop_image(rendered, top))
                errors[top] = math.inf if measured is None else measured - target
            return errors[top]

        scale, starts = len(rendered) // self.rendered_height, (self.top, 0, self.max_top)
        best_top: float = next((top for top in starts if math.isfinite(measure_error(top))), self.top)
        for crops_per_row in (scale, 16 * scale):
            top = best_top
            for _ in range(_MAX_SEARCH_STEPS):
                if not _SEARCH_TOLERANCE < abs(measure_error(top)) < math.inf:
                    break
                top = round((top + measure_error(top) * self.height) * crops_per_row) / crops_per_row
                top = min(max(top, 0), self.max_top)
            best_top = min(errors, key=lambda top: abs(errors[top]))
        return best_top

    def _round_up(self, length: float) -> int:
        return math.ceil(length / self.size_multiple) * self.size_multiple
