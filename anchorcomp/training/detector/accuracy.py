"""Test images with labelled horizons, and a detector's error on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from anchorcomp.composition.types import Anchor
from anchorcomp.data.images import read_image
from anchorcomp.detectors.saliency import resize_image
from anchorcomp.training.detector.labelled import LabelledPhoto

_CLEAR_SKY_COLUMNS = 0.8
_MIN_CROP_HEIGHT = 48  # pixels
MISSED_ERROR = 0.5

# Formulas over 0..1 pixels, which simulate conditions that are rare in the labelled photos.
DEGRADATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "black and white": lambda x: (x @ [0.299, 0.587, 0.114])[..., None].repeat(3, 2),
    "night": lambda x: x**1.5 * [0.15, 0.2, 0.3],
    "fog": lambda x: 0.35 * x + 0.65 * 0.8,
    "sunset": lambda x: x**1.5 * [1.4, 0.8, 0.5],
}


@dataclass(frozen=True, slots=True)
class HorizonCase:
    rgb: np.ndarray
    skyline: np.ndarray  # per column of pixels, 0 for no sky

    @property
    def is_clear(self) -> bool:
        return bool((self.skyline > 0).mean() >= _CLEAR_SKY_COLUMNS)

    @property
    def horizon(self) -> float:
        return float(np.median(self.skyline[self.skyline > 0]))


def load_photo_case(photo: LabelledPhoto) -> HorizonCase:
    return HorizonCase(read_image(photo.path), photo.read_skyline())


def crop_case(case: HorizonCase, target: float) -> HorizonCase | None:
    """Return the largest central 2:1 crop with the horizon at `target`, unless it is too small or unclear."""
    height, width = case.rgb.shape[:2]
    rows = int(min(width / 2, height * case.horizon / target, height * (1 - case.horizon) / (1 - target)))
    if rows < _MIN_CROP_HEIGHT:
        return None
    top, left = int(height * case.horizon - target * rows), width // 2 - rows
    columns = slice(left, left + 2 * rows)
    crop = HorizonCase(
        case.rgb[top : top + rows, columns], ((case.skyline[columns] * height - top) / rows).clip(0, 1)
    )
    return crop if crop.is_clear and crop.horizon < 0.95 else None


def generate_crops(
    cases: Sequence[HorizonCase], targets: Sequence[float], crops_per_case: int
) -> Iterator[HorizonCase]:
    """Yield up to `crops_per_case` crops of each of `cases`, cycling over `targets`."""
    for index in range(len(cases) * crops_per_case):
        if crop := crop_case(cases[index // crops_per_case], targets[index % len(targets)]):
            yield crop


def downscale_case(case: HorizonCase, width: int, height: int) -> HorizonCase:
    return HorizonCase(resize_image(case.rgb, width, height), case.skyline)


def apply_degradation(case: HorizonCase, degradation: str) -> HorizonCase:
    return HorizonCase(
        (255 * DEGRADATIONS[degradation](case.rgb / 255).clip(0, 1)).astype(np.uint8), case.skyline
    )


def compute_error(anchor: Anchor, case: HorizonCase) -> float:
    return abs(anchor.horizon_y - case.horizon) if anchor.horizon_conf else MISSED_ERROR
