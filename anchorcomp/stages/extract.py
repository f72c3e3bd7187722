"""Measures and labels the photos, in shards that reuse the records of unchanged files."""

__lazy_modules__ = ["anchorcomp.data.annotations.store"]

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from anchorcomp.conditions import get_condition
from anchorcomp.config import loader
from anchorcomp.config.data import AUTO, FILENAMES, NONE
from anchorcomp.config.settings import Settings
from anchorcomp.data import records, zero_shot
from anchorcomp.data.annotations.discovery import AnnotationSources, find_sources
from anchorcomp.data.annotations.store import read_annotation_metadata
from anchorcomp.data.categories import infer_directory_categories
from anchorcomp.data.corrections import compute_corrections_digest
from anchorcomp.data.listing import DirectoryScan, compute_shard_count, describe_ignored_files, scan_directory
from anchorcomp.data.manifest import DatasetFingerprint, read_current_manifest, read_manifest
from anchorcomp.data.shard import ExtractionPlan, update_shard
from anchorcomp.data.summary import summarize_dataset
from anchorcomp.data.tables import compute_table_sha, describe_table, find_tables
from anchorcomp.detectors.registry import compute_detector_digest
from anchorcomp.stages import anchors, annotate, render
from anchorcomp.stages.outputs import check_overlap
from anchorcomp.stages.task import Step, Task, TaskContext, get_settings_path, read_stamps
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import compute_digest, get_digest_fields, read_json

_EXTRACTION_SECTIONS = ("extract", "layout", "subject")  # of the settings


class MissingPhotosError(UserError):
    def __init__(self, settings: Settings, problem: str) -> None:
        super().__init__(
            f"data={settings.photo_directory} {problem}. "
            "Set data= to a directory of photos, or try preset=demo, which needs none."
        )


@dataclass(frozen=True)
class Extraction:
    """The plan of `anchorcomp extract`, and what later stages need to know about the data set."""

    steps: list[Step]  # after the last one, anchors.csv and any annotations are written
    photo_count: int  # including those that will be skipped
    categories: dict[str, int]  # an upper bound on each one's photos; exact once the steps are done
    digest: str  # of the steps' output. Unlike the steps' digests, it ignores file times
    ambiguous: bool = False  # whether CLIP would classify any photo
    caption_problem: str = ""
    without_horizon: Collection[str] = ()  # categories in which extraction found no horizon
    source_kinds: Collection[str] = ()  # of the layout sources
    classes: Sequence[str] = ()  # of the layouts, once they are stored
    pinned_detector: str = ""  # see `records.read_pinned_detector`

    @property
    def present_categories(self) -> list[str]:
        """The categories that have photos."""
        return [name for name, count in self.categories.items() if count]

    @property
    def has_earlier_detector(self) -> bool:
        """Whether `pinned_detector` differs from the installed detector of its name."""
        name = self.pinned_detector.partition("-")[0]
        return bool(name) and self.pinned_detector != compute_detector_digest(name)

    def get_detector_digest(self, name: str) -> str:
        """Return `pinned_detector` if it is a digest of the detector `name`, or else the installed one's."""
        is_pinned = self.pinned_detector.startswith(f"{name}-")
        return self.pinned_detector if is_pinned else compute_detector_digest(name)

    def require_captions(self) -> None:
        require(not self.caption_problem, self.caption_problem)


def plan_extraction(settings: Settings) -> Extraction:
    condition = get_condition(settings.condition)
    if not settings.scenes.count:
        check_photo_directory(settings)
        require(
            settings.photo_directory.resolve() != settings.output_directory.resolve(),
            f"data= and out= are both {settings.photo_directory}. Choose another out=.",
        )
        check_overlap(settings, [settings.photo_directory])
    sources = find_sources(settings) if condition.needs_annotations else AnnotationSources()
    if settings.scenes.count:
        extraction = _plan_scenes(settings)
    else:
        paths = [*(source.path for source in sources.layouts), *sources.masks, sources.table]
        check_overlap(settings, map(Path, filter(None, paths)))
        extraction = _plan_photos(settings, sources)
    if not condition.needs_annotations:
        return extraction
    steps, digest, classes = annotate.plan_annotation(
        settings, sources, extraction.steps[-1], extraction.digest, extraction.photo_count
    )
    return replace(
        extraction,
        steps=[*extraction.steps, *steps],
        digest=digest,
        caption_problem="" if condition.uses_layout else extraction.caption_problem,  # class names serve
        source_kinds={source.kind for source in sources.layouts},
        classes=classes,
    )


def read_finished_extraction(settings: Settings) -> Extraction | None:
    """Return the extraction that finished in `out=` with these settings, without reading the photos."""
    out = settings.output_directory
    manifest, stamp = read_manifest(out), Task("anchors", "all", "").read_stamp(out)
    if not (manifest and stamp and _has_same_extraction_settings(settings, stamp.get("settings", ""))):
        return None
    paths = records.list_shard_paths(out)
    shards = [f"{index:03d}" for index, _ in paths]
    groups = [("extract", "extract", shards), ("anchors", "anchors", ["all"])]
    needs_annotations = get_condition(settings.condition).needs_annotations
    if annotate.uses_detector(settings):
        groups.append(("annotate subjects", "annotate", shards))
    if needs_annotations:
        groups.append(("annotate", "annotate", [annotate.STORE_SHARD]))
    steps: list[Step] = []
    for name, stage, group in groups:
        stamps = read_stamps(out, stage)
        if not group or not stamps.keys() >= set(group):
            return None
        tasks = tuple(Task(stage, shard, stamps[shard]["digest"]) for shard in group)
        if not all(task.is_done(out) for task in tasks):
            return None
        steps.append(Step(name, tasks, tuple(steps[-1:])))
    photo_count = sum(_count_lines(path) - 1 for path in paths.values())
    summary = manifest.census
    extraction = Extraction(
        steps,
        photo_count,
        summary.categories,
        manifest.digest,
        without_horizon=summary.without_horizon,
        pinned_detector=records.read_pinned_detector(out, settings.extract),
    )
    if not needs_annotations:
        return extraction
    metadata = read_annotation_metadata(out)
    return replace(
        extraction,
        digest=annotate.compute_content_digest(metadata),
        source_kinds={source["kind"] for source in metadata["sources"]},
        classes=metadata.get("classes", []),
    )


def check_photo_directory(settings: Settings) -> None:
    """Raise MissingPhotosError unless `data=` is a directory with something in it."""
    root = settings.photo_directory
    if not root.is_dir():
        raise MissingPhotosError(settings, "is not a directory" if root.exists() else "does not exist")
    if not any(root.iterdir()):
        raise MissingPhotosError(settings, "holds no photos")


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    return [records.get_shard_path(settings.output_directory, int(task.shard), task.args["shards"])]


def run_extraction(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    return [
        update_shard(settings, ExtractionPlan(**task.args), int(task.shard), context.cpus, context.progress)
    ]


def _plan_scenes(settings: Settings) -> Extraction:
    render_step, scene_count = render.plan_rendering(settings), settings.scenes.count
    extraction_plan = ExtractionPlan(
        shards=compute_shard_count(scene_count, settings.extract.shard_size),
        tables=[render.CAPTIONS_FILE],
        detector=records.read_pinned_detector(settings.output_directory, settings.extract),
    )
    digest = compute_digest(records.VERSION, extraction_plan.detector, render_step.digest)
    shard_step = _create_shard_step(
        settings, extraction_plan, [digest] * extraction_plan.shards, (render_step,)
    )
    corrections = compute_corrections_digest(settings.output_directory)
    digest = compute_digest(digest, corrections) if corrections else digest
    merge_step = anchors.plan_merge(
        shard_step, digest, DatasetFingerprint(outline=digest), extraction_plan.tables, {}, corrections
    )
    categories = dict(Counter(render.list_scene_categories(scene_count)))
    return Extraction(
        [render_step, shard_step, merge_step],
        scene_count,
        categories,
        digest,
        pinned_detector=extraction_plan.detector,
    )


def _plan_photos(settings: Settings, sources: AnnotationSources) -> Extraction:
    root = settings.photo_directory
    scan = scan_directory(root, settings.output_directory, sources.masks)
    check_overlap(settings, _list_links(settings, scan.directories))
    if not scan.photos:
        raise MissingPhotosError(settings, f"holds no photos{_format_ignored_files(scan.other_suffixes)}")
    extraction_plan = _create_extraction_plan(settings, scan, sources)
    tables, clip, shard_count = extraction_plan.tables, extraction_plan.clip, extraction_plan.shards
    settings_digest = compute_digest(
        records.VERSION,
        extraction_plan.detector,
        {
            **get_digest_fields(replace(settings.extract, revision=0, require_captions=True)),
            "shard_size": None,
        },
        [compute_table_sha(root / table) for table in tables],
    )
    corrections = compute_corrections_digest(settings.output_directory)
    fingerprint = DatasetFingerprint(
        outline=compute_digest(settings_digest, scan.sizes, *filter(None, [corrections])),
        times=compute_digest(scan.times),
        clip=clip,
    )
    if manifest := read_current_manifest(root, settings.output_directory, fingerprint):
        summary, digest = manifest.census, manifest.digest
    else:
        summary = summarize_dataset(settings, scan, extraction_plan)
        digest = compute_digest(fingerprint.outline, fingerprint.times, summary.ambiguous and clip)
    common_digest = compute_digest(settings_digest, tables, clip, sorted(scan.directories))
    shard_digests = [
        compute_digest(common_digest, (scan.sizes[index::shard_count], scan.times[index::shard_count]))
        for index in range(shard_count)
    ]
    shard_step = _create_shard_step(settings, extraction_plan, shard_digests)
    ignored_suffixes = scan.other_suffixes - Counter(Path(name).suffix[1:].lower() for name in tables)
    steps = [
        shard_step,
        anchors.plan_merge(shard_step, digest, fingerprint, tables, ignored_suffixes, corrections),
    ]
    problem = (
        "" if summary.captioned else _describe_missing_captions(settings, scan, tables, ignored_suffixes)
    )
    return Extraction(
        steps,
        scan.photos,
        summary.categories,
        digest,
        summary.ambiguous,
        problem,
        summary.without_horizon,
        pinned_detector=extraction_plan.detector,
    )


def _create_extraction_plan(
    settings: Settings, scan: DirectoryScan, sources: AnnotationSources
) -> ExtractionPlan:
    root, extract = settings.photo_directory, settings.extract
    candidates = [name for name in scan.tables if str(root / name) not in sources.files]
    all_categorized = all(infer_directory_categories(scan.directories, extract).values())
    weights = None if all_categorized else zero_shot.find_weights(extract)
    return ExtractionPlan(
        shards=compute_shard_count(scan.photos, extract.shard_size),
        tables=find_tables(root, candidates, extract.captions),
        detector=records.read_pinned_detector(settings.output_directory, extract),
        clip=zero_shot.compute_classifier_digest(weights, extract) if weights else "",
        clip_weights=str(weights or ""),
        masks=sources.masks,
    )


def _create_shard_step(
    settings: Settings, extraction_plan: ExtractionPlan, digests: list[str], needs: tuple[Step, ...] = ()
) -> Step:
    args = get_digest_fields(extraction_plan)
    common_inputs = [extraction_plan.shards, *filter(None, [settings.extract.revision])]
    tasks = tuple(
        Task("extract", f"{index:03d}", compute_digest(digest, *common_inputs), args)
        for index, digest in enumerate(digests)
    )
    return Step("extract", tasks, needs)


def _list_links(settings: Settings, directories: Iterable[str]) -> list[Path]:
    """Return the directory links at the top of `data=` or above `directories`, except those to `out=`."""
    root = settings.photo_directory
    with os.scandir(root) as entries:
        names = {entry.name for entry in entries if entry.is_symlink() and not entry.name.startswith(".")}
    for directory in directories:
        name = directory.rstrip("/")
        while name and name not in names:
            names.add(name)
            name = name.rpartition("/")[0]
    links = (path for name in sorted(names) if (path := root / name).is_symlink() and path.is_dir())
    return [link for link in links if link.resolve() != settings.output_directory.resolve()]


def _has_same_extraction_settings(settings: Settings, settings_digest: str) -> bool:
    """Compare `settings` with those of a stamp. `data=` may also be the last one saved, after a move."""
    paths = (
        get_settings_path(settings.output_directory, settings_digest),
        settings.output_directory / loader.SETTINGS_FILE,
    )
    stored, current = (
        [read_json(path, version=loader.VERSION) for path in paths if path.exists()],
        asdict(settings),
    )
    return any(tree["data"] == settings.data for tree in stored) and all(
        current[section] == current[section] | stored[0].get(section, {}) for section in _EXTRACTION_SECTIONS
    )


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)


def _describe_missing_captions(
    settings: Settings, scan: DirectoryScan, tables: Sequence[str], ignored_suffixes: Counter[str]
) -> str:
    if settings.extract.captions == NONE or not settings.extract.require_captions:
        return ""
    unmatched = f", and no row of {tables[0]} names one" if tables else ""
    if scan.tables and not tables and settings.extract.captions == AUTO:
        unmatched = f", and {describe_table(settings.photo_directory, scan.tables[0])} is no caption table"
    return (
        f"None of the {scan.photos:,} photos in {settings.photo_directory} has a caption or a category "
        f"directory{unmatched}{_format_ignored_files(ignored_suffixes)}. Add a NAME.txt beside each photo, "
        "or a captions.csv with the columns file and caption. If the file names are the captions, add "
        f"extract.captions={FILENAMES}. To train without captions, add extract.captions={NONE}."
    )


def _format_ignored_files(suffixes: Counter[str]) -> str:
    return f" ({describe_ignored_files(suffixes)})" if suffixes else ""
