"""The report of held-out layouts."""

import pandas as pd

from anchorcomp.config.settings import Settings
from anchorcomp.data.annotations.legend import assign_class_colours
from anchorcomp.detectors.segmenter_config import SegmenterConfig
from anchorcomp.evaluation.baselines import list_baselines
from anchorcomp.evaluation.metrics import layout
from anchorcomp.evaluation.protocols.layout import LayoutProtocol
from anchorcomp.evaluation.results import Results
from anchorcomp.evaluation.statistics import Missing
from anchorcomp.evaluation.suites import LAYOUTS, SHUFFLED_LAYOUT_COUNT
from anchorcomp.report.conditions import Findings
from anchorcomp.report.failures import build_failures
from anchorcomp.report.figures import SHEET_COLUMNS, Figure, create_panel
from anchorcomp.report.table import IMAGES, MODEL, NOISE_ROW, Cell, Column, Table, format_photo_label
from anchorcomp.utils.rendering import Panel

LAYOUT_INTERVALS = "Brackets: 95% bootstrap intervals over layouts."
_MAX_LISTED_CLASSES = 200


def build_findings(protocol: LayoutProtocol, results: Results) -> Findings:
    settings, suites = protocol.settings, results.group_by_model(LAYOUTS)
    config = SegmenterConfig.read(settings.output_directory)
    return Findings(
        "Mean IoU",
        {model: layout.compute_mean_iou(rows) for model, rows in suites.items()},
        False,
        f"{config.description}.",
        [*_build_tables(settings, results, config)],
        [_build_sheet(protocol, results, config, category) for category in dict.fromkeys(settings.category)],
        build_failures(
            settings.output_directory,
            suites,
            "1 - IoU",
            protocol.compute_validation_errors,
            lambda rows: rows["iou"].notna(),
            "",
        ),
    )


def _build_sheet(
    protocol: LayoutProtocol, results: Results, config: SegmenterConfig, category: str
) -> Figure:
    """Return a sheet with a column for each of the first layouts of `category`, and a row for each model."""
    suites = {
        model.variant: rows[:SHEET_COLUMNS].astype({"iou": float})
        for model, rows in results.group_by_model(LAYOUTS).items()
        if model.category == category
    }
    panels = [
        [
            create_panel(protocol.settings.output_directory, row, [f"IoU {row['iou']:.2f}"])
            for row in rows.to_dict("records")
        ]
        for rows in suites.values()
    ]
    first_rows, (height, width, _) = next(iter(suites.values())), panels[0][0].image.shape
    layouts = [
        protocol.annotations.read_layout(file).crop((0, 0, 1, 1), width, height)
        for file in first_rows["photo"]
    ]
    colours = {name: colour for colour, name in assign_class_colours(config.classes).items()}
    return Figure.from_panels(
        f"layouts-{category}",
        f"Layouts of {category}",
        "The first held-out layouts, and under each what every model generated from it with one seed.",
        [
            [Panel(entry.paint_classes(colours), [f"{len(entry.classes)} regions"]) for entry in layouts],
            *panels,
        ],
        SHEET_COLUMNS,
        row_labels=["layout", *suites],
        column_labels=list(first_rows["prompt"]),
        legend={name: colours[name] for entry in layouts for name in entry.classes},
    )


def _build_tables(settings: Settings, results: Results, config: SegmenterConfig) -> list[Table]:
    groups = {model.name: rows for model, rows in results.group_by_model(LAYOUTS).items()}
    groups[NOISE_ROW] = results.noise
    for category in dict.fromkeys(settings.category):
        photos = results.get_reference_photos(category).dropna(subset="iou")
        groups |= {format_photo_label(category): photos} if len(photos) else {}
    pooled = {name: layout.compute_pooled_iou(rows) for name, rows in groups.items()}
    summary_rows: list[list[Cell]] = [
        [
            name,
            len(rows),
            rows["photo"].nunique(),
            layout.compute_mean_iou(rows),
            pooled[name][0],
            layout.compute_shuffled_iou(rows) if rows["seed"].notna().any() else None,
            int(rows["regions"].sum()),
            _count_dropped_regions(rows),
        ]
        for name, rows in groups.items()
    ]
    all_overlaps = results.rows.drop_duplicates("photo")["overlaps"]
    counts = pd.Series(
        [
            name
            for overlaps in all_overlaps
            for name, (requested_count, *_) in overlaps.items()
            if requested_count
        ]
    ).value_counts()
    absent = Missing("None of these layouts holds the class.")
    class_rows: list[list[Cell]] = [
        [str(name), int(count), *(classes.get(str(name), absent) for _, classes in pooled.values())]
        for name, count in counts[:_MAX_LISTED_CLASSES].items()
    ]
    truncation_note = f"These are the {_MAX_LISTED_CLASSES} most frequent of {len(counts):,} classes. " * (
        len(counts) > _MAX_LISTED_CLASSES
    )
    baselines = (baseline for baseline in list_baselines(settings).values() if baseline.backbone)
    backbones = "".join(
        f"The backbone of {baseline.name} differs: {baseline.backbone}. " for baseline in baselines
    )
    return [
        Table(
            "layout",
            "Requested against segmented layout",
            f"Held-out photos' layouts and captions. {describe_iou(config)} Dataset mIoU sums each class's "
            "intersections and unions over all images first. The photos' row is the segmenter's ceiling. "
            f"Shuffled scores each image against {SHUFFLED_LAYOUT_COUNT} other layouts; baseline is the base "
            "with no layout. Regions past adapter.max_regions, the smallest, are dropped from the request "
            f"and still scored. {backbones}{LAYOUT_INTERVALS}",
            [
                MODEL,
                IMAGES,
                Column("Layouts"),
                Column("Mean IoU ↑"),
                Column("Dataset mIoU ↑"),
                Column("Shuffled layouts"),
                Column("Regions"),
                Column("Regions dropped"),
            ],
            summary_rows,
        ),
        Table(
            "classes",
            "IoU by class",
            f"Intersections and unions are summed over all images. {_describe_unlabelled(config)} "
            f"The segmenter is {config.description}. {truncation_note}{LAYOUT_INTERVALS}",
            [Column("Class"), Column("Layouts"), *map(Column, groups)],
            class_rows,
        ),
    ]


def describe_iou(config: SegmenterConfig) -> str:
    return (
        "An image's IoU is the mean, over the classes in its layout, of the intersection over union of the "
        f"requested and the segmented pixels, at {config.width}x{config.height}. "
        f"{_describe_unlabelled(config)} The segmenter is {config.description}."
    )


def _describe_unlabelled(config: SegmenterConfig) -> str:
    if config.background:
        return "The source labels only things, so unlabelled pixels are background, and count in the union."
    return "Unlabelled pixels are left out."


def _count_dropped_regions(rows: pd.DataFrame) -> int | None:
    """Return None if the model takes no layout."""
    counts = rows["regions_dropped"].dropna()
    return int(counts.sum()) if len(counts) else None
