"""The tables that every condition gets: image quality, and paired differences between variants."""

from collections.abc import Sequence
from itertools import combinations

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.evaluation.quality import Quality, QualityEvaluator
from anchorcomp.evaluation.statistics import compute_difference, compute_ratio
from anchorcomp.report.conditions import Findings
from anchorcomp.report.table import (
    IMAGES,
    KID,
    MODEL,
    PAIRED_INTERVALS,
    SEED_INTERVALS,
    Cell,
    Column,
    Table,
    format_photo_label,
)

MAX_FULLY_PAIRED_MODELS = 12


def select_pairs[T](ranked: Sequence[T]) -> list[tuple[T, T]]:
    """Return every pair of `ranked`, the better first, or only those with the best if there are many."""
    if len(ranked) <= MAX_FULLY_PAIRED_MODELS:
        return list(combinations(ranked, 2))
    return [(ranked[0], other) for other in ranked[1:]]


def build_quality_tables(
    settings: Settings, evaluator: QualityEvaluator, qualities: dict[ModelId, Quality], findings: Findings
) -> list[Table]:
    """Return the table of `qualities`, and the differences between variants."""
    results = evaluator.results
    by_label = {model.name: quality for model, quality in qualities.items()}
    for category in dict.fromkeys(settings.category):
        by_label[format_photo_label(category)] = evaluator.evaluate_photos(category)
    classes = evaluator.classifier.classes if evaluator.classifier else []
    chance = (
        classes and f"Category accuracy is among {', '.join(classes)}; chance is {1 / len(classes):.2f}. "
    )
    columns = [KID, Column("Contrast"), Column("Clipped pixels"), Column("Category accuracy ↑", 2)]
    columns += [Column("Diversity ↑", csv_name="Seed distance"), *map(Column, results.custom_metrics)]
    rows: list[list[Cell]] = [
        [
            label,
            *(quality.count, quality.kid, quality.contrast, quality.clipped),
            *(quality.accuracy, quality.diversity, *map(quality.custom.get, results.custom_metrics)),
        ]
        for label, quality in by_label.items()
    ]
    caption = (
        f"Photos are cropped and resized to {settings.generate.width}x{settings.generate.height}. KID, the "
        "kernel distance to the held-out photos, and diversity, the distance between seeds, are on DINOv2 "
        f"features. {chance or ''}{SEED_INTERVALS}"
    )
    return [
        Table("quality", "Image quality", caption, [MODEL, IMAGES, *columns], rows),
        _build_difference_table(findings, qualities, results.custom_metrics),
    ]


def _build_difference_table(
    findings: Findings, qualities: dict[ModelId, Quality], custom_metrics: tuple[str, ...]
) -> Table:
    scores, is_error = findings.scores, findings.is_error
    rows: list[list[Cell]] = []
    ranked = sorted(scores, key=lambda model: scores[model].value, reverse=not is_error)
    categories = dict.fromkeys(model.category for model in scores)
    rankings = ([model for model in ranked if model.category == category] for category in categories)
    for better, worse in (pair for ranking in rankings for pair in select_pairs(ranking)):
        first, second = (
            [quality.kid, quality.accuracy, quality.diversity, *quality.custom.values()]
            for quality in (qualities[better], qualities[worse])
        )
        ratio = [compute_ratio(scores[worse], scores[better])] if is_error else []
        difference = compute_difference(scores[better], scores[worse])
        rows.append([better.name, worse.name, difference, *ratio, *map(compute_difference, first, second)])
    columns = [
        Column("A"),
        Column("B"),
        Column(findings.metric_name),
        *[Column("Error of B over A", 1)] * is_error,
    ]
    columns += [Column("KID", 2, KID.csv_name), Column("Category accuracy", 2)]
    columns += [Column("Diversity", csv_name="Seed distance"), *map(Column, custom_metrics)]
    caption = f"A minus B, where A follows its requests better. {PAIRED_INTERVALS}"
    return Table("differences", "Paired differences", caption, columns, rows)
