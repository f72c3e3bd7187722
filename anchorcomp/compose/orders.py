"""`Order`, which holds a user's unresolved request, sweeps of orders, and the result for one image."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from anchorcomp.compose.framing import EXACT_TOLERANCE, Frame
from anchorcomp.compose.measurement import measure_image
from anchorcomp.compose.parsing import (
    NAMED_HORIZONS,
    HorizonLike,
    LayoutLike,
    SkylineLike,
    SubjectLike,
    parse_aspect,
    parse_horizon,
    parse_number,
    parse_skyline,
    parse_tilt,
)
from anchorcomp.compose.reference import Reference
from anchorcomp.data.images import decode_photo
from anchorcomp.model.stock_schedulers import parse_scheduler
from anchorcomp.sampling.metadata import GenerationRequest, ImageMetadata, check_ranges, write_image
from anchorcomp.utils.errors import require, require_choice

MAX_IMAGE_COUNT = 64  # in one order or sweep
SPARE_SEED_COUNT = 7  # the most extra seeds that replace images with no exact crop
_PROBED_SIDE = 64  # at which an initial image is decoded to check it and read its size
# The name of each sweep -> the field of `Order` that it varies, and its default values.
_SWEEPS = {
    "horizon": ("horizon", "0.2,1/3,0.5,2/3,0.8"),
    "tilt": ("tilt", "-10,-5,0,5,10"),
    "strength": ("anchor_strength", "0,0.25,0.5,0.75,1,1.25"),
    "lora-strength": ("lora_strength", "0,0.25,0.5,0.75,1,1.25"),
    "guidance": ("guidance", "1,2,3,5,7.5,10"),
}


@dataclass(frozen=True, kw_only=True)
class Order:
    """A request for `count` images. A field that is None is left to the adapter or the model."""

    prompt: str
    seed: int = 0  # of the first image; the others count up from it
    horizon: HorizonLike | None = None
    tilt: float | str | None = None  # degrees, positive where the right end is lower
    skyline: SkylineLike | None = None  # heights at evenly spaced columns, from the left edge to the right
    subject: SubjectLike | None = None
    layout: LayoutLike | None = None
    legend: str | PathLike[str] | None = None  # names the colours of a painted layout
    like: Reference | None = None  # supplies the horizon and the skyline's shape
    width: int | None = None
    height: int | None = None
    aspect: float | str | None = None  # width over height, or "3:2"; replaces one side or both
    count: int = 1
    exact: bool = False
    spare_seeds: int = SPARE_SEED_COUNT
    anchor_strength: float = 1.0
    lora_strength: float = 1.0
    negative_prompt: str | None = None
    steps: int | None = None
    guidance: float | None = None
    anchor_guidance: float | None = None
    scheduler: str | None = None  # a name such as "euler-a", or a diffusers class's
    image: str | PathLike[str] | None = None  # an initial image's file; its aspect ratio is the default
    image_strength: float = 0.6  # the fraction of the steps that run on the initial image
    refiner: str | PathLike[str] | None = None  # the directory of a refiner that upscales each image

    def __post_init__(self) -> None:
        require(
            1 <= self.count <= MAX_IMAGE_COUNT, f"Request 1 to {MAX_IMAGE_COUNT} images, not {self.count}."
        )
        for value, parse_value in (
            (self.horizon, parse_horizon),
            (self.tilt, parse_tilt),
            (self.skyline, parse_skyline),
            (self.aspect, parse_aspect),
            (self.scheduler, parse_scheduler),
        ):
            if value is not None:
                parse_value(value)  # type: ignore[arg-type]
        require(
            self.like is None or (self.horizon is None and self.skyline is None),
            "Give a reference photo, or a horizon or skyline, but not both.",
        )
        require(
            None in (self.width, self.height, self.aspect),
            "Give two of width, height and aspect, not all three.",
        )
        require(
            isinstance(self.like, Reference | None),
            "like= must be the result of Reference.read(photo, width, height).",
        )
        check_ranges(anchor_strength=self.anchor_strength, lora_strength=self.lora_strength)
        check_ranges(seed=self.seed, width=self.width, height=self.height, steps=self.steps)
        check_ranges(
            guidance=self.guidance, anchor_guidance=self.anchor_guidance, image_strength=self.image_strength
        )

    def compute_size(self, default_width: int, default_height: int) -> tuple[int, int]:
        aspect = self.aspect
        if self.image:
            photo = decode_photo(Path(self.image).expanduser(), _PROBED_SIDE)
            aspect = aspect or photo.width / photo.height
        return compute_image_size(default_width, default_height, self.width, self.height, aspect)


@dataclass(frozen=True, eq=False)
class GenerationResult:
    picture: np.ndarray  # uint8 [H, W, 3]
    metadata: ImageMetadata
    measured_horizon: float | None  # by the `skyline` detector; None if it detects none
    skyline: np.ndarray
    measured_tilt: float | None = None

    @classmethod
    def from_frame(cls, rendered: np.ndarray, frame: Frame, metadata: ImageMetadata, *, exact: bool) -> Self:
        """Crop and measure the image. With `exact`, search for the crop that has the requested horizon."""
        request = metadata.request
        if exact:
            request = replace(request, crop_top=frame.find_exact_top(rendered, request.composition))
        image = frame.crop_image(rendered, request.crop_top)
        measurement = measure_image(image)
        horizon = measurement.compute_centre_horizon(request.composition.tilt)
        annotations = {"measured_horizon": horizon, "measured_tilt": measurement.tilt}
        metadata = replace(metadata, request=request, annotations=annotations)
        return cls(image, metadata, horizon, measurement.skyline, measurement.tilt)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the image to the PNG file `path`, with the record that `draw --again` reads."""
        path = Path(path).expanduser()
        require(path.suffix.lower() == ".png", f"{path} must end in .png, which stores the record.")
        require(not path.is_dir(), f"{path} is a directory. Name a file.")
        write_image(path, self.picture, self.metadata.to_record(path.parent, Path.cwd()))

    @property
    def request(self) -> GenerationRequest:
        return self.metadata.request

    @property
    def requested_horizon(self) -> float | None:
        anchor = self.request.composition.anchor
        return anchor.horizon_y if anchor else None

    @property
    def horizon_error(self) -> float:
        """Infinite unless a horizon was both requested and detected."""
        if self.requested_horizon is None or self.measured_horizon is None:
            return math.inf
        return abs(self.measured_horizon - self.requested_horizon)

    @property
    def is_exact(self) -> bool:
        return self.horizon_error <= EXACT_TOLERANCE

    def summary(self) -> str:
        """Return one line with the seed and the requested and measured horizons."""
        requested, measured = self.requested_horizon, self.measured_horizon
        request_text = "no horizon requested" if requested is None else f"horizon requested {requested:.3f}"
        measurement_text = "none detected" if measured is None else f"measured {measured:.3f}"
        if (tilt := self.request.composition.tilt) and self.measured_tilt is not None:
            measurement_text += f", tilt requested {tilt:.1f}, measured {self.measured_tilt:.1f}"
        return f"seed {self.request.seed}, {request_text}, {measurement_text}"


def compute_image_size(
    default_width: int,
    default_height: int,
    width: int | None = None,
    height: int | None = None,
    aspect: float | str | None = None,
) -> tuple[int, int]:
    """Return the width and height. If both are None, the default size's pixel count is kept."""
    ratio = default_width / default_height if aspect is None else parse_aspect(aspect)
    exact_height = height or (width or math.sqrt(default_width * default_height * ratio)) / ratio
    width, height = round(width or exact_height * ratio), round(exact_height)
    check_ranges(width=width, height=height)
    return width, height


def rank_results(results: Iterable[GenerationResult]) -> list[GenerationResult]:
    """Sort by horizon error. Results without one come last, in their given order."""
    return sorted(results, key=lambda result: result.horizon_error)


def create_sweep(fields: dict[str, Any], text: str, *, has_reference: bool) -> list[tuple[str, Order]]:
    """Return a label and an order with `fields` for each value of `text`, such as "strength=0,0.5,1"."""
    name, values = _parse_sweep(text)
    require(
        not (has_reference and name == "horizon"),
        "--sweep varies the horizon, which --like takes from the photo. "
        "Omit one of them, or vary another value, as in --sweep strength.",
    )
    key = _SWEEPS[name][0]
    require(key not in fields, f"--sweep varies the {name}, so omit --{name}, or write --sweep {name}=A,B,C.")
    return [(f"{name} {value:.3g}", Order(**fields | {key: value}, spare_seeds=0)) for value in values]


def _parse_sweep(text: str) -> tuple[str, list[Any]]:
    """Return the sweep's name and values. Values without a name are horizons."""
    if re.match("|".join([r"[\d.]", *NAMED_HORIZONS]), text):
        text = f"horizon={text}"
    name, _, value_list = text.lower().replace("_", "-").partition("=")
    require_choice("--sweep", name, _SWEEPS)
    values = re.split(r"[\s,;]+", (value_list or _SWEEPS[name][1]).strip(" ,;"))
    require(
        len(values) <= MAX_IMAGE_COUNT, f"--sweep takes at most {MAX_IMAGE_COUNT} values, not {len(values)}."
    )
    return name, [
        parse_horizon(value) if name == "horizon" else parse_number(name, value) for value in values
    ]
