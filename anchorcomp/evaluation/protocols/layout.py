"""The layout protocol: the layouts and captions of held-out photos, scored by IoU."""

__lazy_modules__ = [
    "numpy",
    "pandas",
    "anchorcomp.composition.class_maps",
    "anchorcomp.composition.types",
    "anchorcomp.sampling.sampler",
]

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import pandas as pd

from anchorcomp.composition.class_maps import compute_image_iou, count_overlaps
from anchorcomp.composition.types import MAX_REGIONS, Composition
from anchorcomp.config.settings import ModelId
from anchorcomp.evaluation.baselines import CONTROLNET, GLIGEN, MAX_GLIGEN_BOXES
from anchorcomp.evaluation.protocols.base import EvaluationProtocol, Row
from anchorcomp.evaluation.suites import (
    FIRST_VALIDATION_SEED,
    LAYOUTS,
    NOISE,
    SHUFFLED_LAYOUT_COUNT,
    VALIDATION,
    EvaluationSample,
    Suite,
)
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.utils.errors import require


class LayoutProtocol(EvaluationProtocol):
    """Validation uses the layouts of training photos, so the held-out layouts select no checkpoint."""

    main_suite = LAYOUTS
    columns = ("photo", "iou", "iou_shuffled", "regions", "regions_dropped")
    needs_annotations = True

    @property
    def needs_segmenter(self) -> bool:
        return True

    @property
    def validation_description(self) -> str:
        return "1 - IoU, on training photos' layouts and by the tables' segmenter"

    def list_suites(self, model: ModelId) -> list[Suite]:
        generate = self.settings.generate
        require(
            not generate.has_paper_tables and generate.validation != "paper",
            f"The anchor paper's tables and validation request horizons, which condition="
            f"{self.settings.condition} does not take. "
            "Set generate.table3_seeds=0 generate.table4_seeds=0 generate.validation=sweep.",
        )
        return [Suite(LAYOUTS, [], generate.seeds, [None], photos_of=model.category)]

    def create_validation_suite(self, category: str) -> Suite:
        seed_count = self.settings.generate.validation_seeds
        return Suite(VALIDATION, [], seed_count, [None], FIRST_VALIDATION_SEED, photos_of=category)

    def create_noise_suite(self) -> Suite:
        settings = self.settings
        return Suite(NOISE, [], settings.evaluate.noise_pictures, [None], photos_of=settings.category[0])

    def resolve_suite(self, suite: Suite) -> Suite:
        split = "train" if suite.name == VALIDATION else "val"
        return replace(suite, prompts=self.annotations.list_prompts(suite.photos_of, split, suite.seeds))

    def create_composition(self, sampler: Sampler, sample: EvaluationSample) -> Composition:
        return sampler.create_composition(layout=self.annotations.read_layout(sample.photo))

    def measure_images(
        self, suite: Suite | None, samples: Sequence[EvaluationSample], images: Sequence[np.ndarray]
    ) -> list[Row]:
        files = [prompt.photo for prompt in suite.prompts] if suite else []
        offsets = range(1, min(SHUFFLED_LAYOUT_COUNT + 1, len(files)))
        rows = []
        for sample, rgb in zip(samples, images, strict=True):
            shuffled_files = [files[(sample.series + offset) % len(files)] for offset in offsets]
            rows.append(self._score_image(rgb, sample.photo, shuffled_files))
        return rows

    def measure_photos(self, files: Sequence[str], images: Sequence[np.ndarray]) -> list[Row]:
        return [self._score_image(rgb, file, []) for file, rgb in zip(files, images, strict=True)]

    def add_derived_columns(self, rows: pd.DataFrame) -> pd.DataFrame:
        variants = self.settings.variants.items()
        limits = {name: variant.adapter.max_regions for name, variant in variants if variant.is_conditioned}
        limits |= {CONTROLNET: MAX_REGIONS, GLIGEN: MAX_GLIGEN_BOXES}
        dropped = (rows["regions"].astype(float) - rows["variant"].map(limits).astype(float)).clip(lower=0)
        return rows.assign(regions_dropped=dropped.astype("Int64"))

    def compute_validation_errors(self, rows: pd.DataFrame) -> pd.Series:
        return 1 - rows["iou"].astype(float)

    def _score_image(self, rgb: np.ndarray, file: str | None, shuffled_files: Sequence[str]) -> Row:
        """Score `rgb` against the layout of the photo `file`, and as a control against `shuffled_files`."""
        class_map, config = self._segmenter(rgb), self._segmenter.config
        overlaps, *shuffled_overlaps = (
            count_overlaps(self.annotations.read_layout(name), class_map, config.classes, config.background)
            for name in (file, *shuffled_files)
        )
        shuffled_ious = [iou for iou in map(compute_image_iou, shuffled_overlaps) if iou is not None]
        return {
            "photo": file,
            "iou": compute_image_iou(overlaps),
            "iou_shuffled": fmean(shuffled_ious) if shuffled_ious else None,
            "regions": len(self.annotations.read_layout(file).classes),
            "overlaps": overlaps,
        }


PROTOCOL = LayoutProtocol
