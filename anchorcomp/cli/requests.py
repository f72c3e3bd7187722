"""`anchorcomp requests`: prints the evaluation samples as CSV, for generation by another method."""

__lazy_modules__ = [
    "PIL",
    "anchorcomp.config.loader",
    "anchorcomp.evaluation.external",
    "anchorcomp.evaluation.protocols",
    "anchorcomp.evaluation.suites",
    "anchorcomp.stages",
    "anchorcomp.stages.outputs",
    "anchorcomp.utils.io",
]

import argparse
import csv
import json
import sys
from pathlib import Path
from typing import Any

from PIL import Image

from anchorcomp.cli.arguments import add_settings
from anchorcomp.config.loader import load_settings
from anchorcomp.data.cells import escape_cell
from anchorcomp.evaluation.external import get_external_file_name, list_external_suites
from anchorcomp.evaluation.protocols import EvaluationProtocol, create_protocol
from anchorcomp.evaluation.suites import TARGET_BOX_COLUMNS, EvaluationSample
from anchorcomp.stages import extract
from anchorcomp.stages.outputs import create_ledger
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import atomic_write

add_arguments = add_settings


def run_command(args: argparse.Namespace) -> int:
    settings = load_settings(args.settings)
    extraction = extract.plan_extraction(settings)
    protocol = create_protocol(settings, extraction.present_categories)
    require(
        not protocol.needs_annotations
        or all(task.is_done(settings.output_directory) for task in extraction.steps[-1].tasks),
        f"The samples of condition={settings.condition} come from the photos' annotations. "
        "Run `anchorcomp extract` first.",
    )
    rows = [
        _create_row(protocol, category, sample)
        for category, suite in list_external_suites(protocol)
        for sample in protocol.resolve_suite(suite).list_samples()
    ]
    columns = dict.fromkeys(column for row in rows for column in row)
    writer = csv.DictWriter(sys.stdout, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return 0


def _create_row(protocol: EvaluationProtocol, category: str, sample: EvaluationSample) -> dict[str, Any]:
    """Return the CSV row of `sample`, after writing its layout, if it has one, to `<out>/requests`."""
    settings, file_name = protocol.settings, get_external_file_name(category, sample)
    row: dict[str, Any] = {
        "file": file_name,
        "prompt": sample.prompt,
        "seed": sample.seed,
        "target_y": sample.target_y,
        "width": settings.generate.width,
        "height": settings.generate.height,
        "category": category,
        "suite": sample.suite,
    }
    if sample.box:
        row |= zip(TARGET_BOX_COLUMNS, sample.box, strict=True)
    if sample.photo:
        layout, path = protocol.annotations.read_layout(sample.photo), Path("requests", file_name)
        create_ledger(settings.output_directory)
        with atomic_write(settings.output_directory / path) as temporary_path:
            Image.fromarray(layout.regions).save(temporary_path, "PNG")
        row |= {"photo": sample.photo, "layout": path.as_posix(), "classes": json.dumps(layout.classes)}
    return {column: escape_cell(value) if isinstance(value, str) else value for column, value in row.items()}
