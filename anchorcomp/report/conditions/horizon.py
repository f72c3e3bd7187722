"""The report of the horizon sweep."""

from anchorcomp.config.settings import Settings
from anchorcomp.evaluation.metrics import horizon, shape
from anchorcomp.evaluation.protocols import EvaluationProtocol
from anchorcomp.evaluation.results import Results
from anchorcomp.evaluation.statistics import compute_column_mean
from anchorcomp.evaluation.suites import SKYLINE, STEERED_FIELDS, STEERED_TARGET, SWEEP, TILT
from anchorcomp.report.conditions import Findings
from anchorcomp.report.failures import build_failures
from anchorcomp.report.figures import Figure, build_sweep_sheet
from anchorcomp.report.plots import build_sweep_figure
from anchorcomp.report.table import IMAGES, MODEL, NOISE_ROW, SEED_INTERVALS, Cell, Column, Table
from anchorcomp.utils.rendering import HORIZON_LEGEND


def build_findings(protocol: EvaluationProtocol, results: Results) -> Findings:
    settings, sweeps = protocol.settings, results.group_by_model(SWEEP)
    description = f"the {settings.evaluate.judge} detector."
    if settings.evaluate.judge == settings.extract.detector:
        description += " It also labelled the training photos, so it is not an independent evaluator."
    caption = (
        f"Each dot is an image, measured by the {settings.evaluate.judge} detector and jittered sideways. "
        "The orange line joins the means, and perfect control follows the dashed line. 0 is the top edge. "
        f"Crosses are misses. {horizon.MISSED_HORIZON_RULE}"
    )
    return Findings(
        "Mean error",
        {model: horizon.compute_mean_error(rows) for model, rows in sweeps.items()},
        True,
        description,
        [
            build_sweep_figure(settings, sweeps, caption),
            _build_control_table(settings, results),
            _build_target_table(settings, results),
            _build_shape_table(results),
            _build_steering_table(settings, results),
        ],
        _build_sheets(settings, results),
        build_failures(
            settings.output_directory,
            sweeps,
            "Error",
            horizon.compute_errors,
            horizon.get_detection_mask,
            HORIZON_LEGEND,
        ),
    )


def _build_sheets(settings: Settings, results: Results) -> list[Figure]:
    figures = []
    for model, rows in results.group_by_model(SWEEP).items():
        caption = f"A row for each target, with the first seeds. {HORIZON_LEGEND}"
        figures.append(
            build_sweep_sheet(f"sweep-{model.name}", model.name, caption, settings.output_directory, rows)
        )
    for name in (TILT, SKYLINE, *STEERED_FIELDS):
        for model, rows in results.group_by_model(name).items():
            caption = f"A row for each requested {name}, with the first seeds. {HORIZON_LEGEND}"
            title, column = f"{model.name}: {name}", "target_y" if name == SKYLINE else "level"
            figures.append(
                build_sweep_sheet(
                    f"{name}-{model.name}", title, caption, settings.output_directory, rows, column
                )
            )
    return figures


def _build_control_table(settings: Settings, results: Results) -> Table:
    targets = settings.generate.targets
    rows: list[list[Cell]] = [
        [
            model.name,
            len(sweep),
            horizon.compute_mean_error(sweep),
            horizon.compute_miss_rate(sweep),
            horizon.compute_horizon_slope(sweep),
            horizon.compute_mean_error(horizon.pair_with_every_target(sweep, targets)),
        ]
        for model, sweep in results.group_by_model(SWEEP).items()
    ]
    noise = horizon.pair_with_every_target(results.noise, targets)
    rows.append(
        [
            NOISE_ROW,
            len(results.noise),
            horizon.compute_mean_error(noise),
            horizon.compute_miss_rate(noise),
            None,
            None,
        ]
    )
    return Table(
        "control",
        "Requested against measured horizon",
        f"Targets from {min(targets):g} to {max(targets):g} of the height, measured on raw output by the "
        f"{settings.evaluate.judge} detector. {horizon.MISSED_HORIZON_RULE} "
        f"Perfect control has slope 1, and an error far below that against shuffled targets. "
        f"{SEED_INTERVALS}",
        [
            MODEL,
            IMAGES,
            Column("Mean error ↓"),
            Column("No horizon ↓"),
            Column("Slope", 2),
            Column("Shuffled targets"),
        ],
        rows,
    )


def _build_target_table(settings: Settings, results: Results) -> Table:
    return Table(
        "targets",
        "Mean error at each target",
        f"{settings.generate.seeds} images in each cell. {SEED_INTERVALS}",
        [MODEL, *(Column(f"{target:g}") for target in sorted(settings.generate.targets))],
        [
            [model.name, *(horizon.compute_mean_error(rows) for _, rows in sweep.groupby("target_y"))]
            for model, sweep in results.group_by_model(SWEEP).items()
        ],
    )


def _build_shape_table(results: Results) -> Table:
    skylines = results.group_by_model(SKYLINE)
    rows: list[list[Cell]] = [
        [
            model.name,
            shape.compute_median_tilt_error(tilts),
            *(
                horizon.compute_slope(tilts.fillna({column: 0}).astype({column: float}), "level", column)
                for column in ("tilt", "texture_tilt")
            ),
            compute_column_mean(skylines[model], "skyline_error") if model in skylines else None,
        ]
        for model, tilts in results.group_by_model(TILT).items()
    ]
    return Table(
        "shape",
        "Camera roll and skyline shape",
        "Tilt is that of a line through the measured skyline, in degrees. Texture is the dominant direction "
        "of the ground. Both slopes are 1 if the whole scene rolls. Skyline error is the mean over the "
        f"columns of random ridges, where one without sky counts {horizon.MISSED_ERROR}. {SEED_INTERVALS}",
        [
            MODEL,
            Column("Median tilt error ↓", 2),
            Column("Tilt slope", 2),
            Column("Texture slope", 2),
            Column("Skyline error ↓"),
        ],
        rows,
    )


def _build_steering_table(settings: Settings, results: Results) -> Table:
    rows: list[list[Cell]] = []
    for name in STEERED_FIELDS:
        for model, sweep in results.group_by_model(name).items():
            low, high = sweep["level"].min(), sweep["level"].max()
            ends = [compute_column_mean(sweep[sweep["level"] == level], name) for level in (low, high)]
            slope = horizon.compute_slope(sweep, "level", name)
            rows.append(
                [model.name, name, len(sweep), low, high, *ends, slope, horizon.compute_mean_error(sweep)]
            )
    columns = ["Lowest request", "Highest request", "Measured at lowest", "Measured at highest"]
    return Table(
        "steering",
        "Whether the anchor's other values steer",
        f"One value is swept with the horizon held at {STEERED_TARGET}, and measured by the "
        f"{settings.extract.detector} detector, which labelled the photos. {SEED_INTERVALS}",
        [
            MODEL,
            Column("Value"),
            IMAGES,
            *map(Column, columns),
            Column("Slope", 2),
            Column("Horizon error ↓"),
        ],
        rows,
    )
