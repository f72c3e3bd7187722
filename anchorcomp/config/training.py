"""Settings for training the small base model and the adapters."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from anchorcomp.config.schema import (
    BatchSize,
    Count,
    FrameSize,
    NonNegative,
    PositiveCount,
    Seed,
    define_section,
)
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import create_added_field, create_runtime_field

Precision = Literal["auto", "bf16", "fp32"]
# accelerate's trackers. Each is also the name of the module that it needs.
Tracker = Literal[
    "none", "tensorboard", "wandb", "trackio", "comet_ml", "aim", "mlflow", "clearml", "dvclive", "swanlab"
]
# Keys of `train.` that all variants share, because they shape the jobs.
EXPERIMENT_KEYS = ("shard_size", "tracker", "nodes", "processes", "workers", "deepspeed")
# Keys of `train.` that affect how a run executes and not what it learns, so that digests omit them.
RUNTIME_KEYS = (*EXPERIMENT_KEYS, "micro_batch", "gradient_checkpointing", "checkpoint_every")
ChannelCount = Annotated[int, Field(ge=16, le=4096, multiple_of=8)]


@define_section("small_base.")
class SmallBaseSettings:
    """The base model that `base=small` trains on the experiment's photos."""

    family: Literal["sd1", "z-image"] = create_added_field("sd1")
    """Architecture: a UNet as in Stable Diffusion, or a flow-matching transformer."""
    vae_steps: PositiveCount = 1500
    """Training steps of the VAE."""
    steps: PositiveCount = 3000
    """Training steps of the denoiser."""
    batch: BatchSize = 32
    """Images per optimizer step of the denoiser."""
    learning_rate: NonNegative = 4e-3
    """Peak learning rate of the denoiser."""
    latent_deviation: Annotated[float, Field(gt=0)] = 0.4
    """Standard deviation that the latents are scaled to."""
    channels: list[ChannelCount] = field(default_factory=lambda: [32, 64, 96])
    """Channels of each UNet level."""
    attention: list[bool] = field(default_factory=lambda: [False, True, True])
    """Whether each UNet level has attention."""
    self_attention_from: Count = create_added_field(0)
    """First level with self-attention. Earlier ones attend only to the text, which is much cheaper."""
    prediction: Literal["epsilon", "v_prediction"] = "epsilon"
    """Prediction target of the UNet."""
    noise_weight: float = 0.75
    """As a variant's `recipe.noise_weight`."""
    seed: Seed = 0
    """Random seed."""

    def __post_init__(self) -> None:
        require(
            len(self.channels) == len(self.attention) > 0,
            f"small_base.channels={self.channels} must have one value for each level in "
            f"small_base.attention={self.attention}.",
        )


@define_section("train.")
class TrainSettings:
    """The budget and optimizer of every variant that does not override them."""

    width: FrameSize = 768
    """Training frame width in pixels."""
    height: FrameSize = 400
    """Training frame height in pixels."""
    zoom: Annotated[float, Field(ge=1, le=16)] = 1.75
    """A photo too wide to crop vertically is also encoded this many frames high."""
    balance: NonNegative = 0.0
    """0 samples every photo equally often, 1 every category."""
    shard_size: PositiveCount = 1000
    """Photos per encoding task."""
    steps: PositiveCount = 10_000
    """Optimizer steps."""
    resume: bool = create_added_field(False)
    """Continue the longest finished run that differs only by having fewer `train.steps`."""
    init: str = create_added_field("")
    """Adapter directory whose weights training starts from. Empty: new weights."""
    scale_steps: bool = False
    """Train a category for `train.category_steps` times its size relative to the largest category."""
    category_steps: PositiveCount = 4000
    """Steps of the largest category, with `train.scale_steps`."""
    batch: BatchSize = 4
    """Images per optimizer step, over all processes."""
    micro_batch: BatchSize = 4
    """Maximum number of images in one forward pass of one process."""
    learning_rate: NonNegative = 1e-4
    """Peak learning rate."""
    warmup: Count = 500
    """Steps of learning rate warm-up."""
    weight_decay: NonNegative = 0.01
    """AdamW weight decay."""
    clip_norm: NonNegative = 1.0
    """Maximum gradient norm."""
    seed: Seed = 0
    """Random seed."""
    precision: Precision = "auto"
    """`auto` is bf16 on a GPU that supports it, otherwise fp32."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass to save memory."""
    caption_prefix: str = ""
    """Text before every caption."""
    caption_suffix: str = ""
    """Text after every caption."""
    checkpoint_every: PositiveCount = 500
    """Steps between checkpoints."""
    validate_every: PositiveCount = 500
    """Steps between validations."""
    early_stopping: Count = create_added_field(0)
    """Stop after this many validations in a row that do not lower the error by 5%. 0: never."""
    keep: Literal["best", "last"] = "best"
    """Weights to export: the best in validation, or the last."""
    tracker: Tracker = "tensorboard"
    """Experiment tracker."""
    nodes: PositiveCount = 1
    """Nodes per training job."""
    processes: PositiveCount = 1
    """Processes per node, each with one GPU."""
    workers: Annotated[int, Field(ge=0, le=64)] = create_runtime_field(0)
    """Loader processes for each training process. 0: one thread loads the batches."""
    deepspeed: bool = False
    """Use DeepSpeed ZeRO-2."""

    def __post_init__(self) -> None:
        require(
            self.batch % (self.nodes * self.processes) == 0,
            f"train.batch={self.batch} does not split over {self.nodes * self.processes} processes. "
            "Make it a multiple of train.nodes x train.processes.",
        )
