"""Measures a fitted adapter beside the bare base, on seeds that neither training nor validation used."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import pandas as pd

from anchorcomp.config.settings import MIXED, Settings
from anchorcomp.detectors.registry import load_detector
from anchorcomp.evaluation.metrics.horizon import MISSED_ERROR, compute_errors, get_detection_mask
from anchorcomp.evaluation.prompts import read_prompts
from anchorcomp.evaluation.suites import SWEEP, EvaluationSample, Suite
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.utils.progress import Progress
from anchorcomp.utils.rendering import HORIZON_LEGEND, Panel, render_contact_sheet

_PANEL_WIDTH = 320


@dataclass(frozen=True)
class FitSummary:
    error: float
    base_error: float  # of the same prompts and seeds without the adapter, against every target
    image_count: int
    miss_count: int
    detector: str

    def __str__(self) -> str:
        return (
            f"Mean horizon error on unseen seeds: {self.error:.3f} with the adapter, {self.base_error:.3f} "
            f"for the bare base.\nThe {self.detector} detector, which also labelled the training images, "
            f"missed {self.miss_count} of {self.image_count} horizons. A miss counts {MISSED_ERROR}."
        )


def measure_adapter(
    settings: Settings, sampler: Sampler, progress: Progress
) -> tuple[FitSummary, np.ndarray]:
    """Return the summary of `sampler`'s adapter, and a contact sheet whose first row is the bare base's."""
    generate, targets = settings.generate, sorted(settings.generate.targets)
    prompts = read_prompts(generate.prompts).select_prompts(MIXED)
    samples = Suite(SWEEP, prompts, generate.seeds, targets).list_samples()
    base_samples = Suite(SWEEP, prompts, generate.seeds, [None]).list_samples()
    panels, base_panels = (
        _generate_panels(settings, sampler, part, progress) for part in (samples, base_samples)
    )
    rows = _create_rows(panels, [sample.target_y for sample in samples])
    base_rows = _create_rows([base_panels[sample.series] for sample in samples], rows["target_y"])
    summary = FitSummary(
        float(compute_errors(rows).mean()),
        float(compute_errors(base_rows).mean()),
        len(rows),
        int((~get_detection_mask(rows)).sum()),
        settings.extract.detector,
    )
    sheet = render_contact_sheet(
        [base_panels, *(panels[index :: len(targets)] for index in range(len(targets)))],
        _PANEL_WIDTH,
        row_labels=["bare base", *(f"{target:g}" for target in targets)],
        column_labels=[sample.prompt for sample in base_samples],
        footer=HORIZON_LEGEND,
    )
    return summary, sheet


def _generate_panels(
    settings: Settings, sampler: Sampler, samples: Sequence[EvaluationSample], progress: Progress
) -> list[Panel]:
    generate, panels = settings.generate, list[Panel]()
    for batch in batched(samples, generate.batch):
        images = sampler.generate_images(
            [sample.prompt for sample in batch],
            [sample.seed for sample in batch],
            [sampler.create_composition(sample.target_y) for sample in batch],
            width=generate.width,
            height=generate.height,
            lora_strength=float(batch[0].target_y is not None),
        )
        for sample, image in zip(batch, images, strict=True):
            anchor = load_detector(settings.extract.detector)(image).anchor
            panels.append(
                Panel(image, (), sample.target_y, anchor.horizon_y if anchor.horizon_conf else None)
            )
        progress("test images", len(panels), len(samples))
    return panels


def _create_rows(panels: Sequence[Panel], targets: Sequence[float | None]) -> pd.DataFrame:
    heights = pd.Series([panel.measured_horizon for panel in panels], dtype=float)
    return pd.DataFrame({"target_y": targets, "horizon_y": heights, "horizon_conf": heights.notna()})
