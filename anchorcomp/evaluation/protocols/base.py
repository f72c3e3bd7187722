"""The interface of an evaluation protocol. Planning imports protocols, so their heavy imports are lazy."""

__lazy_modules__ = [
    "numpy",
    "pandas",
    "anchorcomp.composition.types",
    "anchorcomp.detectors.segmenter",
    "anchorcomp.evaluation.annotations",
    "anchorcomp.sampling.sampler",
]

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from anchorcomp.composition.types import Composition, Detection
from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.detectors.segmenter import Segmenter
from anchorcomp.evaluation.annotations import CroppedAnnotations
from anchorcomp.evaluation.prompts import PromptFile, read_prompts
from anchorcomp.evaluation.suites import EvaluationSample, Shard, Suite
from anchorcomp.sampling.sampler import Sampler

type Row = dict[str, Any]


class EvaluationProtocol(ABC):
    """Which samples evaluate a condition, and how their images are measured."""

    main_suite: str  # the suite of the report's headline and quality table
    columns: tuple[str, ...] = ()  # additional columns of results.csv
    needs_annotations = False  # whether samples and scores depend on the photos' annotations

    def __init__(self, settings: Settings, photo_categories: Collection[str] = ()) -> None:
        self.settings = settings
        self._photo_categories = photo_categories

    @property
    @abstractmethod
    def validation_description(self) -> str:
        """A description of the mean validation error, for the report."""

    @abstractmethod
    def list_suites(self, model: ModelId) -> list[Suite]:
        """Return the suites that `model` generates."""

    @abstractmethod
    def create_validation_suite(self, category: str) -> Suite:
        """Return the suite that selects a checkpoint. No other suite may use its seeds or layouts."""

    @abstractmethod
    def create_noise_suite(self) -> Suite:
        """Return the suite of the noise control."""

    @abstractmethod
    def create_composition(self, sampler: Sampler, sample: EvaluationSample) -> Composition:
        """Return the composition that `sample` requests from `sampler`."""

    @abstractmethod
    def compute_validation_errors(self, rows: pd.DataFrame) -> pd.Series:
        """Return the validation error of each of `rows`. NaN excludes a row from the mean."""

    @property
    def needs_segmenter(self) -> bool:
        """Whether measuring needs the segmenter."""
        return False

    @property
    def detector(self) -> str:
        """The object detector that measuring needs, or an empty string."""
        return ""

    def resolve_suite(self, suite: Suite) -> Suite:
        """Return `suite` with the fields that come from annotations, which do not exist when planning."""
        return suite

    def measure_images(
        self, suite: Suite | None, samples: Sequence[EvaluationSample], images: Sequence[np.ndarray]
    ) -> list[Row]:
        """Return this protocol's measurements of each of `images`. `suite` is None during validation."""
        return [{} for _ in images]

    def measure_detection(self, sample: EvaluationSample, rgb: np.ndarray, detection: Detection) -> Row:
        """Return this protocol's measurements of the image `rgb` that need the evaluator's `detection`."""
        return {}

    def measure_photos(self, files: Sequence[str], images: Sequence[np.ndarray]) -> list[Row]:
        """Return the measurements of the photos `files`, with their annotations as the targets."""
        return [{} for _ in images]

    def add_derived_columns(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` with the columns that are computed from other columns."""
        return rows

    def list_validation_samples(self, category: str) -> list[EvaluationSample]:
        """Return the samples that training generates to select a checkpoint for `category`."""
        return self.resolve_suite(self.create_validation_suite(category)).list_samples()

    def resolve_shard(self, fields: dict[str, Any]) -> Shard:
        """Return the shard with the JSON `fields`, with its suite resolved."""
        shard = Shard.from_json(fields)
        return replace(shard, suite=self.resolve_suite(shard.suite))

    @cached_property
    def prompts(self) -> PromptFile:
        return read_prompts(self.settings.generate.prompts, self._photo_categories)

    @cached_property
    def annotations(self) -> CroppedAnnotations:
        return CroppedAnnotations(self.settings)

    @cached_property
    def _segmenter(self) -> Segmenter:
        return Segmenter(self.settings.output_directory)
