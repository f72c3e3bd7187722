"""Each evaluation protocol's part of the report. The module of its name defines `build_findings`."""

from dataclasses import dataclass

from anchorcomp.config.settings import ModelId
from anchorcomp.evaluation.statistics import Estimate
from anchorcomp.report.figures import Figure, Gallery
from anchorcomp.report.table import Table


@dataclass(frozen=True)
class Findings:
    metric_name: str  # of the headline metric
    scores: dict[ModelId, Estimate]
    is_error: bool  # whether lower scores are better
    evaluator_description: str  # completes "Images are measured by ..."
    control: list[Table | Figure]
    images: list[Figure]
    failures: list[Table | Gallery]
    warnings: tuple[str, ...] = ()  # for the top of the page
