"""The horizon: a region for each band of rows around the skyline."""

__lazy_modules__ = [
    "torch",
    "anchorcomp.composition.regions",
    "anchorcomp.composition.types",
    "anchorcomp.model.encoders",
]

from dataclasses import astuple
from typing import ClassVar

import torch

from anchorcomp.composition.regions import rasterize_bands
from anchorcomp.composition.types import OUTLINE_POINTS, Composition, Grid
from anchorcomp.conditions.base import Condition, Inputs
from anchorcomp.model.encoders import AnchorEncoder
from anchorcomp.utils.errors import UserError


class HorizonCondition(Condition):
    """One band for each of `adapter.places`. With none, it is the anchor paper's single token."""

    name = protocol = "horizon"
    parts = ("horizon",)
    summary = "the horizon"
    example_request: ClassVar = {"horizon": "upper-third"}

    @property
    def region_type_count(self) -> int:
        return len(self.settings.places)

    def encode_composition(self, composition: Composition) -> Inputs:
        anchor, outline = composition.anchor, composition.outline
        if anchor is None:
            raise UserError("This adapter places the horizon, and none was requested. Pass a horizon.")
        is_level = outline is None or not self.settings.outline
        heights = [anchor.horizon_y] * OUTLINE_POINTS if is_level else outline
        return {
            "anchor": torch.tensor(astuple(anchor), dtype=torch.float32),
            "outline": torch.tensor(heights, dtype=torch.float32),
            "tilt": torch.tensor([0.0 if composition.is_level_frame else float(composition.tilt)]),
        }

    def rasterize_regions(self, inputs: Inputs, grid: Grid) -> torch.Tensor:
        offsets = torch.tensor(self.settings.places).to(inputs["outline"].device, non_blocking=True)
        return rasterize_bands(inputs["outline"], offsets, grid, inputs.get("tilt"))

    def create_encoder(self, width: int) -> AnchorEncoder:
        return AnchorEncoder(width, self.settings.frequencies, self.region_type_count or 1)


CONDITION = HorizonCondition
