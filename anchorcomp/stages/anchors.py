"""Merges the extraction shards into anchors.csv, writes the audit page, and counts the usable photos."""

__lazy_modules__ = ["anchorcomp.data.anchor_table", "anchorcomp.data.merge", "anchorcomp.report.audit"]

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from anchorcomp.config.settings import MIXED, ModelId, Settings
from anchorcomp.data.anchor_table import iter_photos
from anchorcomp.data.listing import describe_ignored_files
from anchorcomp.data.manifest import DatasetFingerprint, write_inventory, write_manifest
from anchorcomp.data.merge import merge_shards
from anchorcomp.data.records import get_shard_path, list_shard_paths, read_records
from anchorcomp.report.audit import write_audit
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import compute_digest, remove_path

# A model is refused if its usable photos are below both limits, so a small set of good photos still trains.
MIN_USABLE_PHOTOS = 10
MIN_USABLE_FRACTION = 0.25


def plan_merge(
    shard_step: Step,
    content_digest: str,
    fingerprint: DatasetFingerprint,
    tables: Sequence[str],
    ignored_suffixes: Mapping[str, int],
    corrections_digest: str,
) -> Step:
    args = {
        "shards": len(shard_step.tasks),
        "content": content_digest,
        "signs": asdict(fingerprint),
        "tables": list(tables),
        "others": dict(ignored_suffixes),
    }
    digest = compute_digest(shard_step.digest, *filter(None, [corrections_digest]))
    return Step("anchors", (Task("anchors", "all", digest, args),), (shard_step,))


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    names = ("anchors.csv", "skipped.csv", "audit.html", "extract/edition.json", "extract/inventory.jsonl")
    return [settings.output_directory / name for name in names]


def run_merge(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    out, shard_count = settings.output_directory, task.args["shards"]
    fingerprint = DatasetFingerprint(**task.args["signs"])
    paths = [get_shard_path(out, index, shard_count) for index in range(shard_count)]
    table, summary = merge_shards(out, paths)
    page = write_audit(
        settings, summary, task.args["tables"], task.args["others"], clip=bool(fingerprint.clip)
    )
    write_inventory(out, read_records(paths))
    if (
        not write_manifest(out, task.args["content"], fingerprint, table, summary.to_dataset_summary())
        and fingerprint.times
    ):
        context.progress.log(
            "Some files changed without changing size, so the results made from them are out of date. "
            "Run the same command again."
        )
    for path in set(list_shard_paths(out).values()) - set(paths):
        remove_path(path)
    lines = summary.format_log_lines(settings, task.args["tables"])
    for line in filter(None, [*lines, describe_ignored_files(task.args["others"]), f"See {page}"]):
        context.progress.log(line)
    # Failing here, in a CPU job, keeps the GPU jobs that depend on this task from starting.
    check_usable_photos(settings, [ModelId(**model) for model in task.args.get("untrained_models", [])])
    return [table, page, out / "skipped.csv"]


def check_usable_photos(settings: Settings, models: Sequence[ModelId]) -> None:
    """Raise UserError if one of `models` would train on too few of the photos in anchors.csv."""
    filtering = [model for model in models if settings.variants[model.variant].recipe.even_share == 1]
    photos = iter_photos(settings.output_directory) if filtering else ()
    rows = [(photo.category, photo.anchor.horizon_conf) for photo in photos if photo.split == "train"]
    for model in filtering:
        threshold = settings.variants[model.variant].recipe.min_confidence
        confidences = [confidence for category, confidence in rows if model.category in (MIXED, category)]
        usable_count = sum(0 < confidence >= threshold for confidence in confidences)
        require(
            usable_count >= min(MIN_USABLE_PHOTOS, MIN_USABLE_FRACTION * len(confidences)),
            f"Only {usable_count} of the {len(confidences):,} training photos of category={model.category} "
            f"are usable: the others have no horizon with variants.{model.variant}.recipe.min_confidence="
            f"{threshold:g}. See audit.html, then add photos with sky or lower that setting.",
        )
