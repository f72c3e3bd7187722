"""A layout: a region for each labelled instance, typed by its class."""

__lazy_modules__ = [
    "scipy.ndimage",
    "torch",
    "anchorcomp.composition.regions",
    "anchorcomp.composition.types",
    "anchorcomp.model.encoders",
]

from dataclasses import astuple
from functools import cached_property
from itertools import batched
from typing import Any, ClassVar

import torch
from scipy.ndimage import find_objects

from anchorcomp.composition.regions import rasterize_layout
from anchorcomp.composition.types import LAYOUT_SIZE, Box, Composition, Grid
from anchorcomp.conditions.base import Condition, EncodePrompt, Inputs
from anchorcomp.model.encoders import RegionEncoder
from anchorcomp.utils.errors import UserError, suggest_name

_NAME_BATCH_SIZE = 64
_NAME_TOKENS = slice(1, 4)  # the tokens after the start token


class LayoutCondition(Condition):
    """Region 0 is whatever is unlabelled, followed by the `adapter.max_regions` largest regions."""

    name = protocol = "layout"
    parts = ("layout",)
    summary = "labelled regions"
    example_request: ClassVar = {"layout": "mask.png"}

    @cached_property
    def class_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes, 1)}

    @property
    def region_type_count(self) -> int:
        return 1 + len(self.classes) if self.settings.regions else 0

    def encode_composition(self, composition: Composition) -> Inputs:
        if composition.layout is None:
            raise UserError("This adapter follows a layout, and none was requested. Pass a layout.")
        for name in composition.layout.classes:
            if name not in self.class_indices:
                raise UserError(
                    f"This adapter has no class named {name!r}. {suggest_name(name, self.classes)}"
                )
        max_regions = self.settings.max_regions
        layout = composition.layout.crop((0, 0, 1, 1), LAYOUT_SIZE, LAYOUT_SIZE).select_largest(max_regions)
        classes, boxes = torch.zeros(1 + max_regions, dtype=torch.long), torch.zeros(1 + max_regions, 4)
        extents = find_objects(layout.regions)
        for index, (name, (rows, columns)) in enumerate(zip(layout.classes, extents, strict=True), 1):
            edges = (edge / LAYOUT_SIZE for edge in (columns.start, rows.start, columns.stop, rows.stop))
            classes[index], boxes[index] = (
                self.class_indices[name],
                torch.tensor(astuple(Box.from_edges(*edges))),
            )
        return {
            "classes": classes,
            "boxes": boxes,
            "token_mask": torch.arange(1 + max_regions) <= len(layout.classes),
            "region_map": torch.from_numpy(layout.regions),
        }

    def rasterize_regions(self, inputs: Inputs, grid: Grid) -> torch.Tensor:
        return rasterize_layout(inputs["region_map"], 1 + self.settings.max_regions, grid)

    def get_region_types(self, inputs: Inputs) -> torch.Tensor:
        return inputs["classes"]

    def create_encoder(self, width: int) -> RegionEncoder:
        return RegionEncoder(width, self.settings.frequencies, 1 + len(self.classes))

    def initialize_encoder(self, encoder: Any, encode_prompt: EncodePrompt) -> None:
        names = ["", *(name.replace("-", " ").replace("_", " ") for name in self.classes)]
        tokens = [encode_prompt(batch).tokens[:, _NAME_TOKENS] for batch in batched(names, _NAME_BATCH_SIZE)]
        encoder.initialize_classes(torch.cat(tokens).float().mean(1))


CONDITION = LayoutCondition
