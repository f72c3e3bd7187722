"""Writes the report directory: `results.csv`, the tables, the figures and the page that shows them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import Settings
from anchorcomp.evaluation.duplicates import DuplicateVariantPair, find_duplicate_variants
from anchorcomp.evaluation.protocols import EvaluationProtocol
from anchorcomp.evaluation.quality import QualityEvaluator
from anchorcomp.evaluation.results import Results, write_results
from anchorcomp.evaluation.statistics import Missing
from anchorcomp.report import anchor_paper, provenance, study_tables
from anchorcomp.report.conditions import Findings
from anchorcomp.report.figures import Figure, Gallery
from anchorcomp.report.labels import apply_labels, format_label, list_labels
from anchorcomp.report.mask_paper import build_mask_paper_tables
from anchorcomp.report.plots import build_validation_figure
from anchorcomp.report.quality_tables import build_quality_tables
from anchorcomp.report.refinement import build_refinement_items
from anchorcomp.report.sweep import build_sweep_table, group_by_seed, pool_scores
from anchorcomp.report.table import FORMATTERS, Table
from anchorcomp.utils.io import atomic_write
from anchorcomp.utils.pages import write_page

type Item = Table | Figure | Gallery

_ABSOLUTE_DIRECTORY = r"(?<![\w./:])/(?:[^/\s]+/)+"


def write_report(
    protocol: EvaluationProtocol,
    results: Results,
    weight_labels: dict[str, str],
    seconds: dict[str, float],
    evaluator_digest: str,
) -> list[Path]:
    """Write the report and return its files, the page first.

    `weight_labels` name each metric's weights, and `seconds` are the run times by stage.
    """
    settings, directory = protocol.settings, protocol.settings.output_directory / "report"
    condition_module = import_module(f"{__package__}.conditions.{get_condition(settings.condition).protocol}")
    findings: Findings = condition_module.build_findings(protocol, results)
    write_results(directory / "results.csv", results.rows)
    duplicates = [
        pair for pair in find_duplicate_variants(results.rows) if not _share_weights(settings, pair)
    ]
    redactor, labels = _PathRedactor(settings), list_labels(settings, findings.scores)
    sections = {
        title: [
            _label_item(redactor.redact_item(_add_duplicate_warnings(item, duplicates)), labels)
            for item in items
            if not isinstance(item, Table) or item.rows
        ]
        for title, items in _build_sections(protocol, results, findings, weight_labels).items()
    }
    items = [item for section in sections.values() for item in section]
    table_files = {
        f"{item.name}.{suffix}": format_table(item).encode()
        for item in items
        if isinstance(item, Table)
        for suffix, format_table in FORMATTERS.items()
    }
    figure_files = {
        f"{item.name}.{suffix}": content
        for item in items
        if isinstance(item, Figure)
        for suffix, content in item.files.items()
    }
    paths = _replace_directory(directory / "tables", table_files)
    paths += _replace_directory(directory / "figures", figure_files)
    paths += _write_gallery_pages(
        settings, directory / "images", [item for item in items if isinstance(item, Gallery)]
    )
    groups = group_by_seed(settings, findings.scores)
    write_page(
        directory / "index.html",
        "anchorcomp.report",
        "report.html",
        name=settings.output_directory.name,
        settings=settings,
        image_count=len(results.rows),
        findings=findings,
        tiles=[
            (format_label(settings, group), score, provenance.describe_model(settings, groups[group][0]))
            for group, score in pool_scores(settings, findings).items()
        ],
        warnings=[*findings.warnings, *map(_describe_duplicates, duplicates)],
        sections=sections,
        formatters=FORMATTERS,
        facts=provenance.list_facts(settings, results.hardware, seconds, evaluator_digest),
        settings_yaml=yaml.safe_dump(settings.to_json(), sort_keys=False, allow_unicode=True, width=10**6),
        redact=redactor.redact_text,
    )
    return [directory / "index.html", directory / "results.csv", *paths]


def _build_sections(
    protocol: EvaluationProtocol, results: Results, findings: Findings, weight_labels: dict[str, str]
) -> dict[str, Sequence[Item]]:
    settings, histories = protocol.settings, provenance.read_histories(protocol)
    paper_items: list[Item] = []
    run_items: list[Item] = [provenance.build_checkpoint_table(protocol, histories)]
    if histories and settings.generate.validation == "paper":
        paper_items += [
            anchor_paper.build_table2(settings, histories),
            build_validation_figure(protocol, histories),
        ]
    elif histories:
        run_items.append(build_validation_figure(protocol, histories))
    if settings.generate.has_paper_tables:
        paper_items += [
            *anchor_paper.build_table3(settings, results, weight_labels),
            anchor_paper.build_sweep_table(settings, results),
            *anchor_paper.build_figure3(settings, results),
            *anchor_paper.build_table4(settings, results, histories),
            *anchor_paper.build_figure4(settings, results),
        ]
    if settings.evaluate.mask_paper:
        paper_items += build_mask_paper_tables(settings, results, weight_labels)
    evaluator = QualityEvaluator(results)
    suites = results.group_by_model(protocol.main_suite)
    qualities = {model: evaluator.evaluate_images(rows) for model, rows in suites.items()}
    return {
        "Control": [
            build_sweep_table(settings, findings, qualities, results.custom_metrics),
            *findings.control,
        ],
        "Failures": findings.failures,
        "Images": findings.images,
        "Quality": build_quality_tables(settings, evaluator, qualities, findings),
        "The paper": paper_items,
        "Refinement": build_refinement_items(settings),
        "Blind study": study_tables.build_study_tables(settings, results),
        "This run": run_items,
    }


class _PathRedactor:
    """Shortens absolute paths to their last component, because users send the report to others."""

    def __init__(self, settings: Settings) -> None:
        # A path that contains spaces can be recognised only by the setting that it came from.
        parents = {
            str(Path(text).parent) for text in _iter_strings(settings.to_json()) if text.startswith("/")
        }
        patterns = [
            re.escape(f"{parent}/") for parent in sorted(parents, key=len, reverse=True) if " " in parent
        ]
        self._pattern = re.compile("|".join([*patterns, _ABSOLUTE_DIRECTORY]))

    def redact_text(self, text: str) -> str:
        return self._pattern.sub("", text)

    def redact_item(self, item: Item) -> Item:
        if isinstance(item, Table):
            rows = [[self._redact_cell(cell) for cell in row] for row in item.rows]
            item = replace(item, rows=rows, warnings=tuple(map(self.redact_text, item.warnings)))
        return replace(item, caption=self.redact_text(item.caption))

    def _redact_cell(self, cell: Any) -> Any:
        if isinstance(cell, Missing):
            return Missing(self.redact_text(cell.reason))
        return self.redact_text(cell) if isinstance(cell, str) else cell


def _iter_strings(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _iter_strings(child)


def _label_item(item: Item, labels: dict[str, str]) -> Item:
    if isinstance(item, Table):
        rows = [
            [apply_labels(cell, labels) if isinstance(cell, str) else cell for cell in row]
            for row in item.rows
        ]
        return replace(item, rows=rows)
    return replace(item, title=apply_labels(item.title, labels))


def _share_weights(settings: Settings, pair: DuplicateVariantPair) -> bool:
    """Return whether both are from one training run, like a step in `evaluate.steps` and the kept one."""
    first, second = (settings.resolved_variants.get(model.variant) for model in (pair.first, pair.second))
    return first is not None and second is not None and first.weights_name == second.weights_name


def _write_gallery_pages(settings: Settings, directory: Path, galleries: list[Gallery]) -> list[Path]:
    size = {"width": settings.generate.width, "height": settings.generate.height}
    with atomic_write(directory) as temporary_path:
        temporary_path.mkdir()
        for gallery in galleries:
            path = temporary_path / f"{gallery.name}.html"
            write_page(path, "anchorcomp.report", "images.html", gallery=gallery, **size)
    return [directory / f"{gallery.name}.html" for gallery in galleries]


def _add_duplicate_warnings(item: Item, duplicates: list[DuplicateVariantPair]) -> Item:
    """Add a warning to a table that lists both variants of a pair, so that copies of the table carry it."""
    if not isinstance(item, Table):
        return item
    names = {cell for row in item.rows for cell in row if isinstance(cell, str)}
    listed = (pair for pair in duplicates if {pair.first.name, pair.second.name} <= names)
    return replace(item, warnings=(*item.warnings, *map(_describe_duplicates, listed)))


def _describe_duplicates(pair: DuplicateVariantPair) -> str:
    finding = (
        f"generated identical images for {pair.identical_count} of"
        if pair.identical_count
        else "score the same, to rounding, on all of"
    )
    return (
        f"{pair.first.name} and {pair.second.name} {finding} the {pair.common_count} requests that they have "
        "in common. An adapter may not have been applied."
    )


def _replace_directory(directory: Path, files: dict[str, bytes]) -> list[Path]:
    with atomic_write(directory) as temporary_path:
        temporary_path.mkdir()
        for name, content in files.items():
            (temporary_path / name).write_bytes(content)
    return [directory / name for name in files]
