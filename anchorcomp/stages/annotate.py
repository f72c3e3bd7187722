"""Stores the layout or subject of each photo, and records which photos were selected and why."""

__lazy_modules__ = [
    "anchorcomp.data.annotations.build",
    "anchorcomp.data.annotations.detections",
    "anchorcomp.data.annotations.store",
    "anchorcomp.data.annotations.planning",
    "anchorcomp.detectors.subject",
    "anchorcomp.report.audit",
]

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import Settings
from anchorcomp.data.annotations.build import build_annotation_store
from anchorcomp.data.annotations.detections import detect_shard, read_detections, remove_other_shards
from anchorcomp.data.annotations.discovery import AnnotationSources
from anchorcomp.data.annotations.planning import check_annotation_names, compute_source_digests
from anchorcomp.data.annotations.source import AnnotationSource
from anchorcomp.data.annotations.store import (
    ANNOTATIONS_DIRECTORY,
    LAYOUTS_FILE,
    METADATA_FILE,
    PHOTOS_FILE,
    VERSION,
    read_annotation_metadata,
)
from anchorcomp.data.listing import compute_shard_count
from anchorcomp.detectors.subject import compute_subject_detector_digest
from anchorcomp.report.audit import write_annotations
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.utils.fingerprint import compute_file_sha, is_well_formed
from anchorcomp.utils.io import atomic_write, compute_digest, write_json

METHOD = 1  # increment when the same files give different layouts
STORE_SHARD = "all"  # the task that writes the store; the numbered shards detect subjects


def uses_detector(settings: Settings) -> bool:
    """Return whether subjects are detected, as opposed to rendered or read from a table."""
    return get_condition(settings.condition).uses_subject and not (
        settings.scenes.count or settings.subject.table
    )


def plan_annotation(
    settings: Settings, sources: AnnotationSources, merge_step: Step, photos_digest: str, photo_count: int
) -> tuple[list[Step], str, list[str]]:
    """Return the steps, the digest of the annotated photos, and their classes if those are stored."""
    sources_digest, times_digest = ("", "") if settings.scenes.count else compute_source_digests(sources)
    detector, shard_count, steps = "", compute_shard_count(photo_count, settings.extract.shard_size), []
    if uses_detector(settings):
        detector = compute_subject_detector_digest(settings.subject.detector)
        detection_args = {"detector": detector, "shards": shard_count}
        tasks = tuple(
            Task(
                "annotate",
                f"{index:03d}",
                compute_digest(merge_step.digest, detection_args, index),
                detection_args,
            )
            for index in range(shard_count)
        )
        steps.append(Step("annotate subjects", tasks, (merge_step,), gpu=True))
    inputs = compute_digest(METHOD, settings.condition, photos_digest, sources_digest, detector)
    args = {"sources": asdict(sources), "detector": detector, "shards": shard_count, "inputs": inputs}
    task = Task("annotate", STORE_SHARD, compute_digest(inputs, merge_step.digest, times_digest), args)
    stored = _read_current_metadata(settings, inputs)
    if not (stored or detector or settings.scenes.count):
        check_annotation_names(settings, sources)
    steps.append(Step("annotate", (task,), (merge_step, *steps)))
    return steps, compute_content_digest({**stored, "inputs": inputs}), stored.get("classes", [])


def compute_content_digest(metadata: dict[str, Any]) -> str:
    """Return the digest of the annotated photos that the store's `metadata` describes."""
    return compute_digest(metadata["inputs"], metadata.get("revision", 0))


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    if task.shard != STORE_SHARD:
        return []
    directory = settings.output_directory / ANNOTATIONS_DIRECTORY
    return [
        settings.output_directory / "annotations.html",
        *(directory / name for name in (METADATA_FILE, PHOTOS_FILE, LAYOUTS_FILE)),
    ]


def run_annotation(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    if task.shard != STORE_SHARD:
        return [
            detect_shard(
                settings, task.args["detector"], int(task.shard), task.args["shards"], context.progress
            )
        ]
    _write_store(settings, task, context)
    return list_outputs(settings, task)


def _write_store(settings: Settings, task: Task, context: TaskContext) -> None:
    out, inputs, detector = settings.output_directory, task.args["inputs"], task.args["detector"]
    layouts = [AnnotationSource(**source) for source in task.args["sources"]["layouts"]]
    sources = AnnotationSources(**{**task.args["sources"], "layouts": layouts})
    boxes = {sha: box for sha, box in read_detections(out, detector) if box}
    previous = _read_current_metadata(settings, inputs)
    with atomic_write(out / ANNOTATIONS_DIRECTORY) as directory:
        directory.mkdir()
        metadata = build_annotation_store(settings, sources, boxes, directory, context.cpus, context.progress)
        sha = compute_digest([compute_file_sha(directory / name) for name in (PHOTOS_FILE, LAYOUTS_FILE)])
        has_changed = previous.get("sha", sha) != sha
        metadata |= {
            "subjects_from": settings.subject.detector if detector else sources.table,
            "inputs": inputs,
            "sha": sha,
            "revision": previous.get("revision", 0) + has_changed,
        }
        write_json(directory / METADATA_FILE, metadata, version=VERSION)
    if detector:
        remove_other_shards(out, task.args["shards"])
    page = write_annotations(settings)
    for line in [*_format_summary(metadata), f"See {page}"]:
        context.progress.log(line)
    if has_changed:
        context.progress.log(
            "Some annotations changed without changing size, so the results made from them are out of date. "
            "Run the same command again."
        )


def _read_current_metadata(settings: Settings, inputs: str) -> dict[str, Any]:
    """Return the store's metadata if it is readable and was built from the digest `inputs`, else {}."""
    path = settings.output_directory / ANNOTATIONS_DIRECTORY / METADATA_FILE
    metadata = (
        read_annotation_metadata(settings.output_directory) if path.exists() and is_well_formed(path) else {}
    )
    return metadata if metadata.get("inputs") == inputs else {}


def _format_summary(metadata: dict[str, Any]) -> Iterator[str]:
    for directory in metadata["mask_folders"]:
        yield f"{directory} holds masks, so its images are not photos"
    for source in metadata["sources"]:
        yield "{path} ({kind}): {with_a_photo:,} of its {images:,} images are among the photos".format(
            **source
        )
    for number, counts in enumerate(metadata["filters"], 1):
        yield f"filter {number}, {counts['filter']}: {counts['kept']:,} kept, {counts['left_out']:,} left out"
    for name, _, reason in metadata["examples"]:
        yield f"left out {name}: {reason}"
    split = metadata["split"]
    yield f"{split['train']:,} train and {split['val']:,} val photos; the split is {split['rule']}"
    if get_condition(metadata["condition"]).uses_layout:
        max_regions = max(metadata["photos_by_regions"])
        yield f"{len(metadata['classes']):,} classes, and up to {max_regions} regions in a photo"
    else:
        yield f"{metadata['subjects']:,} photos have a subject, from {metadata['subjects_from']}"
    if count := metadata["captions_from_classes"]:
        yield f"{count:,} photos have no caption, so the names of their largest classes are used"
    if (shapes := metadata["dropped_shapes"])["count"]:
        example = shapes["examples"][0]
        yield f"{shapes['count']:,} shapes were dropped because they enclose no pixel, as in {example}"
    if count := metadata["boxes_outside"]:
        yield f"{count:,} boxes lie mostly outside their photos, which therefore have no subject"
    if (rows := metadata["unmatched_rows"])["count"]:
        yield f"{rows['count']:,} rows name no photo, such as {rows['examples'][0]}"
