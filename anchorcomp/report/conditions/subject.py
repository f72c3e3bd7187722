"""The report of subjects: how well they follow their boxes, and the effect on the horizon."""

from dataclasses import replace

import pandas as pd

from anchorcomp.config.settings import Settings
from anchorcomp.detectors.segmenter_config import SegmenterConfig
from anchorcomp.evaluation.metrics import horizon, subject
from anchorcomp.evaluation.protocols import EvaluationProtocol
from anchorcomp.evaluation.results import Results
from anchorcomp.evaluation.statistics import MetricValue, Missing
from anchorcomp.evaluation.suites import CENTRES, SUBJECTS, SWEEP
from anchorcomp.report.conditions import Findings
from anchorcomp.report.conditions.horizon import build_findings as build_horizon_findings
from anchorcomp.report.failures import build_failures
from anchorcomp.report.figures import build_sweep_sheet
from anchorcomp.report.table import (
    IMAGES,
    MODEL,
    NOISE_ROW,
    SEED_INTERVALS,
    Cell,
    Column,
    Table,
    format_photo_label,
)
from anchorcomp.utils.rendering import BOX_LEGEND, HORIZON_LEGEND

_MAX_MISS_RATE = 0.25  # of the held-out photos' subjects, before the report warns


def build_findings(protocol: EvaluationProtocol, results: Results) -> Findings:
    settings, suites = protocol.settings, results.group_by_model(SUBJECTS)
    if settings.scenes.count:
        segmenter = SegmenterConfig.read(settings.output_directory).description
        evaluator = f"the largest connected component in the output of {segmenter}."
    elif settings.subject.table:
        evaluator = f"{settings.subject.detector}."
    else:
        evaluator = f"{settings.subject.detector}, which also labelled the photos and so is not independent."
    warnings = list_detector_warnings(protocol.detector, results) if protocol.detector else ()
    tables = _build_subject_table(settings, results, evaluator), _build_position_table(results)
    horizon_findings, legend = build_horizon_findings(protocol, results), f"{BOX_LEGEND} {HORIZON_LEGEND}"
    sheets = [
        build_sweep_sheet(
            f"subject-{model.name}",
            f"{model.name}: subject",
            f"A row for each target, with the first seeds. {legend}",
            settings.output_directory,
            rows,
        )
        for model, rows in suites.items()
    ]
    return Findings(
        "Centre error",
        {model: subject.compute_centre_error(rows) for model, rows in suites.items()},
        True,
        f"{horizon_findings.evaluator_description} Subjects are measured by {evaluator}",
        [
            *(replace(table, warnings=warnings) for table in tables),
            _build_horizon_table(settings, results),
            *horizon_findings.control,
        ],
        [*sheets, *horizon_findings.images],
        build_failures(
            settings.output_directory,
            suites,
            "Centre error",
            subject.compute_centre_errors,
            subject.get_detection_mask,
            legend,
        ),
        warnings,
    )


def list_detector_warnings(detector: str, results: Results) -> tuple[str, ...]:
    """Return a warning if `detector` misses many of the held-out photos' subjects."""
    photos = results.photos.dropna(subset="target_subject_x")
    photos = photos.loc[[bool(categories) for categories in photos["reference_for"]]]
    missed = int((~subject.get_in_box_mask(photos)).sum())
    warning = (
        f"{detector} misses the subject of {missed} of the {len(photos)} held-out photos that have one: it "
        "finds none, or something outside the photo's box. The centre errors therefore say little about "
        "the models. Look at the images, or name a subject.detector that knows these subjects."
    )
    return (warning,) if missed > _MAX_MISS_RATE * len(photos) else ()


def _build_subject_table(settings: Settings, results: Results, evaluator: str) -> Table:
    rows: list[list[Cell]] = [
        [model.name, len(suite), *_compute_scores(suite), subject.compute_shuffled_error(suite)]
        for model, suite in results.group_by_model(SUBJECTS).items()
    ]
    noise = results.noise
    rows.append(
        [
            NOISE_ROW,
            len(noise),
            None,
            None,
            None,
            subject.compute_miss_rate(noise),
            subject.compute_shuffled_error(noise),
        ]
    )
    for category in dict.fromkeys(settings.category):
        photos = results.get_reference_photos(category).dropna(subset="target_subject_x")
        if len(photos):
            rows.append([format_photo_label(category), len(photos), *_compute_scores(photos), None])
    return Table(
        "subject",
        "Requested against measured subject",
        f"Centres from {CENTRES[0]} to {CENTRES[-1]} of the frame both ways. Centre error is the distance "
        f"between the centres, in fractions of the frame's sides, and {horizon.MISSED_ERROR} for a missed "
        "subject. Size error is the mean of the errors in width and height, where a subject was found. The "
        "photos' row, against their labelled boxes, is the evaluator's floor. Shuffled scores each image "
        f"against every centre. Subjects are measured by {evaluator} {SEED_INTERVALS}",
        [
            MODEL,
            IMAGES,
            Column("Centre error ↓"),
            Column("Where found ↓"),
            Column("Size error ↓"),
            Column("No subject ↓"),
            Column("Shuffled centres"),
        ],
        rows,
    )


def _compute_scores(rows: pd.DataFrame) -> list[MetricValue]:
    scores = (
        subject.compute_centre_error,
        subject.compute_detected_centre_error,
        subject.compute_size_error,
        subject.compute_miss_rate,
    )
    return [score(rows) for score in scores]


def _build_position_table(results: Results) -> Table:
    def compute_error(rows: pd.DataFrame, x: float, y: float) -> MetricValue:
        selected = rows[(rows["target_subject_x"] == x) & (rows["target_subject_y"] == y)]
        return (
            subject.compute_centre_error(selected)
            if len(selected)
            else Missing("No image. Raise generate.seeds.")
        )

    return Table(
        "subject-places",
        "Centre error at each position",
        "A row for each height of the centre, and a column for each distance from the left. "
        f"{SEED_INTERVALS}",
        [MODEL, Column("Height"), *(Column(f"{x:g}") for x in CENTRES)],
        [
            [model.name, y, *(compute_error(rows, x, y) for x in CENTRES)]
            for model, rows in results.group_by_model(SUBJECTS).items()
            for y in CENTRES
        ],
    )


def _build_horizon_table(settings: Settings, results: Results) -> Table:
    rows: list[list[Cell]] = []
    sweeps = results.group_by_model(SWEEP)
    for model, suite in results.group_by_model(SUBJECTS).items():
        with_subject, without_subject = (
            horizon.compute_mean_error(suite),
            horizon.compute_mean_error(sweeps[model]),
        )
        rows.append([model.name, len(suite), with_subject, without_subject, with_subject - without_subject])
    return Table(
        "subject-horizon",
        "The horizon's error with and without a subject",
        f"The same prompts, seeds and targets, measured by the {settings.evaluate.judge} detector. "
        "Brackets: 95% bootstrap intervals, with both suites resampled together.",
        [MODEL, IMAGES, Column("With a subject ↓"), Column("Without ↓"), Column("Difference")],
        rows,
    )
