"""The subject protocol: the horizon suites, and the sweep again with a subject box in each sample."""

__lazy_modules__ = [
    "numpy",
    "pandas",
    "anchorcomp.composition.class_maps",
    "anchorcomp.composition.types",
    "anchorcomp.detectors.subject",
    "anchorcomp.evaluation.metrics.subject",
    "anchorcomp.sampling.sampler",
]

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from anchorcomp.composition.class_maps import find_largest_component
from anchorcomp.composition.types import Box, Composition
from anchorcomp.config.data import SCENE_SUBJECT
from anchorcomp.config.settings import ModelId
from anchorcomp.detectors.subject import load_subject_detector
from anchorcomp.evaluation.metrics.subject import compute_centre_errors
from anchorcomp.evaluation.protocols.base import Row
from anchorcomp.evaluation.protocols.horizon import HorizonProtocol
from anchorcomp.evaluation.suites import BOX_FIELDS, SUBJECTS, TARGET_BOX_COLUMNS, EvaluationSample, Suite
from anchorcomp.sampling.sampler import Sampler


class SubjectProtocol(HorizonProtocol):
    """With `subject.table`, validation uses the horizon alone: the detector may not find those subjects."""

    main_suite = SUBJECTS
    columns = (*TARGET_BOX_COLUMNS, *(f"subject_{name}" for name in BOX_FIELDS), "centre_error")
    needs_annotations = True

    @property
    def needs_segmenter(self) -> bool:
        return self.settings.scenes.count > 0

    @property
    def detector(self) -> str:
        return "" if self.needs_segmenter else self.settings.subject.detector

    @property
    def validation_description(self) -> str:
        if self.settings.subject.table:
            return f"horizon's {super().validation_description}"
        return f"sum of the subject's centre error and the horizon's {super().validation_description}"

    def list_suites(self, model: ModelId) -> list[Suite]:
        sweep, *others = super().list_suites(model)
        return [sweep, replace(sweep, name=SUBJECTS, photos_of=model.category), *others]

    def create_validation_suite(self, category: str) -> Suite:
        return replace(super().create_validation_suite(category), photos_of=category)

    def resolve_suite(self, suite: Suite) -> Suite:
        if not suite.photos_of:
            return suite
        return replace(suite, sizes=self.annotations.list_subject_sizes(suite.photos_of))

    def create_composition(self, sampler: Sampler, sample: EvaluationSample) -> Composition:
        return replace(
            super().create_composition(sampler, sample), subject=Box(*sample.box) if sample.box else None
        )

    def measure_images(
        self, suite: Suite | None, samples: Sequence[EvaluationSample], images: Sequence[np.ndarray]
    ) -> list[Row]:
        if suite is None and self.settings.subject.table:
            return super().measure_images(suite, samples, images)
        return [_create_box_row("subject", box) for box in self._detect_subjects(images)]

    def measure_photos(self, files: Sequence[str], images: Sequence[np.ndarray]) -> list[Row]:
        return [
            _create_box_row("target_subject", self.annotations.read_subject(file))
            | _create_box_row("subject", box)
            for file, box in zip(files, self._detect_subjects(images), strict=True)
        ]

    def add_derived_columns(self, rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows.astype(dict.fromkeys(rows.columns.intersection(self.columns), float))
        return rows.assign(centre_error=compute_centre_errors(rows))

    def compute_validation_errors(self, rows: pd.DataFrame) -> pd.Series:
        if self.settings.subject.table:
            return super().compute_validation_errors(rows)
        return super().compute_validation_errors(rows) + self.add_derived_columns(rows)["centre_error"]

    def _detect_subjects(self, images: Sequence[np.ndarray]) -> list[Box | None]:
        if self.detector:
            return load_subject_detector(self.detector)(images)
        class_index = self._segmenter.config.classes.index(SCENE_SUBJECT)
        return [find_largest_component(self._segmenter(rgb) == class_index) for rgb in images]


def _create_box_row(prefix: str, box: Box | None) -> Row:
    return {f"{prefix}_{name}": getattr(box, name, None) for name in BOX_FIELDS}


PROTOCOL = SubjectProtocol
