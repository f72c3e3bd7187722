"""Streams the shards' records into `anchors.csv` and `skipped.csv`, and computes the audit's statistics."""

import csv
import re
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from anchorcomp.composition.types import NO_HORIZON_Y, Anchor
from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import MIXED, Settings
from anchorcomp.data.anchor_table import ANCHOR_COLUMNS, TABLE_FILE, VERSION, Photo
from anchorcomp.data.categories import HELD_OUT_NAMES
from anchorcomp.data.cells import escape_cell, replace_surrogates
from anchorcomp.data.corrections import (
    CORRECTIONS_FILE,
    EXCLUDE,
    Correction,
    read_corrections,
    write_corrected_table,
)
from anchorcomp.data.labels import CaptionWarnings, Label
from anchorcomp.data.manifest import DatasetSummary
from anchorcomp.data.records import Record, read_header, read_records
from anchorcomp.data.split import assign_splits, compute_split_value
from anchorcomp.detectors.registry import compute_detector_digest
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.io import atomic_write

SKIPPED_FILE = "skipped.csv"
_EXCLUDED_REASON = f"it was excluded in {TABLE_FILE}"
_HISTOGRAM_BINS = 20
_MAX_EXAMPLES = 12
_MAX_LISTED_PER_REASON = 20
_MAX_LOGGED = 8
_MAX_LOGGED_CATEGORIES = 20
_CLIP_TOKEN_LIMIT = 75  # 77 without the start and end tokens
_TOKEN_LOWER_BOUND = re.compile(r"[^\W\d_]+|\d|[^\w\s]+")  # each match is at least one CLIP token


@dataclass
class ExtractionSummary:
    skip_counts: Counter[str] = field(default_factory=Counter)  # by reason
    skipped_files: dict[str, list[str]] = field(default_factory=dict)  # the first few, by reason
    copy_count: int = 0
    ambiguous_count: int = 0
    corrected_count: int = 0
    ignored_split_count: int = 0  # training photos in a directory like val/ or test/
    long_caption_count: int = 0  # a lower bound of the captions that CLIP truncates
    detector_counts: Counter[str] = field(default_factory=Counter)  # kept photos by detector digest
    split_counts: Counter[str] = field(default_factory=Counter)
    categories: dict[str, Counter[str]] = field(default_factory=dict)  # counts of "train", "val", "horizon"
    # For each category, its training photos with a horizon by confidence.
    confidences: dict[str, Counter[float]] = field(default_factory=lambda: defaultdict(Counter))
    caption_sources: Counter[str] = field(default_factory=Counter)
    category_sources: Counter[str] = field(default_factory=Counter)
    caption_warnings: CaptionWarnings = field(default_factory=CaptionWarnings)
    correction_warnings: list[str] = field(default_factory=list)
    horizon_histogram: list[int] = field(default_factory=lambda: [0] * _HISTOGRAM_BINS)
    most_confident: list[Photo] = field(default_factory=list)
    least_confident: list[Photo] = field(default_factory=list)
    without_horizon: list[Photo] = field(default_factory=list)

    @property
    def kept_count(self) -> int:
        return self.split_counts.total()

    @property
    def captioned_count(self) -> int:
        return sum(self.caption_sources[source] for source in ("sidecar", "table", "filename", "correction"))

    def add_photo(self, photo: Photo, label: Label) -> None:
        confidence = round(photo.anchor.horizon_conf, 4)  # as training reads it from the table
        self.split_counts[photo.split] += 1
        self.ambiguous_count += label.is_ambiguous
        self.long_caption_count += len(_TOKEN_LOWER_BOUND.findall(photo.caption)) > _CLIP_TOKEN_LIMIT
        directories = photo.file.lower().split("/")[:-1]
        self.ignored_split_count += photo.split == "train" and not HELD_OUT_NAMES.isdisjoint(directories)
        self.caption_sources[label.caption_from] += 1
        self.category_sources[label.category_from] += 1
        counts = self.categories.setdefault(photo.category, Counter())
        counts.update({photo.split: 1, "horizon": int(confidence > 0)})
        if confidence > 0:
            self.confidences[photo.category][confidence] += photo.split == "train"
            self.horizon_histogram[
                min(int(photo.anchor.horizon_y * _HISTOGRAM_BINS), _HISTOGRAM_BINS - 1)
            ] += 1
            _insert_example(self.most_confident, photo, -1)
        _insert_example(self.least_confident if confidence > 0 else self.without_horizon, photo, 1)

    def add_skipped(self, file: str, reason: str) -> None:
        self.skip_counts[reason] += 1
        if self.skip_counts[reason] <= _MAX_LISTED_PER_REASON:
            self.skipped_files.setdefault(reason, []).append(file)

    def count_usable(self, category: str, min_confidence: float) -> int:
        """Count the training photos of `category` with a horizon of at least `min_confidence`."""
        return sum(count for value, count in self.confidences[category].items() if value >= min_confidence)

    def to_dataset_summary(self) -> DatasetSummary:
        """Return the part of the statistics that planning reads from the manifest."""
        horizon_counts = {name: counts["horizon"] for name, counts in self.categories.items()}
        horizon_counts[MIXED] = sum(self.horizon_histogram)
        return DatasetSummary(
            without_horizon=sorted(name for name, count in horizon_counts.items() if name and not count),
            categories={name: counts["train"] for name, counts in sorted(self.categories.items()) if name},
            captioned=self.caption_sources[""] < self.kept_count,
            ambiguous=self.ambiguous_count > 0,
        )

    def list_warnings(self, settings: Settings) -> list[str]:
        """Return the warnings that the log and the top of the audit share."""
        warnings, extract = self.correction_warnings[-_MAX_LOGGED:], settings.extract
        current_count = self.detector_counts[compute_detector_digest(extract.detector)]
        if current_count < self.kept_count:
            warnings.append(
                f"{self.kept_count - current_count:,} photos keep the anchors of an earlier "
                f"{extract.detector} detector, and {current_count:,} were measured by the installed one. "
                "To measure all of them again, "
                f"which retrains the models, add extract.revision={extract.revision + 1}."
            )
        if self.ignored_split_count and not get_condition(settings.condition).needs_annotations:
            warnings.append(
                f"{self.ignored_split_count:,} photos in directories like val or test are training photos, "
                f"because content determines the split. To hold them out, set their split in {TABLE_FILE}."
            )
        return warnings

    def format_log_lines(self, settings: Settings, tables: Sequence[str]) -> list[str]:
        """Return the statistics as log lines, with the usable counts of the variants in `settings`."""
        lines = [
            f"kept {self.kept_count:,} photos ({self.split_counts['train']:,} train, "
            f"{self.split_counts['val']:,} val), {sum(self.horizon_histogram):,} with a horizon; "
            f"skipped {self.skip_counts.total():,}"
        ]
        for threshold in list_confidence_thresholds(settings):
            usable = ", ".join(
                f"{name or 'no category'} {self.count_usable(name, threshold):,} of {counts['train']:,}"
                for name, counts in sorted(self.categories.items())[:_MAX_LOGGED_CATEGORIES]
            )
            usable += " and more in the audit" * (len(self.categories) > _MAX_LOGGED_CATEGORIES)
            lines.append(f"usable training photos at recipe.min_confidence={threshold:g}: {usable}")
        for reason, files in list(self.skipped_files.items())[:_MAX_LOGGED]:
            remaining = self.skip_counts[reason] - len(files[:3])
            more = f" and {remaining:,} more in {SKIPPED_FILE}" if remaining else ""
            lines.append(f"skipped {', '.join(files[:3])}{more}: {reason}")
        lines.append(
            f"captions: {self.captioned_count:,} photos matched, "
            f"{self.kept_count - self.captioned_count:,} unmatched"
            + "".join(f"; read {replace_surrogates(table)}" for table in tables[:_MAX_LOGGED])
        )
        for cause, count in self.caption_warnings.counts.most_common(_MAX_LOGGED):
            lines.append(f"{cause}: {count:,}, such as {self.caption_warnings.examples[cause][0]}")
        if self.long_caption_count:
            lines.append(f"at least {self.long_caption_count:,} captions exceed CLIP's limit of 77 tokens")
        if self.corrected_count:
            lines.append(f"applied the corrections of {self.corrected_count:,} photos in {CORRECTIONS_FILE}")
        return lines + self.list_warnings(settings)


def list_confidence_thresholds(settings: Settings) -> list[float]:
    """Return each `recipe.min_confidence` by which a model in `settings` selects photos."""
    variants = (settings.variants[model.variant] for model in settings.models)
    recipes = (variant.recipe for variant in variants if variant.is_trained)
    return sorted({recipe.min_confidence for recipe in recipes if recipe.even_share})


def merge_shards(output_directory: Path, paths: Sequence[Path]) -> tuple[Path, ExtractionSummary]:
    """Merge the shards at `paths` with the user's corrections. Return the table's path and the statistics."""
    corrections = read_corrections(output_directory)
    summary = ExtractionSummary(correction_warnings=corrections.warnings)
    unused_keys = set(corrections.by_key)
    for header in filter(None, map(read_header, paths)):
        for cause, count in header.leftovers.counts.items():
            examples = list(map(replace_surrogates, header.leftovers.examples[cause]))
            summary.caption_warnings.add_warning(replace_surrogates(cause), examples, count)

    def get_skip_reason(record: Record) -> str:
        is_excluded = corrections.get_values(record).get("split") == EXCLUDE
        return _EXCLUDED_REASON if is_excluded else record.measurement.problem

    skipped_path = output_directory / SKIPPED_FILE
    with atomic_write(skipped_path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "reason", "version"])

        def iter_split_keys() -> Iterator[tuple[int, int, float]]:
            for record in read_records(paths):
                unused_keys.difference_update(corrections.get_keys(record))
                if reason := replace_surrogates(get_skip_reason(record)):
                    name = replace_surrogates(record.file)
                    writer.writerow([escape_cell(name), escape_cell(reason), VERSION])
                    summary.add_skipped(name, reason)
                else:
                    pixel_count = record.measurement.width * record.measurement.height
                    yield record.measurement.perceptual_hash, pixel_count, compute_split_value(record.sha)

        keys = np.fromiter(iter_split_keys(), [("hash", np.uint64), ("pixels", np.int64), ("value", float)])
    if not len(keys):
        reason, files = next(iter(summary.skipped_files.items()), ("it is empty", ["the data directory"]))
        raise UserError(f"No photo could be read. For example, {files[0]}: {reason}. See {skipped_path}.")
    if unused_keys:
        summary.correction_warnings.append(
            f"{len(unused_keys):,} corrections in {CORRECTIONS_FILE} are unused because their photo was "
            f"removed or replaced, such as {corrections.by_key[min(unused_keys)].get('file')}"
        )
    is_validation, is_copy = assign_splits(keys["hash"], keys["pixels"], keys["value"])
    summary.copy_count = int(is_copy.sum())

    def iter_photos() -> Iterator[Photo]:
        records = (record for record in read_records(paths) if not get_skip_reason(record))
        for record, is_held_out in zip(records, is_validation, strict=True):
            values = corrections.get_values(record)
            label = _correct_label(record.label, values)
            photo = _create_photo(record, label, "val" if is_held_out else "train", values)
            summary.corrected_count += bool(values)
            summary.detector_counts[record.detector] += 1
            summary.add_photo(photo, label)
            yield photo

    return write_corrected_table(output_directory, iter_photos(), corrections), summary


def _correct_label(label: Label, values: Correction) -> Label:
    if "category" in values:
        label = replace(label, category=values["category"], category_from="correction")
        if label.caption_from in ("", "category"):
            label.use_category_as_caption()
    if "caption" in values:
        label = replace(label, caption=values["caption"], caption_from="correction")
    return label


def _create_photo(record: Record, label: Label, split: str, values: Correction) -> Photo:
    """Build the row of `record` with the corrected `values`.

    Training computes each crop's horizon from the skyline, so a corrected horizon replaces the skyline.
    """
    measurement = record.measurement
    measured = dict(zip(ANCHOR_COLUMNS, measurement.anchor, strict=True))
    anchor = Anchor(**{column: values.get(column, value) for column, value in measured.items()})
    skyline = np.array(measurement.skyline, np.float32)
    if values.get("horizon_conf") == 0:
        anchor = replace(anchor, horizon_y=NO_HORIZON_Y)
        skyline[:] = np.nan
    elif "horizon_y" in values or ("horizon_conf" in values and not measured["horizon_conf"]):
        skyline[:] = anchor.horizon_y
    return Photo(
        file=record.file,
        sha=record.sha,
        width=measurement.width,
        height=measurement.height,
        caption=label.caption,
        category=label.category,
        split=values.get("split", split),
        anchor=anchor,
        skyline=skyline,
    )


def _insert_example(examples: list[Photo], photo: Photo, sign: int) -> None:
    """Keep the first _MAX_EXAMPLES by `sign` * confidence. Ties go by SHA-256, which samples evenly."""
    insort(examples, photo, key=lambda example: (sign * example.anchor.horizon_conf, example.sha))
    del examples[_MAX_EXAMPLES:]
