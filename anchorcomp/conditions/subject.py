"""A subject's box together with the horizon. A request may omit either."""

__lazy_modules__ = [
    "numpy",
    "torch",
    "anchorcomp.composition.regions",
    "anchorcomp.composition.types",
    "anchorcomp.model.encoders",
]

from dataclasses import astuple, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch

from anchorcomp.composition.regions import rasterize_box
from anchorcomp.composition.types import NO_HORIZON_Y, OUTLINE_POINTS, Anchor, Composition, Grid
from anchorcomp.conditions.base import Condition, Inputs
from anchorcomp.conditions.horizon import HorizonCondition
from anchorcomp.model.encoders import BoxEncoder

BOX_DIVISIONS = 3  # a box has a region for each of this many rows and columns
_BOX_REGIONS = BOX_DIVISIONS**2
_MAX_OCCLUDED_FRACTION = 0.4  # of the skyline; behind a wider subject, no shift can set the median


class SubjectCondition(Condition):
    """The box's regions, then the horizon's bands. The last type is a background without a horizon."""

    name = protocol = "subject"
    parts = ("horizon", "subject")
    summary = "a subject and the horizon"
    example_request: ClassVar = {"horizon": "upper-third", "subject": "lower-left"}

    @cached_property
    def horizon(self) -> HorizonCondition:
        return HorizonCondition(self.settings)

    @property
    def region_type_count(self) -> int:
        return self.horizon.region_type_count and _BOX_REGIONS + self.horizon.region_type_count + 1

    def encode_composition(self, composition: Composition) -> Inputs:
        box = astuple(composition.subject) if composition.subject else (0, 0, 0, 0)
        background = replace(composition, anchor=composition.anchor or Anchor(NO_HORIZON_Y, 0, 0, 0))
        return {"box": torch.tensor(box, dtype=torch.float32), **self.horizon.encode_composition(background)}

    def rasterize_regions(self, inputs: Inputs, grid: Grid) -> torch.Tensor:
        box = rasterize_box(inputs["box"], BOX_DIVISIONS, grid)
        bands = self.horizon.rasterize_regions(inputs, grid) * (1 - box.sum(3, keepdim=True))
        return torch.cat([box, bands], dim=3)

    def get_region_types(self, inputs: Inputs) -> torch.Tensor:
        types, has_horizon = super().get_region_types(inputs)[:, :-1], inputs["anchor"][:, 1:2] > 0
        return types.where(has_horizon | (types < _BOX_REGIONS), self.region_type_count - 1)

    def adjust_outline(self, composition: Composition) -> Composition:
        """Shift the outline so that its median, with the subject's silhouette, is the requested horizon."""
        subject, anchor, outline = composition.subject, composition.anchor, composition.outline
        if subject is None or anchor is None or outline is None:
            return composition
        left, top, right, bottom = subject.edges
        positions = (np.arange(OUTLINE_POINTS) + 0.5) / OUTLINE_POINTS
        occluded = (left < positions) & (positions < right) & (top < outline) & (outline < bottom)
        if occluded.mean() >= _MAX_OCCLUDED_FRACTION:
            return composition
        shift = anchor.horizon_y - np.median(np.where(occluded, top, outline))
        return replace(composition, outline=outline + shift)

    def create_encoder(self, width: int) -> BoxEncoder:
        token_count = _BOX_REGIONS if self.region_type_count else 1
        return BoxEncoder(width, self.settings.frequencies, token_count, self.horizon.create_encoder(width))


CONDITION = SubjectCondition
