"""The JSON that the page and the server exchange. The page renders the guides over unmarked images."""

import base64
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Self

import cv2
import numpy as np
from PIL import Image, ImageColor
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from anchorcomp.compose.orders import GenerationResult, Order
from anchorcomp.compose.reference import Reference
from anchorcomp.composition.class_maps import compute_class_map
from anchorcomp.composition.types import LAYOUT_SIZE, Box
from anchorcomp.data.annotations.legend import assign_class_colours
from anchorcomp.sampling.metadata import GenerationRequest
from anchorcomp.studio.evaluator import RegionMeasurement
from anchorcomp.utils.errors import UserError

MAX_PROMPT_LENGTH = 2000
# The colour in which the page paints a class whose name includes one of the terms.
_NATURAL_COLOURS = {
    "#87c5f0": ("sky",),
    "#e3e8ee": ("cloud", "fog", "snow", "ice"),
    "#1f66b0": ("ocean", "sea", "water", "lake", "river"),
    "#256b35": ("forest", "tree", "bush", "plant"),
    "#7cb84a": ("grass", "field", "meadow", "hill"),
    "#e0b86a": ("desert", "sand", "beach", "dune"),
    "#80746b": ("mountain", "rock", "stone", "cliff"),
    "#8a5f3c": ("earth", "ground", "dirt", "mud"),
    "#55595f": ("road", "pavement", "street"),
    "#b5654d": ("building", "house", "city", "wall"),
}

_PromptText = Annotated[str, Field(max_length=MAX_PROMPT_LENGTH)]
_Cells = Annotated[list[NonNegativeInt], Field(min_length=LAYOUT_SIZE**2, max_length=LAYOUT_SIZE**2)]


class GenerationForm(BaseModel):
    """The page's request. All fields but the first three are those of `Order`, which checks their ranges."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    request_id: str = ""  # chosen by the page, for `StudioSession.cancel_request`
    reference: str | None = None  # a name from `StudioSession.add_photo`
    cells: _Cells | None = None  # a painted layout: 0 is unlabelled, and n is the adapter's nth class
    prompt: _PromptText
    seed: int
    count: int = 1
    width: int | None = None
    height: int | None = None
    horizon: float | None = None
    tilt: float | None = None
    skyline: list[float] | None = None
    subject: Box | None = None
    exact: bool = False
    guidance: float | None = None
    anchor_strength: float = 1.0
    lora_strength: float = 1.0
    steps: int | None = None
    negative_prompt: _PromptText | None = None

    @classmethod
    def parse_json(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(
                f"{'.'.join(map(str, first['loc'])) or 'The request'}: {first['msg']}."
            ) from error


@dataclass(frozen=True, eq=False)
class StudioImage:
    file_name: str
    result: GenerationResult
    regions: RegionMeasurement

    @property
    def error(self) -> float:
        """The sum of the errors of all requested parts, by which a batch is ranked."""
        has_horizon = self.result.requested_horizon is not None
        return (self.result.horizon_error if has_horizon else 0) + self.regions.error


def serialize_classes(classes: Sequence[str]) -> list[dict[str, Any]]:
    """Return each class's name and display colour: a natural one if it has one, else the default legend's."""
    entries, use_counts = [], dict.fromkeys(_NATURAL_COLOURS, 0)
    for legend_colour, name in assign_class_colours(classes).items():
        colour, terms = (
            list(legend_colour),
            {term.removesuffix("s") for term in re.findall(r"[a-z]+", name.lower())},
        )
        for code, natural_terms in _NATURAL_COLOURS.items():
            if terms & {term.removesuffix("s") for term in natural_terms}:
                # Each further class of one colour, such as sea after water, is darker.
                colour = [round(level * 0.8 ** use_counts[code]) for level in ImageColor.getrgb(code)]
                use_counts[code] += 1
                break
        entries.append({"name": name, "colour": colour})
    return entries


def serialize_batch(order: Order, candidates: Sequence[StudioImage]) -> dict[str, Any]:
    """Describe the best of `candidates`. Seeds are strings, because JavaScript would round large ones."""
    ranked = sorted(candidates, key=lambda image: (order.exact and not image.result.is_exact, image.error))
    images, request = ranked[: order.count], ranked[0].result.request
    seeds = sorted(image.result.request.seed for image in ranked[order.count :])
    layout = request.composition.layout
    masks = [layout.regions == index + 1 for index in range(len(layout.classes))] if layout else []
    return {
        **_serialize_request(request),
        "replaced_seeds": [str(seed) for seed in seeds if seed < order.seed + order.count],
        "borders": _compute_borders(masks),
        "is_ranked": len(images) > 1 and any(image.error for image in images),
        "images": [_serialize_image(image) for image in images],
    }


def serialize_controls(request: GenerationRequest, classes: Sequence[str]) -> dict[str, Any]:
    """Return the values of the page's controls that give `request`, for an adapter with `classes`."""
    cells = None
    if layout := request.composition.layout:
        resampled = layout.crop((0, 0, 1, 1), LAYOUT_SIZE, LAYOUT_SIZE)
        cells = (compute_class_map(resampled, classes) + 1).ravel().tolist()
    return {
        **_serialize_request(request),
        "cells": cells,
        "seed": str(request.seed),
        "guidance": request.sampler.text_guidance,
        "steps": request.sampler.steps,
        "negative_prompt": request.sampler.negative_prompt,
        "anchor_strength": request.anchor_strength,
        "lora_strength": request.lora_strength,
    }


def serialize_reference(reference: Reference) -> dict[str, Any]:
    return {
        "photo": _encode_data_url(reference.photo),
        "preview": _encode_data_url(reference.render_preview()),
        "horizon": reference.horizon,
        "skyline": _serialize_skyline(reference.detection.skyline),
    }


def _serialize_request(request: GenerationRequest) -> dict[str, Any]:
    composition = request.composition
    return {
        "prompt": request.prompt,
        "size": [request.width, request.height],
        "exact": request.has_margin,
        "horizon": composition.anchor and composition.anchor.horizon_y,
        "tilt": composition.tilt,
        "outline": None if composition.outline is None else composition.outline.tolist(),
        "subject": composition.subject and asdict(composition.subject),
    }


def _serialize_image(image: StudioImage) -> dict[str, Any]:
    result, regions = image.result, image.regions
    return {
        "name": image.file_name,
        "url": f"images/{image.file_name}",
        "seed": str(result.request.seed),
        "measured": result.measured_horizon,
        "tilt": result.measured_tilt,
        "is_exact": result.is_exact,
        "skyline": _serialize_skyline(result.skyline),
        "subject": regions.subject and asdict(regions.subject),
        "is_subject_missing": regions.centre_error == math.inf,
        "centre_error": regions.centre_error if regions.subject else None,
        "iou": regions.iou,
        "borders": _compute_borders(regions.masks),
    }


def _serialize_skyline(skyline: np.ndarray) -> list[float | None]:
    return [None if math.isnan(height) else round(height, 4) for height in skyline.tolist()]


def _compute_borders(masks: Iterable[np.ndarray]) -> list[list[list[float]]]:
    """Return a polygon around each connected region of `masks`, in fractions of the frame."""
    return [
        ((contour[:, 0] + 0.5) / mask.shape[::-1]).round(4).tolist()
        for mask in masks
        for contour in cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_L1)[0]
    ]


def _encode_data_url(rgb: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
