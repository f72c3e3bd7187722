"""A variant: an adapter's architecture, its training recipe and its sampler.

The defaults are the anchor paper's. configs/variants.yaml holds each variant's overrides. Every error
message here starts with its key, which the loader prefixes with `variants.NAME.`.
"""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from anchorcomp.config.schema import Fraction, NonNegative, PositiveCount, define_section
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import create_added_field

MAX_WIDTH = 4096  # of any layer of an adapter

Width = Annotated[int, Field(ge=0, le=MAX_WIDTH)]


@define_section("adapter.")
class AdapterSettings:
    branch: Literal["residual", "decoupled", "concat", "none"] = "decoupled"
    """How the condition enters the denoiser: added to hidden states, or by a UNet's cross-attention."""
    rank: Width = 8
    """Rank of the decoupled keys and values; 0 is full rank."""
    frequencies: Width = 16
    """Number of Fourier frequencies that encode each value."""
    places: list[float] = field(default_factory=list)
    """Offsets below the horizon, as fractions of the frame height. Each has a token for the rows around it.
    Empty: one token for all positions."""
    outline: bool = False
    """The offsets follow the skyline's broad shape instead of a level line."""
    regions: bool = create_added_field(False)
    """Each layout token applies only inside its region."""
    max_regions: Annotated[int, Field(ge=1, le=255)] = create_added_field(30)
    """Maximum number of regions in a layout. The largest are kept; the rest count as unlabelled."""
    blocks: list[Literal["down", "mid", "up"]] = field(default_factory=lambda: ["down", "mid", "up"])
    """UNet blocks that hold the LoRA and the decoupled branch. Backward passes end at the first."""
    lora_rank: Width = 16
    """LoRA rank; 0 is no LoRA."""
    lora_alpha: PositiveCount = 16
    """LoRA scale, times the rank."""
    lora_dropout: Fraction = 0.1
    """LoRA dropout probability."""
    sites: list[Fraction] = create_added_field([0.75])
    """Relative depths, from 0 to 1, of the layers that a residual adapter adds to."""
    features: Annotated[int, Field(ge=1, le=MAX_WIDTH)] = create_added_field(32)
    """Channels of a residual adapter's region network."""
    latent_prior: bool = create_added_field(True)
    """Fit the latent prior that `sampler.prime` scales."""

    def __post_init__(self) -> None:
        require(bool(self.blocks), "adapter.blocks is empty. Choose from: down, mid, up.")
        require(bool(self.sites), "adapter.sites is empty. Give depths from 0 to 1, such as 0.75.")
        require(
            len(self.places) != 1 and self.places == sorted(set(self.places)),
            f"adapter.places={self.places} must be two or more increasing offsets, or empty.",
        )
        if self.branch == "residual":
            return
        require(bool(self.places) or not self.outline, "adapter.outline=true needs adapter.places.")
        for key in ("places", "regions"):
            require(
                self.branch == "decoupled" or not getattr(self, key),
                f"adapter.{key}={getattr(self, key)} needs adapter.branch=decoupled or residual, "
                f"not {self.branch}.",
            )


@define_section("recipe.")
class RecipeSettings:
    crop: Literal["centre", "random"] = "centre"
    """How training crops are positioned."""
    even_share: Fraction = 0.0
    """Fraction of crops that are instead positioned so that horizons are uniform over the frame."""
    min_confidence: NonNegative = 0.0
    """Minimum horizon confidence of the photos that those crops use."""
    high_noise: Annotated[float, Field(ge=1)] = 1.0
    """Noise levels are 1 - u ** high_noise for uniform u, where 1 is pure noise."""
    noise_weight: NonNegative = 0.0
    """The loss is weighted by alpha_bar ** -noise_weight; 1 is the v loss."""
    dropout: list[Fraction] = create_added_field([0.05, 0.05, 0.05])
    """Fractions of examples without text and condition, without text, and without condition."""
    partial_share: Fraction = create_added_field(0.0)
    """Fraction of examples that lose each part or region with probability 1/2."""
    balance: NonNegative = create_added_field(0.0)
    """Minimum `train.balance` of the crops of `recipe.even_share`."""
    learning_rate_scale: NonNegative = create_added_field(1.0)
    """Factor of `train.learning_rate`."""
    preserve_ground: Fraction = create_added_field(0.0)
    """Noise level below which the target under the skyline becomes the base's own prediction."""

    def __post_init__(self) -> None:
        require(
            len(self.dropout) == 3 and sum(self.dropout) < 1,
            f"recipe.dropout={self.dropout} must be three fractions whose sum is less than 1.",
        )


@define_section("sampler.")
class SamplerSettings:
    solver: Literal["ddim", "dpm++", "sde-dpm++", "native"] = "ddim"
    """`sde-dpm++` adds noise at every step; `native` is the base model's scheduler."""
    spacing: Literal["leading", "trailing", "karras"] = "leading"
    """Timestep spacing. `trailing` and `karras` start at the noisiest timestep."""
    steps: Annotated[int, Field(ge=1, le=500)] = 30
    """Denoising steps."""
    text_guidance: NonNegative = 7.5
    """Guidance scale of the prompt."""
    anchor_guidance: NonNegative = 1.5
    """Guidance scale of the condition."""
    joint: bool = create_added_field(False)
    """Guide the condition together with the text, ignoring `sampler.anchor_guidance`."""
    tone_share: NonNegative = 1.0
    """Fraction of the steps after which guidance may not add colour or contrast."""
    guided_share: Fraction = create_added_field(1.0)
    """Fraction of the steps that are guided. Each later step makes one pass."""
    gain: NonNegative = create_added_field(1.0)
    """Factor of the condition's effect in the denoiser. Above 1 it acts like guidance, and costs no pass."""
    prime: NonNegative = 0.0
    """Scale of the latent prior that is added to the initial noise."""
    negative_prompt: str = ""
    """Negative prompt."""

    def __post_init__(self) -> None:
        require(
            self.spacing != "karras" or self.solver != "ddim",
            "sampler.spacing=karras needs sampler.solver=dpm++ or sde-dpm++.",
        )


@define_section()
class Variant:
    like: str = ""
    """Another variant, from which this one inherits every value that it does not set."""
    adapter: AdapterSettings = field(default_factory=AdapterSettings)
    recipe: RecipeSettings = field(default_factory=RecipeSettings)
    sampler: SamplerSettings = field(default_factory=SamplerSettings)
    request: list[float] = field(default_factory=lambda: [0.9, 0.3, 0.15])
    """Confidence, saliency and foreground ratio to request. Empty: those of the training photos."""

    def __post_init__(self) -> None:
        require(len(self.request) in (0, 3), f"request={self.request} must hold three values, or none.")
        require(
            self.adapter.outline or not self.recipe.preserve_ground,
            f"recipe.preserve_ground={self.recipe.preserve_ground} needs adapter.outline=true.",
        )

    @property
    def is_conditioned(self) -> bool:
        """Whether its images can depend on the composition."""
        return self.adapter.branch != "none"

    @property
    def is_trained(self) -> bool:
        return self.is_conditioned or self.adapter.lora_rank > 0
