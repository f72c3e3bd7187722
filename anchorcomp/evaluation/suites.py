"""Suites of evaluation samples, and the shards that tasks generate and score.

The field names of these dataclasses are stored in task arguments and score files, and enter digests.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, Self

from anchorcomp.config.evaluation import GenerateSettings
from anchorcomp.config.settings import ModelId
from anchorcomp.evaluation.prompts import Prompt
from anchorcomp.utils.io import compute_digest, create_added_field

SWEEP = "sweep"
SUBJECTS = "subject"  # the sweep with a subject box in each sample
LAYOUTS = "layout"
TILT = "tilt"  # `level` is the requested camera roll
SKYLINE = "skyline"  # each sample requests a skyline, whose shape follows from its seed
VALIDATION = "validation"
TABLE3 = "table3"
TABLE4 = "table4"
MATCHED = "matched"  # "matched-desert" gives the mixed model the desert model's Table 4 samples
NOISE = "noise"  # a control: uniform noise instead of generated images
PHOTOS = "photos"  # a control: held-out photos
STEERED_FIELDS = (
    "avg_saliency",
    "fg_ratio",
)  # a suite with one of these names sweeps that field of the anchor

PAPER_TARGET = 0.333
STEERED_TARGET = 0.5
FIRST_VALIDATION_SEED = 42
FIRST_SEED = 1000
CENTRES = (0.15, 0.333, 0.5, 0.667, 0.85)  # of requested subjects, on both axes
BOX_FIELDS = ("x", "y", "width", "height")
TARGET_BOX_COLUMNS = tuple(f"target_subject_{name}" for name in BOX_FIELDS)
SHUFFLED_LAYOUT_COUNT = 8  # the number of other layouts that an image is scored against

RESULT_COLUMNS = (  # of results.csv, for every condition
    "category", "variant", "prompt", "seed", "target_y", "horizon_y", "file", "horizon_conf", "error",
    "suite", "series", "prompt_category", "level", "avg_saliency", "fg_ratio", "contrast", "clipped",
    "paper_horizon_y", "paper_horizon_conf", "thirds", "sharpness", "clip_score", "niqe",
    "pixels", "problems",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class EvaluationSample:
    """The prompt, seed and requested composition of one image."""

    suite: str
    prompt: str
    prompt_category: str
    series: int  # equal for samples that differ only in the swept value, across models too
    seed: int
    target_y: float | None
    level: float | None = None  # the requested value, in a suite of STEERED_FIELDS or TILT
    target_subject_x: float | None = None
    target_subject_y: float | None = None
    target_subject_width: float | None = None
    target_subject_height: float | None = None
    photo: str | None = None  # the photo whose layout is requested

    @property
    def name(self) -> str:
        """The image's file stem, unique within its suite."""
        swept_value = self.target_y if self.level is None else self.level
        return str(self.seed) if swept_value is None else f"{self.seed}-{swept_value}"

    @property
    def box(self) -> list[float] | None:
        """The requested subject as [x, y, width, height]."""
        return None if self.target_subject_x is None else [getattr(self, name) for name in TARGET_BOX_COLUMNS]


@dataclass(frozen=True)
class Suite:
    """`seeds` series of samples. A series has one prompt, and one sample for each of `levels`."""

    name: str
    prompts: list[Prompt]
    seeds: int
    levels: Sequence[float | None]  # None requests no horizon
    first_seed: int = FIRST_SEED
    hold_seed: bool = True  # False gives each level a new seed, so an unconditioned model repeats no image
    photos_of: str = create_added_field(
        ""
    )  # the category whose photos supply `prompts` or `sizes` at run time
    sizes: list[list[float]] = create_added_field([])  # of subjects; if not empty, every sample has a subject

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "prompts": [Prompt(**prompt) for prompt in fields["prompts"]]})

    def __len__(self) -> int:
        return self.seeds * len(self.levels)

    def fill_missing_prompts(self) -> Self:
        """Return a suite with this one's sample names, which can be listed before `prompts` is resolved."""
        return replace(self, prompts=self.prompts or [Prompt("", "")])

    def list_samples(self, start: int = 0, stop: int | None = None) -> list[EvaluationSample]:
        """Return the samples with indices from `start` to `stop`."""
        indices = range(len(self))[start:stop]
        return [self._create_sample(*divmod(index, len(self.levels))) for index in indices]

    def _create_sample(self, series: int, level_index: int) -> EvaluationSample:
        prompt = self.prompts[series % len(self.prompts)]
        seed = self.first_seed + series + (0 if self.hold_seed else level_index * self.seeds)
        level = self.levels[level_index]
        targets: dict[str, Any] = {"target_y": level, "photo": prompt.photo or None}
        if self.name in (*STEERED_FIELDS, TILT):
            targets |= {"target_y": STEERED_TARGET, "level": level}
        if self.sizes:
            targets |= zip(TARGET_BOX_COLUMNS, self._compute_box(series, level_index), strict=True)
        return EvaluationSample(self.name, prompt.text, prompt.category, series, seed, **targets)

    def _compute_box(self, series: int, level_index: int) -> tuple[float, float, float, float]:
        """Return a box scaled to fit the frame. In 25 series, each level occurs with all 25 centres."""
        row, column = divmod((7 * series + 11 * level_index + 8) % len(CENTRES) ** 2, len(CENTRES))
        x, y = CENTRES[column], CENTRES[row]
        width, height = self.sizes[(3 * series + 5 * level_index) % len(self.sizes)]
        scale = min(1, 2 * min(x, 1 - x) / width, 2 * min(y, 1 - y) / height)
        return x, y, round(scale * width, 4), round(scale * height, 4)


@dataclass(frozen=True)
class Shard:
    """Samples `start` to `stop` of a suite. It includes the prompts, so a queued job ignores later edits."""

    model: ModelId
    source: str  # a digest of an image's inputs other than its sample: weights, sampler, size, photos
    suite: Suite
    start: int
    stop: int
    palette: dict[str, str] = create_added_field({})  # ControlNet's class colours, covered by `source`

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        model, suite = ModelId(**fields["model"]), Suite.from_json(fields["suite"])
        return cls(**{**fields, "model": model, "suite": suite})

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.suite.name}-{self.start:06d}"

    def list_samples(self) -> list[EvaluationSample]:
        """Return the samples of this shard."""
        return self.suite.list_samples(self.start, self.stop)

    def get_image_path(self, sample: EvaluationSample) -> str:
        """Return the path of the image for `sample`, relative to the output directory."""
        return f"pictures/{self.model.name}/{self.suite.name}/{sample.name}.png"

    def compute_image_digest(self, sample: EvaluationSample) -> str:
        """Return the digest of all the inputs of the image for `sample`."""
        fields = (sample.suite, sample.prompt, sample.seed, sample.target_y, sample.level)
        return compute_digest(self.source, *fields, *filter(None, (sample.box, sample.photo)))


def split_into_shards(
    generate: GenerateSettings, model: ModelId, source: str, suites: Iterable[Suite]
) -> list[Shard]:
    """Split `suites` at batch boundaries, so that batches do not depend on `generate.shard_size`."""
    shard_size = max(generate.shard_size // generate.batch, 1) * generate.batch
    return [
        Shard(model, source, suite, start, min(start + shard_size, len(suite)))
        for suite in suites
        for start in range(0, len(suite), shard_size)
    ]


def get_scores_path(output_directory: Path, name: str) -> Path:
    return output_directory / "scores" / f"{name}.json"


def list_variant_pairs(models: Iterable[ModelId]) -> list[tuple[ModelId, ModelId]]:
    """Return the pairs of `models` that have the same category, and so the same samples."""
    return [(first, second) for first, second in combinations(models, 2) if first.category == second.category]
