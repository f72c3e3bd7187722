"""The anchor paper's tables and figures, with its published values and the controls that it lacks."""

import math
from typing import Any

import pandas as pd

from anchorcomp.config.settings import MIXED, ModelId, Settings
from anchorcomp.evaluation.metrics import horizon
from anchorcomp.evaluation.metrics.horizon import PAPER
from anchorcomp.evaluation.metrics.image import PAPER_SIZE
from anchorcomp.evaluation.results import Results
from anchorcomp.evaluation.statistics import MetricValue, Missing, compute_column_mean, compute_difference
from anchorcomp.evaluation.suites import MATCHED, PAPER_TARGET, SWEEP, TABLE3, TABLE4, list_variant_pairs
from anchorcomp.report import published
from anchorcomp.report.figures import Figure, create_panel
from anchorcomp.report.provenance import History
from anchorcomp.report.table import (
    IMAGES,
    MODEL,
    NOISE_ROW,
    PAIRED_INTERVALS,
    SEED_INTERVALS,
    Cell,
    Column,
    Table,
)
from anchorcomp.utils.rendering import HORIZON_LEGEND

PAPER_VARIANT = "paper"
_DETECTION, _DEVIATION = Column("Detection ↑"), Column("Deviation ↓")
_EVALUATOR_ERROR = Column("Evaluator's error ↓", csv_name="Judge's error")
_TABLE3_COLUMNS = [
    _DETECTION, _DEVIATION, Column("Rule of thirds ↑"), Column("Sharpness ↑", 1), Column("CLIP score ↑"),
    Column("NIQE ↓", 2), _EVALUATOR_ERROR,
]  # fmt: skip
_PUBLISHED_NOTE = (
    "Rows marked published are copied from the paper, which used Stable Diffusion 1.5 and other photos."
)


def build_table2(settings: Settings, histories: dict[ModelId, History]) -> Table:
    models = [model for model in histories if model.variant == PAPER_VARIANT] or list(histories)
    no_detection = Missing(horizon.NO_DETECTION_REASON)
    rows: list[list[Cell]] = [
        [
            model.name + " (kept)" * (step == histories[model].exported_step),
            int(step),
            int(images),
            *(no_detection if math.isnan(value) else float(value) for value in values),
        ]
        for model in models
        for step, images, *values, _ in histories[model].validation.itertuples()
    ]
    rows += [
        ["mixed-paper (published)", step, published.TABLE2_IMAGE_COUNT, *values]
        for step, values in published.TABLE2.items()
    ]
    resized = describe_resizing(settings) if settings.extract.detector == "paper" else ""
    return Table(
        "table2",
        "Validation at each checkpoint (the paper's Table 2)",
        f"Target {PAPER_TARGET}, measured by the {settings.extract.detector} detector. Images with no "
        f"horizon are left out of the last three columns. {resized}{_PUBLISHED_NOTE}",
        [
            MODEL,
            Column("Step"),
            IMAGES,
            Column("Detection ↑", 2),
            Column("Mean horizon"),
            Column("Std"),
            _DEVIATION,
        ],
        rows,
    )


def build_table3(settings: Settings, results: Results, weight_labels: dict[str, str]) -> list[Table]:
    """Return the table and its paired differences. `weight_labels` name the weights of CLIP and NIQE."""
    suites = results.group_by_model(TABLE3)
    if not suites:
        return []
    scores = {model: _compute_table3_scores(rows) for model, rows in suites.items()}
    rows: list[list[Cell]] = [[model.name, len(suites[model]), *cells] for model, cells in scores.items()]
    rows.append([NOISE_ROW, len(results.noise), *_compute_table3_scores(results.noise)])
    rows += [
        [f"{MIXED}-{variant} (published)", published.TABLE3_IMAGE_COUNT, *values, None]
        for variant, values in published.TABLE3.items()
    ]
    prompts = next(iter(suites.values()))["prompt"].nunique()
    caption = (
        f"{prompts} prompts at the one target {PAPER_TARGET}. {_describe_detectors(settings)}"
        f"Every variant learnt from the {settings.extract.detector} detector's labels. "
        f"CLIP: {weight_labels['clip_score']}. NIQE: {weight_labels['niqe']}. "
        f"The paper does not define its rule of thirds, so ours may differ. {_PUBLISHED_NOTE} "
        f"{SEED_INTERVALS}"
    )
    differences: list[list[Cell]] = [
        [later.name, earlier.name, *map(compute_difference, scores[later], scores[earlier])]
        for earlier, later in list_variant_pairs(scores)
    ]
    return [
        Table("table3", "Variants (the paper's Table 3)", caption, [MODEL, IMAGES, *_TABLE3_COLUMNS], rows),
        Table(
            "table3-differences",
            "Paired differences between variants",
            f"A minus B, on the same prompts and seeds. {describe_resizing(settings)}{PAIRED_INTERVALS}",
            [Column("A"), Column("B"), *_TABLE3_COLUMNS],
            differences,
        ),
    ]


def build_table4(settings: Settings, results: Results, histories: dict[ModelId, History]) -> list[Table]:
    """Return the table, and each category's model against the mixed one on the same prompts."""
    suites = results.group_by_model(TABLE4)
    if not suites:
        return []
    rows: list[list[Cell]] = []
    differences: list[list[Cell]] = []
    for model, suite in suites.items():
        history = histories.get(model)
        budget = [history.photo_count, history.step_count, history.exported_step] if history else [None] * 3
        rows.append([model.name, *budget, len(suite), *_compute_table4_scores(suite)])
        mixed = ModelId(MIXED, model.variant)
        matched = results.group_by_model(f"{MATCHED}-{model.category}").get(mixed)
        if matched is not None:
            score_differences = map(
                compute_difference, _compute_table4_scores(suite), _compute_table4_scores(matched)
            )
            differences.append([model.name, mixed.name, len(suite), *score_differences])
    rows.append([NOISE_ROW, None, None, None, len(results.noise), *_compute_table4_scores(results.noise)])
    rows += [
        [f"{category}-paper (published)", photos, steps, None, published.TABLE4_IMAGE_COUNT, *values, None]
        for category, (photos, steps, *values) in published.TABLE4.items()
    ]
    scores = [_DETECTION, _DEVIATION, _EVALUATOR_ERROR]
    return [
        Table(
            "table4",
            "Category models (the paper's Table 4)",
            f"Each model receives its category's prompts at the one target {PAPER_TARGET}. "
            f"{_describe_detectors(settings)}{_PUBLISHED_NOTE} {SEED_INTERVALS}",
            [MODEL, Column("Photos"), Column("Steps"), Column("Kept step"), IMAGES, *scores],
            rows,
        ),
        Table(
            "table4-differences",
            "Category models against the mixed model",
            "A minus B, with both given the category's prompts and seeds. "
            f"{describe_resizing(settings)}{PAIRED_INTERVALS}",
            [Column("A"), Column("B"), IMAGES, *scores],
            differences,
        ),
    ]


def build_sweep_table(settings: Settings, results: Results) -> Table:
    targets = settings.generate.targets
    rows: list[list[Cell]] = [
        [
            model.name,
            len(sweep),
            *_compute_paper_scores(sweep),
            horizon.compute_horizon_slope(sweep, PAPER),
            horizon.compute_deviation(horizon.pair_with_every_target(sweep, targets), PAPER),
        ]
        for model, sweep in results.group_by_model(SWEEP).items()
    ]
    noise = horizon.pair_with_every_target(results.noise, targets)
    rows.append([NOISE_ROW, len(results.noise), *_compute_paper_scores(noise), None, None])
    return Table(
        "paper-sweep",
        "The paper's metric over the sweep",
        f"Targets from {min(targets):g} to {max(targets):g}. The paper's detector prefers the line "
        f"nearest 0.30 and sees nothing below 0.60. {describe_resizing(settings)}{SEED_INTERVALS}",
        [MODEL, IMAGES, _DETECTION, _DEVIATION, Column("Slope", 2), Column("Shuffled targets")],
        rows,
    )


def build_figure3(settings: Settings, results: Results) -> list[Figure]:
    """Return the first mountain and desert prompts, with a column for each variant."""
    suites = results.group_by_model(TABLE3)
    if not suites:
        return []
    first_rows = next(iter(suites.values())).drop_duplicates("prompt_category")
    paper_rows = first_rows[first_rows["prompt_category"].isin(["mountain", "desert"])]
    selected, all_rows = paper_rows if len(paper_rows) == 2 else first_rows[:2], pd.concat(suites.values())
    panels = [
        [
            create_panel(settings.output_directory, row, [_describe_horizon(row)], PAPER)
            for row in all_rows[all_rows["series"] == series].to_dict("records")
        ]
        for series in selected["series"]
    ]
    caption = (
        "The first seeds, measured by the paper's detector (confidence in brackets). "
        f"{describe_resizing(settings)}{HORIZON_LEGEND}"
    )
    return [
        Figure.from_panels(
            "figure3",
            "Variants side by side (the paper's Figure 3)",
            caption,
            panels,
            max(len(suites), 4),
            row_labels=selected["prompt_category"],
            column_labels=[model.variant for model in suites],
        )
    ]


def build_figure4(settings: Settings, results: Results) -> list[Figure]:
    """Return each category model's first images, with their measured anchors."""
    suites = {
        model.name: rows for model, rows in results.group_by_model(TABLE4).items() if model.category != MIXED
    }
    if not suites:
        return []

    def describe_anchor(row: dict[Any, Any]) -> str:
        return f"{_describe_horizon(row)}, saliency {row['avg_saliency']:.2f}, fg {row['fg_ratio']:.2f}"

    panels = [
        [
            create_panel(settings.output_directory, row, [describe_anchor(row)], PAPER)
            for row in rows[:4].to_dict("records")
        ]
        for rows in suites.values()
    ]
    caption = (
        "The first seeds. The horizon (confidence in brackets) is by the paper's detector, and the other "
        f"two values by the evaluator. {describe_resizing(settings)}{HORIZON_LEGEND}"
    )
    title = "Images of the category models (the paper's Figure 4)"
    return [Figure.from_panels("figure4", title, caption, panels, 4, row_labels=suites)]


def _describe_horizon(row: dict[Any, Any]) -> str:
    confidence = row["paper_horizon_conf"]
    return f"horizon {row['paper_horizon_y']:.3f} ({confidence:.2f})" if confidence else "no horizon"


def _compute_paper_scores(rows: pd.DataFrame) -> list[MetricValue]:
    return [horizon.compute_detection_rate(rows, PAPER), horizon.compute_deviation(rows, PAPER)]


def _compute_table3_scores(rows: pd.DataFrame) -> list[MetricValue]:
    means = [compute_column_mean(rows, name) for name in ("thirds", "sharpness", "clip_score", "niqe")]
    return [*_compute_paper_scores(rows), *means, horizon.compute_mean_error(rows)]


def _compute_table4_scores(rows: pd.DataFrame) -> list[MetricValue]:
    return [*_compute_paper_scores(rows), horizon.compute_mean_error(rows)]


def _describe_detectors(settings: Settings) -> str:
    return (
        "Detection and deviation are by the paper's detector, and deviation leaves out images "
        f"with no horizon. The evaluator is the {settings.evaluate.judge} detector. "
        f"{describe_resizing(settings)}"
    )


def describe_resizing(settings: Settings) -> str:
    size = (settings.generate.width, settings.generate.height)
    if size == PAPER_SIZE:
        return ""
    return "Images were generated at {}x{} and resized to {}x{} for the paper's metrics. ".format(
        *size, *PAPER_SIZE
    )
