"""Settings for the refiner, the second adapter, which upscales an image by a factor of 2."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from anchorcomp.config.schema import BatchSize, Count, NonNegative, define_section
from anchorcomp.config.training import Precision
from anchorcomp.utils.errors import require

REFINER = "refiner"  # its directory under adapters/
# Ablations: trained with plain squared error, without the anchor, and without the base model.
MSE, NO_ANCHOR, NO_BASE = "mse", "no-anchor", "no-base"
TILE_MULTIPLE = 16  # the VAE also encodes the tile at half size


@define_section("refine.")
class RefineSettings:
    steps: Count = 0
    """Training steps. Above 0, the experiment trains, runs and scores the refiner."""
    tile: Annotated[int, Field(ge=0, le=2048, multiple_of=TILE_MULTIPLE)] = 0
    """Tile size in the upscaled image; 0 is the short side of the training frame."""
    batch: BatchSize = 8
    """Tiles per optimizer step, over all processes."""
    learning_rate: NonNegative = 2e-3
    """Peak learning rate."""
    precision: Precision = "auto"
    """As `train.precision`; bf16 is also faster on a CPU that supports it."""
    texture: NonNegative = 2.0
    """Weight of the high-frequency loss, where the low-frequency loss has weight 1."""
    ablations: list[Literal["mse", "no-anchor", "no-base"]] = field(default_factory=list)
    """Each trains and scores one more refiner."""
    pictures: Annotated[int, Field(ge=2, le=2000)] = 100
    """Maximum number of held-out photos, and of generated images, to upscale and score."""
    strengths: list[Annotated[float, Field(ge=0.05, le=1)]] = field(default_factory=lambda: [0.3])
    """Strengths of the image-to-image baseline."""

    def __post_init__(self) -> None:
        require(
            self.tile != TILE_MULTIPLE, f"refine.tile={self.tile} must be at least {2 * TILE_MULTIPLE}, or 0."
        )

    def compute_tile_size(self, width: int, height: int) -> int:
        """Return the tile size for a training frame of `width` x `height`."""
        return self.tile or max(min(width, height) // TILE_MULTIPLE, 2) * TILE_MULTIPLE

    @property
    def ablations_by_refiner(self) -> dict[str, str]:
        """The ablation of each refiner, by name."""
        return {REFINER: "", **{f"{REFINER}-{name}": name for name in self.ablations}}

    @property
    def strengths_by_baseline(self) -> dict[str, float]:
        """The strength of each image-to-image baseline, by name."""
        return {f"image-to-image-{strength:g}": strength for strength in self.strengths}
