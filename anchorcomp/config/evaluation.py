"""Settings for which images are generated and how they are scored."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from anchorcomp.config.schema import (
    MAX_IMAGES,
    BatchSize,
    Fraction,
    FrameSize,
    ImageCount,
    PositiveCount,
    define_section,
)
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import create_added_field

AUTO, LEARNED, SKY = "auto", "learned", "sky"  # the values of evaluate.segmenter
MAX_VALIDATION_SEEDS = 500  # keeps the validation seeds below those of the suites

SampleSize = Annotated[int, Field(ge=2, le=MAX_IMAGES)]


def _remove_empty_values(entries: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in entries.items() if value}


@define_section("generate.")
class GenerateSettings:
    width: FrameSize = 1024
    """Image width in pixels."""
    height: FrameSize = 536
    """Image height in pixels."""
    prompts: str = "photographic"
    """Prompt lists: a name in configs/prompts, or a file."""
    seeds: Annotated[int, Field(ge=1, le=MAX_IMAGES)] = 20
    """Images per target, or the number of held-out layouts. The prompts cycle over the seeds."""
    targets: list[Fraction] = field(default_factory=lambda: [0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8])
    """Horizon heights to request, from 0 (top) to 1 (bottom)."""
    avg_saliency: list[Fraction] = field(default_factory=list)
    """Levels for a sweep of the mean saliency."""
    fg_ratio: list[Fraction] = field(default_factory=list)
    """Levels for a sweep of the foreground ratio."""
    table3_seeds: ImageCount = 0
    """Above 0, adds the anchor paper's Table 3 suite with this many images per model."""
    table4_seeds: ImageCount = 0
    """The same for its Table 4."""
    validation: Literal["sweep", "paper"] = "sweep"
    """Validation targets during training; `paper` is the single target 0.333."""
    validation_seeds: Annotated[int, Field(ge=1, le=MAX_VALIDATION_SEEDS)] = 4
    """As `generate.seeds`, for validation."""
    batch: BatchSize = 4
    """Images per batch."""
    shard_size: PositiveCount = 200
    """Images per task, rounded down to whole batches."""
    shape_seeds: ImageCount = create_added_field(0)
    """Maximum seeds of the tilt and skyline suites, for adapters with `adapter.outline`."""
    controlnet: str = create_added_field("")
    """ControlNet to compare layouts with: a hub name or a diffusers directory."""
    controlnet_base: str = create_added_field("")
    """The base model that it was trained on. Empty: `base`."""
    controlnet_palette: str = create_added_field("")
    """YAML file with its colour for each class."""
    gligen: str = create_added_field("")
    """GLIGEN model to compare layouts with: a hub name or a diffusers directory."""

    def __post_init__(self) -> None:
        require(bool(self.targets), "generate.targets is empty. Give heights such as 0.2,0.5,0.8.")
        sweeps = {"targets": self.targets, "avg_saliency": self.avg_saliency, "fg_ratio": self.fg_ratio}
        for key, levels in sweeps.items():
            require(len(set(levels)) == len(levels), f"generate.{key}={levels} must not repeat a value.")
            require(
                self.seeds * len(levels) <= MAX_IMAGES,
                f"generate.seeds={self.seeds} for each of generate.{key} is {self.seeds * len(levels):,} "
                f"images; the limit is {MAX_IMAGES:,}. Lower generate.seeds.",
            )

    @property
    def has_paper_tables(self) -> bool:
        """Whether the anchor paper's metrics are requested."""
        return bool(self.table3_seeds or self.table4_seeds)


@define_section("evaluate.")
class EvaluateSettings:
    judge: Literal["dinov2", "skyline"] = "dinov2"
    """Evaluator that measures horizons in generated images; `skyline` needs no download."""
    reference_photos: SampleSize = 300
    """Maximum number of held-out photos that generated images are compared with."""
    classifier_photos: SampleSize = 200
    """Maximum number of training photos that the category classifier is fitted to."""
    noise_pictures: Annotated[int, Field(ge=2, le=10_000)] = 60
    """Number of noise images that are scored as a reference."""
    clip_weights: str = "openai"
    """Weights for the CLIP metrics: `openai`, `laion2b_s34b_b79k`, or a file."""
    clip_model: str = ""
    """open_clip architecture of that file, which determines the activation."""
    niqe_weights: str = ""
    """NIQE parameters as a .mat file. Empty: pyiqa's."""
    segmenter: Literal["auto", "learned", "sky"] = create_added_field("auto")
    """What measures layouts: a network trained on the photos, or the dinov2 evaluator's sky map.
    `auto` is `sky` if that is the evaluator and the classes are sky and other."""
    segmenter_steps: PositiveCount = create_added_field(600)
    """Training steps of the learned segmenter."""
    mask_paper: bool = create_added_field(False)
    """Add FID, CLIP similarity and the mask paper's tables to a layout experiment."""
    fid_weights: str = create_added_field("")
    """Inception weights for FID, as .pth or .safetensors. Empty: pyiqa's."""
    steps: list[PositiveCount] = create_added_field([])
    """Validated training steps to evaluate, each as a model beside the kept step."""
    metrics: list[str] = create_added_field([])
    """User metrics as module:function. Each becomes a column."""
    detectors: list[str] = create_added_field([])
    """User horizon detectors as module:function. Each one's error becomes a column."""
    external: Annotated[dict[str, str], AfterValidator(_remove_empty_values)] = create_added_field({})
    """An adapter's directory, or one of images for `anchorcomp requests`. An empty value removes NAME."""
    labels: Annotated[dict[str, str], AfterValidator(_remove_empty_values)] = create_added_field({})
    """Display name of the variant or external method NAME in the report. An empty value removes it."""

    def __post_init__(self) -> None:
        require(
            len(set(self.labels.values())) == len(self.labels),
            f"evaluate.labels={self.labels} repeats a label. Give each row its own.",
        )
        require(
            self.segmenter != SKY or self.judge == "dinov2",
            "evaluate.segmenter=sky uses the dinov2 evaluator's sky map. Add evaluate.judge=dinov2.",
        )
