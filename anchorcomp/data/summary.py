"""Estimates the captions and categories of a dataset during planning, before any photo is opened."""

from collections import Counter

from anchorcomp.config.data import AUTO, FILENAMES, SIDECARS
from anchorcomp.config.settings import Settings
from anchorcomp.data.categories import infer_directory_categories, list_categories, normalize_category
from anchorcomp.data.corrections import read_corrections
from anchorcomp.data.labels import label_photos
from anchorcomp.data.listing import DirectoryScan, list_shard
from anchorcomp.data.manifest import DatasetSummary
from anchorcomp.data.shard import ExtractionPlan
from anchorcomp.data.tables import read_rows

MAX_JOINED_PHOTOS = 10_000  # a larger dataset is joined to its captions only by the jobs
_MAX_NON_CAPTION_FILES = 5  # in a large dataset, so few text files are a README and a licence


def summarize_dataset(settings: Settings, scan: DirectoryScan, plan: ExtractionPlan) -> DatasetSummary:
    """Return upper bounds of the category sizes. Reads every table, so an invalid one is refused now."""
    root, extract = settings.photo_directory, settings.extract
    if scan.photos <= MAX_JOINED_PHOTOS:
        listing = list_shard(root, settings.output_directory, masks=plan.masks)
        labels = label_photos(root, listing, plan.tables, extract).labels.values()
        counts = Counter(label.category for label in labels)
        ambiguous_count = sum(label.is_ambiguous for label in labels)
        if plan.clip and ambiguous_count:
            counts.update(dict.fromkeys(list_categories(extract), ambiguous_count))
        is_ambiguous, is_captioned = ambiguous_count > 0, any(label.caption for label in labels)
    else:
        from_tables = {row.category for table in plan.tables for row in read_rows(root / table)}
        from_directories = set(infer_directory_categories(scan.directories, extract).values())
        has_sidecars = scan.sidecars > _MAX_NON_CAPTION_FILES and extract.captions in (AUTO, SIDECARS)
        has_captions = bool(from_tables) or has_sidecars or extract.captions == FILENAMES
        inferred = list_categories(extract) if "" in from_directories and (has_captions or plan.clip) else []
        names = [*from_tables, *from_directories, *inferred, extract.fallback_category]
        counts = Counter(dict.fromkeys(map(normalize_category, names), scan.photos))
        is_ambiguous = "" in from_directories and (not from_tables or "" in from_tables)
        is_captioned = has_captions or any(from_directories)
    for values in read_corrections(settings.output_directory).by_key.values():
        counts[values.get("category", "")] += 1
        is_captioned |= bool(values.get("caption") or values.get("category"))
    categories = {name: min(counts[name], scan.photos) for name in sorted(counts) if name}
    return DatasetSummary(categories=categories, captioned=is_captioned, ambiguous=is_ambiguous)
