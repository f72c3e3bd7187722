"""One report over several experiments, from the `results.csv` of each and the settings that made it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.config.sweep import format_value
from anchorcomp.evaluation.metrics.custom import list_custom_metrics
from anchorcomp.evaluation.metrics.layout import compute_mean_iou
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.results import read_results
from anchorcomp.evaluation.statistics import (
    Estimate,
    MetricValue,
    Missing,
    compute_difference,
    estimate_mean,
    pool_estimates,
    pool_values,
)
from anchorcomp.evaluation.suites import LAYOUTS, SUBJECTS, TARGET_BOX_COLUMNS
from anchorcomp.report.labels import format_label
from anchorcomp.report.provenance import describe_model
from anchorcomp.report.quality_tables import select_pairs
from anchorcomp.report.sweep import POOLED_INTERVALS, TRAINING_SEEDS, group_by_seed
from anchorcomp.report.table import FORMATTERS, IMAGES, MODEL, PAIRED_INTERVALS, Cell, Column, Table
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import write_text
from anchorcomp.utils.pages import write_page

_MARKER_FILE = ".anchorcomp-comparison"
_OMITTED_SECTIONS = ("out", "cache", "site", "site_overrides", "model_overrides")
# Values that change what a metric means, so that experiments which differ in them do not compare directly.
_PROTOCOL_KEYS = ("evaluate.judge", "evaluate.segmenter", "generate.width", "generate.height")
_REQUEST_COLUMNS = ["series", "prompt", "target_y", "photo", *TARGET_BOX_COLUMNS]
# The headline column of results.csv and its name, by main suite.
_HEADLINES = {LAYOUTS: ("iou", "Mean IoU ↑"), SUBJECTS: ("centre_error", "Centre error ↓")}
_HORIZON_HEADLINE = ("error", "Mean error ↓")


@dataclass(frozen=True, eq=False)
class _Row:
    """A model of one experiment, with its training seeds pooled."""

    experiment: str
    label: str
    description: str
    seed_count: int
    image_count: int
    requests: pd.DataFrame
    score: Estimate
    metrics: dict[str, MetricValue]


def build_comparison(experiments: dict[Path, Settings]) -> list[Table]:
    """Return the tables that compare the reports in the directories `experiments`."""
    by_name = dict(zip(_shorten_paths(list(map(str, experiments))), experiments.items(), strict=True))
    conditions = {name: settings.condition for name, (_, settings) in by_name.items()}
    require(
        len(set(conditions.values())) == 1,
        "Experiments with different conditions have no metric in common: "
        f"{', '.join(f'{name} has condition={condition}' for name, condition in conditions.items())}.",
    )
    suite = create_protocol(next(iter(experiments.values()))).main_suite
    column, metric_name = _HEADLINES.get(suite, _HORIZON_HEADLINE)
    rows_by_name = {name: list(_read_rows(name, *entry, suite, column)) for name, entry in by_name.items()}
    rows = [row for experiment_rows in rows_by_name.values() for row in experiment_rows]
    settings_table = _build_settings_table({name: settings for name, (_, settings) in by_name.items()})
    differing_keys = [key for key, *_ in settings_table.rows if key in _PROTOCOL_KEYS]
    warnings = tuple(f"{key} differs, so the experiments are not measured alike." for key in differing_keys)
    if not all(row.requests.equals(rows[0].requests) for row in rows):
        warnings += ("The rows do not all have the same prompts and targets.",)
    metric_names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    results: list[list[Cell]] = [
        [
            row.experiment,
            row.label,
            row.seed_count,
            row.image_count,
            row.score,
            *map(row.metrics.get, metric_names),
        ]
        for row in rows
    ]
    columns = [
        Column("Experiment"),
        MODEL,
        TRAINING_SEEDS,
        IMAGES,
        *map(Column, [metric_name, *metric_names]),
    ]
    descriptions: list[list[Cell]] = [[row.experiment, row.label, row.description] for row in rows]
    tables = [
        Table("results", "Results", POOLED_INTERVALS, columns, results, warnings),
        _build_difference_table(rows, metric_name, warnings),
        settings_table,
        Table("models", "Models", "", [*columns[:2], Column("Description")], descriptions),
    ]
    return [table for table in tables if table.rows]


def write_comparison(directory: Path, tables: Sequence[Table]) -> Path:
    """Write the page and its tables, and return the page. `directory` must be new, empty or a comparison."""
    require(
        not os.path.lexists(directory)
        or (directory / _MARKER_FILE).exists()
        or (directory.is_dir() and not any(directory.iterdir())),
        f"{directory} exists and is not an earlier comparison. Name another directory with --to.",
    )
    write_text(directory / _MARKER_FILE, "")
    for suffix, format_table in FORMATTERS.items():
        for name in ("differences", "settings"):  # of an earlier comparison; this one may have none
            (directory / f"{name}.{suffix}").unlink(missing_ok=True)
        for table in tables:
            write_text(directory / f"{table.name}.{suffix}", format_table(table))
    page = directory / "index.html"
    write_page(page, "anchorcomp.report", "comparison.html", tables=tables, formatters=FORMATTERS)
    return page


def _read_rows(name: str, directory: Path, settings: Settings, suite: str, column: str) -> Iterator[_Row]:
    metric_columns = ["contrast", "clipped", *list_custom_metrics(settings)]
    results = read_results(directory / "report" / "results.csv", [column, *metric_columns])
    suite_rows = results[results["suite"] == suite].groupby(["category", "variant"], sort=False)
    by_model = {ModelId(*names): rows for names, rows in suite_rows}
    require(bool(by_model), f"{directory}/report/results.csv has no {suite} rows. Run `anchorcomp report`.")
    for group, models in group_by_seed(settings, by_model).items():
        members = [by_model[model] for model in models]
        scores = [
            compute_mean_iou(rows) if suite == LAYOUTS else estimate_mean(rows[column], rows["series"])
            for rows in members
        ]
        yield _Row(
            name,
            format_label(settings, group),
            describe_model(settings, models[0]),
            len(members),
            sum(map(len, members)),
            members[0].filter(_REQUEST_COLUMNS).reset_index(drop=True),
            pool_estimates(scores),
            {key: pool_values([_estimate_column(rows, key) for rows in members]) for key in metric_columns},
        )


def _estimate_column(rows: pd.DataFrame, column: str) -> MetricValue:
    if rows[column].isna().any():
        return Missing("Some images have no value. See that experiment's report.")
    return estimate_mean(rows[column], rows["series"])


def _build_difference_table(rows: list[_Row], metric_name: str, warnings: tuple[str, ...]) -> Table:
    ranked = sorted(rows, key=lambda row: row.score.value, reverse=metric_name.endswith("↑"))
    unpaired = Missing("The two have different prompts or targets.")
    differences: list[list[Cell]] = [
        [
            *(f"{row.experiment}: {row.label}" for row in (first, second)),
            compute_difference(first.score, second.score)
            if first.requests.equals(second.requests)
            else unpaired,
        ]
        for first, second in select_pairs(ranked)
        if first.experiment != second.experiment
    ]
    caption = f"A minus B, where A follows its requests better. {PAIRED_INTERVALS}"
    columns = [Column("A"), Column("B"), Column(metric_name[:-2])]
    return Table("differences", "Paired differences", caption, columns, differences, warnings)


def _build_settings_table(experiments: dict[str, Settings]) -> Table:
    values_by_experiment = [_list_values(settings) for settings in experiments.values()]
    rows: list[list[Cell]] = []
    for key in dict.fromkeys(key for values in values_by_experiment for key in values):
        cells = [values.get(key) for values in values_by_experiment]
        # A variant that only one experiment has is not a difference in each of its keys.
        is_variant_key = key.startswith("variants.") and ".train." not in key
        if len(set(cells) - ({None} if is_variant_key else set())) > 1:
            rows.append([key, *_shorten_paths([cell or "" for cell in cells])])
    caption = "The settings of each report. All others are equal."
    return Table(
        "settings", "Settings that differ", caption, [Column("Setting"), *map(Column, experiments)], rows
    )


def _list_values(settings: Settings) -> dict[str, str]:
    def flatten_tree(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            yield from (
                flatten_tree(value, f"{prefix}{name}.")
                if isinstance(value, dict)
                else [(prefix + name, value)]
            )

    tree = {name: value for name, value in settings.to_json().items() if name not in _OMITTED_SECTIONS}
    values = dict(flatten_tree(tree)) | settings.model_overrides
    return {key: format_value(value) for key, value in values.items()}


def _shorten_paths(texts: list[str]) -> list[str]:
    """Reduce each absolute path to the fewest final components that distinguish it. Pages are shared."""
    paths = {text: Path(text).parts[1:] for text in texts if text.startswith("/")}
    depth = 1
    while len({parts[-depth:] for parts in paths.values()}) < len(set(paths.values())):
        depth += 1
    return ["/".join(paths[text][-depth:]) if text in paths else text for text in texts]
