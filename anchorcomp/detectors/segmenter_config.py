"""The segmenter's config, stored with its weights in `<out>/segmenter`. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from anchorcomp.utils.errors import require
from anchorcomp.utils.io import read_json, write_json

VERSION = 1
SEGMENTER_DIRECTORY, CONFIG_FILE, WEIGHTS_FILE = "segmenter", "segmenter.json", "segmenter.safetensors"
PIXELS, DINOV2, SKY_MAP = "pixels", "dinov2", "sky map"
SKY_CLASSES = ("other", "sky")


@dataclass(frozen=True)
class SegmenterConfig:
    kind: str
    classes: list[str]
    width: int  # of the grid on which images are segmented and compared
    height: int
    photos: int = 0
    steps: int = 0
    background: bool = False  # whether unlabelled pixels were trained as one more class, after `classes`

    @classmethod
    def read(cls, output_directory: Path) -> Self:
        path = output_directory / SEGMENTER_DIRECTORY / CONFIG_FILE
        require(path.is_file(), f"{path} is missing. Run `anchorcomp train out={output_directory}` first.")
        return cls(**read_json(path, version=VERSION))

    def write(self, directory: Path) -> None:
        write_json(directory / CONFIG_FILE, asdict(self), version=VERSION)

    @property
    def description(self) -> str:
        if self.kind == SKY_MAP:
            return "the dinov2 evaluator's sky map"
        features = " on frozen DINOv2 features" * (self.kind == DINOV2)
        return (
            f"a small U-Net{features}, trained for {self.steps:,} steps on the masks of "
            f"{self.photos:,} training photos and on no generated image"
        )


def require_sky_classes(classes: Sequence[str]) -> None:
    """Raise UserError unless `classes` are those that the evaluator's sky map can measure."""
    require(
        tuple(sorted(classes)) == SKY_CLASSES,
        f"evaluate.segmenter=sky needs the two classes sky and other, and these masks have {len(classes)} "
        f"({', '.join(classes[:5])}). Use evaluate.segmenter=learned.",
    )
