"""The interface that every condition implements. Importing it loads no numerical library."""

__lazy_modules__ = ["torch", "anchorcomp.composition.types", "anchorcomp.model.types"]

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import torch

from anchorcomp.composition.types import Composition, Grid
from anchorcomp.config.variants import AdapterSettings
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.utils.errors import UserError

# Named tensors that describe a composition, or a batch of them. `token_mask`, if present, marks the tokens
# that are not padding. `tilt` is the angle, in degrees, by which the skyline is sheared.
type Inputs = Mapping[str, torch.Tensor]
type EncodePrompt = Callable[[Sequence[str]], PromptEmbeddings]


class Condition(ABC):
    """The parts of a composition that an adapter follows, and the regions that they divide the frame into.

    A condition has no weights. The residual branch needs only its regions; the attention branches also need
    the tokens of `create_encoder`, one for each region.
    """

    name: str
    parts: tuple[str, ...]  # the request keywords that it accepts: "horizon", "subject", "layout"
    protocol: str  # the module in evaluation.protocols that evaluates it
    summary: str  # completes "This adapter places ..."
    example_request: ClassVar[dict[str, str]]  # request keywords for the model card's usage example

    def __init__(self, settings: AdapterSettings, classes: Sequence[str] = ()) -> None:
        self.settings, self.classes = settings, tuple(classes)

    @property
    def uses_horizon(self) -> bool:
        return "horizon" in self.parts

    @property
    def uses_subject(self) -> bool:
        return "subject" in self.parts

    @property
    def uses_layout(self) -> bool:
        return "layout" in self.parts

    @property
    def needs_annotations(self) -> bool:
        """Whether training needs labels other than the detected skyline."""
        return self.uses_subject or self.uses_layout

    @property
    @abstractmethod
    def region_type_count(self) -> int:
        """The number of region types, or 0 if `settings` give the tokens no regions."""

    @abstractmethod
    def encode_composition(self, composition: Composition) -> Inputs:
        """Return the CPU inputs of one composition. Their shapes must not depend on `composition`."""

    @abstractmethod
    def rasterize_regions(self, inputs: Inputs, grid: Grid) -> torch.Tensor:
        """Return each region's weight at each cell of `grid`: [B, rows, columns, regions]."""

    def get_region_types(self, inputs: Inputs) -> torch.Tensor:
        """Return each region's type, [B, regions]. A type means the same thing in every image."""
        batch = next(iter(inputs.values()))
        return torch.arange(self.region_type_count, device=batch.device).expand(len(batch), -1)

    def embed_regions(self, inputs: Inputs, grid: Grid, table: torch.Tensor) -> torch.Tensor:
        """Fill each region with its type's row of `table`, [(B,) types, C]. Return [B, C, *grid]."""
        types = self.get_region_types(inputs)
        rows = table.expand(len(types), -1, -1).take_along_dim(types[..., None], dim=1)
        return torch.einsum("bhwn,bnc->bchw", self.rasterize_regions(inputs, grid), rows)

    def adjust_outline(self, composition: Composition) -> Composition:
        """Return `composition` with its sampled outline made consistent with its other parts."""
        return composition

    def create_encoder(self, width: int) -> torch.nn.Module:
        """Return a network that maps inputs to tokens, [B, regions, width]."""
        raise UserError(f"condition={self.name} has no token encoder. Use adapter.branch=residual.")

    def initialize_encoder(self, encoder: torch.nn.Module, encode_prompt: EncodePrompt) -> None:  # noqa: B027
        """Set the weights of a new `encoder` that start from the base's text encoder."""
