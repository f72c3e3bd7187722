"""The horizon protocol: a sweep over target heights, and the suites of the anchor paper's tables."""

__lazy_modules__ = [
    "numpy",
    "pandas",
    "anchorcomp.composition.tilt",
    "anchorcomp.composition.types",
    "anchorcomp.evaluation.metrics.horizon",
    "anchorcomp.evaluation.metrics.shape",
    "anchorcomp.sampling.sampler",
]

from dataclasses import replace

import numpy as np
import pandas as pd

from anchorcomp.composition.tilt import fit_tilt
from anchorcomp.composition.types import OUTLINE_POINTS, Composition, Detection
from anchorcomp.config.settings import MIXED, ModelId
from anchorcomp.evaluation.metrics.horizon import compute_errors, get_detection_mask
from anchorcomp.evaluation.metrics.shape import compute_skyline_error, measure_texture_tilt, sample_skyline
from anchorcomp.evaluation.protocols.base import EvaluationProtocol, Row
from anchorcomp.evaluation.suites import (
    FIRST_VALIDATION_SEED,
    MATCHED,
    NOISE,
    PAPER_TARGET,
    SKYLINE,
    STEERED_FIELDS,
    SWEEP,
    TABLE3,
    TABLE4,
    TILT,
    VALIDATION,
    EvaluationSample,
    Suite,
)
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.utils.errors import require

TILTS = (-15.0, -5.0, 5.0, 15.0)
SKYLINE_TARGETS = (0.35, 0.5, 0.65)


class HorizonProtocol(EvaluationProtocol):
    main_suite = SWEEP
    columns: tuple[str, ...] = ("tilt", "texture_tilt", "skyline_error")

    @property
    def validation_description(self) -> str:
        error = (
            f"deviation from the one target {PAPER_TARGET}"
            if self._uses_paper_validation
            else "mean error over three targets"
        )
        return f"{error}, by the {self.settings.extract.detector} detector"

    def list_suites(self, model: ModelId) -> list[Suite]:
        """Return the sweep, followed by the other suites that the settings enable for `model`."""
        settings, generate = self.settings, self.settings.generate
        require(
            not settings.evaluate.mask_paper,
            f"evaluate.mask_paper=true needs layouts, which condition={settings.condition} does not have. "
            "Set evaluate.mask_paper=false.",
        )
        prompts = self.prompts.select_prompts(model.category)
        sweep = Suite(SWEEP, prompts, generate.seeds, sorted(generate.targets))
        if model.variant not in settings.variants:  # an external method, which has no anchor to sweep
            return [sweep]
        conditioned = settings.variants[model.variant].is_conditioned
        suites = [replace(sweep, hold_seed=conditioned)]
        if conditioned:
            suites += [
                replace(sweep, name=name, levels=sorted(getattr(generate, name))) for name in STEERED_FIELDS
            ]
        if conditioned and settings.variants[model.variant].adapter.outline:
            seed_count = min(generate.seeds, generate.shape_seeds)
            suites.append(Suite(TILT, prompts, seed_count, TILTS))
            suites.append(Suite(SKYLINE, prompts, seed_count, SKYLINE_TARGETS, hold_seed=False))
        if model.category == MIXED:
            suites.append(Suite(TABLE3, prompts, generate.table3_seeds, [PAPER_TARGET]))
        declared_name = settings.resolved_variants[model.variant].declared_name
        if {model.variant, declared_name} & {*(settings.category_variant or settings.variant)}:
            table4 = Suite(TABLE4, prompts, generate.table4_seeds, [PAPER_TARGET])
            suites.append(table4)
            if model.category == MIXED:
                suites += [
                    replace(table4, name=f"{MATCHED}-{name}", prompts=self.prompts.select_prompts(name))
                    for name in dict.fromkeys(settings.category)
                    if name != MIXED
                ]
        return [suite for suite in suites if len(suite)]

    def create_validation_suite(self, category: str) -> Suite:
        generate = self.settings.generate
        if self._uses_paper_validation:
            prompts, targets = self.prompts.select_validation_prompts(category), [PAPER_TARGET]
        else:
            low, high = min(generate.targets), max(generate.targets)
            targets = sorted({low, round((low + high) / 2, 6), high})
            prompts = self.prompts.select_prompts(category)
        return Suite(VALIDATION, prompts, generate.validation_seeds, targets, FIRST_VALIDATION_SEED)

    def create_noise_suite(self) -> Suite:
        prompts = self.prompts.select_prompts(self.settings.category[0])
        return Suite(NOISE, prompts, self.settings.evaluate.noise_pictures, [PAPER_TARGET])

    def create_composition(self, sampler: Sampler, sample: EvaluationSample) -> Composition:
        composition = sampler.create_composition(sample.target_y)
        if sample.suite == TILT:
            return replace(composition, tilt=sample.level or 0.0)
        if sample.suite == SKYLINE:
            return replace(composition, outline=sample_skyline(sample, OUTLINE_POINTS))
        if composition.anchor and sample.level is not None:
            return replace(composition, anchor=replace(composition.anchor, **{sample.suite: sample.level}))
        return composition

    def measure_detection(self, sample: EvaluationSample, rgb: np.ndarray, detection: Detection) -> Row:
        skyline = detection.skyline
        if sample.suite == TILT:
            tilt = fit_tilt(skyline, rgb.shape[1] / rgb.shape[0])
            return {"tilt": tilt, "texture_tilt": measure_texture_tilt(rgb, skyline)}
        if sample.suite == SKYLINE:
            return {"skyline_error": compute_skyline_error(skyline, sample_skyline(sample, len(skyline)))}
        return {}

    def compute_validation_errors(self, rows: pd.DataFrame) -> pd.Series:
        errors = compute_errors(rows)
        # The paper's deviation excludes images without a detected horizon.
        return errors.where(get_detection_mask(rows)) if self._uses_paper_validation else errors

    @property
    def _uses_paper_validation(self) -> bool:
        return self.settings.generate.validation == "paper"


PROTOCOL = HorizonProtocol
