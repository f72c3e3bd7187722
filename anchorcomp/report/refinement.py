"""The refiner's tables and figures."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from anchorcomp.config.refine import REFINER
from anchorcomp.config.settings import Settings
from anchorcomp.data.images import read_image
from anchorcomp.evaluation import statistics
from anchorcomp.evaluation.metrics import horizon
from anchorcomp.evaluation.metrics.quality import compute_kid
from anchorcomp.evaluation.refiner import (
    BICUBIC,
    GENERATED,
    INPUT,
    ORIGINAL,
    PHOTOS,
    REFERENCE,
    SOURCE_SETS,
    get_set_directory,
    read_set_scores,
)
from anchorcomp.evaluation.statistics import MetricValue, Missing, compute_difference, replace_nan_estimate
from anchorcomp.report.figures import Figure
from anchorcomp.report.table import KID, Cell, Column, Table
from anchorcomp.utils.rendering import Panel, render_contact_sheet

_TITLES = {
    PHOTOS: "Doubling held-out photos that were halved",
    GENERATED: "Doubling generated images",
}
_SAMPLE_COUNT = 3  # images from each source
_MAX_CROP_SIZE = (256, 160)  # of each image on the sheet


@dataclass(frozen=True, eq=False)
class _ScoredSet:
    rows: pd.DataFrame
    features: np.ndarray

    @classmethod
    def read(cls, output_directory: Path, name: str) -> "_ScoredSet":
        scores = read_set_scores(output_directory, name)
        columns = ["file", "source", "series", "horizon_y", "horizon_conf", "psnr"]
        return cls(pd.DataFrame(scores.rows, columns=columns), scores.features)

    def select_source(self, source: str) -> "_ScoredSet":
        selected = self.rows[self.rows["source"] == source]
        return _ScoredSet(selected.reset_index(drop=True), self.features[selected.index])


def build_refinement_items(settings: Settings) -> list[Table | Figure]:
    refine = settings.refine
    if not refine.steps:
        return []
    methods = [BICUBIC, *refine.strengths_by_baseline, *refine.ablations_by_refiner]
    sets = {name: _ScoredSet.read(settings.output_directory, name) for name in (*SOURCE_SETS, *methods)}
    sources = [source for source in _TITLES if len(sets[INPUT].select_source(source).rows)]
    files = [
        file for source in sources for file in _list_sample_files(sets[INPUT].select_source(source).rows)
    ]
    caption = (
        "The first photos and seeds, pixel for pixel; of large ones, the middle. The input's pixels are "
        "repeated to the doubled size. Only photos have an original."
    )
    sheet = _render_comparison(
        settings.output_directory, [INPUT, *methods, *[ORIGINAL] * (PHOTOS in sources)], files
    )
    return [
        *(_build_table(settings, source, methods, sets) for source in sources),
        Figure.from_image("refinement", "Before and after doubling", caption, sheet),
    ]


def _build_table(settings: Settings, source: str, methods: list[str], sets: dict[str, _ScoredSet]) -> Table:
    before, reference, has_originals = (
        sets[INPUT].select_source(source).rows,
        sets[REFERENCE],
        source == PHOTOS,
    )
    size = f"{2 * settings.generate.width}x{2 * settings.generate.height}"

    def estimate_kid(scored: _ScoredSet) -> MetricValue:
        if len(reference.rows) < 2:
            return Missing(f"It needs four or more held-out photos of at least {size}.")
        if not scored.features.shape[1]:
            return Missing("It needs the features of evaluate.judge=dinov2.")
        estimate = compute_kid(scored.features, scored.rows["series"], reference.features)
        return replace_nan_estimate(estimate, "It needs two or more seeds.")

    refiner_kid = estimate_kid(sets[REFINER].select_source(source))
    rows: list[list[Cell]] = []
    for name in [*methods, *[ORIGINAL] * has_originals]:
        after = sets[name].select_source(source)
        kid = estimate_kid(after)
        row = [
            name,
            *_compute_horizon_cells(before, after.rows),
            kid,
            None if name == REFINER else compute_difference(kid, refiner_kid),
        ]
        psnr = (
            None if name == ORIGINAL else statistics.estimate_mean(after.rows["psnr"], after.rows["series"])
        )
        rows.append([*row, *[psnr] * has_originals])
    caption = (
        f"{len(before)} images, doubled to {size}. The {settings.evaluate.judge} detector finds a horizon "
        f"in {horizon.get_detection_mask(before).sum()} of them beforehand. "
        "The shift is the mean over those with one "
        "both before and after; the others count as lost or gained if that changed. KID, on "
        f"DINOv2 features of all images, is to {len(reference.rows)} held-out photos of that "
        "size, none of which was doubled. The gap is a row's KID less the refiner's, on the same resamples. "
        "Brackets: 95% bootstrap intervals over photos or seeds."
    )
    columns = [Column("Method"), Column("Horizon shift ↓", 4), Column("Lost"), Column("Gained")]
    columns += [KID, Column("Gap", 2), *[Column("PSNR ↑", 2)] * has_originals]
    return Table(f"refinement-{source}", _TITLES[source], caption, columns, rows)


def _compute_horizon_cells(before: pd.DataFrame, after: pd.DataFrame) -> list[Cell]:
    detected_before, detected_after = horizon.get_detection_mask(before), horizon.get_detection_mask(after)
    shift = statistics.estimate_mean(
        (after["horizon_y"] - before["horizon_y"]).abs(), before["series"], detected_before & detected_after
    )
    return [
        replace_nan_estimate(shift, "No image has a horizon both before and after."),
        int((detected_before & ~detected_after).sum()),
        int((detected_after & ~detected_before).sum()),
    ]


def _list_sample_files(rows: pd.DataFrame) -> list[str]:
    return list(rows.drop_duplicates("series", keep="last")["file"][:_SAMPLE_COUNT])


def _render_comparison(output_directory: Path, names: list[str], files: list[str]) -> np.ndarray:
    """Return a sheet with a row for each of the sets `names`, and a column for each of `files`."""
    doubled_size = read_image(get_set_directory(output_directory, BICUBIC) / files[0]).shape[1::-1]
    width, height = map(min, doubled_size, _MAX_CROP_SIZE)
    left, top = (doubled_size[0] - width) // 2, (doubled_size[1] - height) // 2

    def crop_centre(name: str, file: str) -> Panel | None:
        if name == ORIGINAL and not file.startswith(PHOTOS):
            return None
        image = Image.fromarray(read_image(get_set_directory(output_directory, name) / file))
        doubled = np.array(image.resize(doubled_size, Image.Resampling.NEAREST))
        return Panel(doubled[top : top + height, left : left + width])

    panels = [[crop_centre(name, file) for file in files] for name in names]
    return render_contact_sheet(panels, width, row_labels=names)
