"""Infers a photo's category from its directory or from the keywords in its caption."""

import posixpath
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from anchorcomp.config.data import ExtractSettings
from anchorcomp.config.settings import MIXED
from anchorcomp.data.listing import normalize_name

IMAGE_DIRECTORY_NAMES = frozenset({"data", "dataset", "images", "img", "imgs", "photos", "pictures"})
# As Hugging Face's imagefolder names its splits.
HELD_OUT_NAMES = frozenset({"val", "valid", "validation", "dev", "test", "testing", "eval", "evaluation"})
_GENERIC_NAMES = IMAGE_DIRECTORY_NAMES | HELD_OUT_NAMES | {
    "train", "training", "dcim", "export", "exports", "new folder", "untitled folder",
}  # fmt: skip
_DATED_OR_NUMBERED = re.compile(r"\d{3}|\d+$|(train|val|test|part|batch|shard)[-_ ]?\d+$")
# kohya's REPEATS_NAME. Years and a camera's DCIM/100_FUJI are not repeat counts.
_REPEAT_COUNT = re.compile(r"(?<![^/])(?<!dcim/)(?!(?:19|20)\d\d_)\d{1,4}_(?=\d*[^\W\d_])", re.IGNORECASE)


def normalize_category(text: str) -> str:
    """Return `text` as a category name, or "" for the name that is reserved for all photos."""
    name = re.sub(r"[/\\]", "-", " ".join(normalize_name(text).split())).lstrip(".")
    return "" if name == MIXED else name


def list_categories(settings: ExtractSettings) -> list[str]:
    """Return the distinct normalised names in `extract.categories`."""
    return list(dict.fromkeys(filter(None, map(normalize_category, settings.categories))))


def has_repeat_count(directory: str) -> bool:
    return bool(_REPEAT_COUNT.search(directory))


def infer_directory_categories(directories: Collection[str], settings: ExtractSettings) -> dict[str, str]:
    """Return the category of each of `directories`, or "" where it has none.

    The category is the first name on the path that is in `extract.categories`; otherwise the first that
    follows a repeat count; otherwise the first that is neither common to all `directories` nor generic,
    like `train`, `images` or `2024-05`.
    """
    if not settings.folder_categories:
        return dict.fromkeys(directories, "")
    configured = list_categories(settings)
    common_depth = len(PurePosixPath(posixpath.commonpath(list(directories) or [""])).parts)
    categories = {}
    for directory in directories:
        components = zip(directory.split("/"), _REPEAT_COUNT.sub("", directory).split("/"), strict=True)
        names = [(normalize_category(stripped), stripped != original) for original, stripped in components]
        candidates = [name for name, _ in names if name in configured]
        inferred = [name for name, is_repeated in names if is_repeated]
        inferred += [name for name, _ in names[common_depth:]]
        candidates += [
            name
            for name in inferred
            if name and name not in _GENERIC_NAMES and not _DATED_OR_NUMBERED.match(name)
        ]
        categories[directory] = candidates[0] if candidates else ""
    return categories


class KeywordClassifier:
    """Counts each category's keywords in a caption, as whole words or their plurals."""

    def __init__(self, settings: ExtractSettings) -> None:
        keywords = {normalize_category(name): terms for name, terms in settings.keywords.items()}
        self._patterns = {}
        for name in list_categories(settings):
            terms = "|".join(re.escape(normalize_name(term)) for term in [name, *keywords.get(name, [])])
            self._patterns[name] = re.compile(rf"\b({terms})(?:e?s)?\b")

    def classify_caption(self, caption: str) -> tuple[str, bool]:
        """Return the category with the most matches, or "", and whether it has two or more and no tie."""
        text = normalize_name(caption.replace("_", " "))
        counts = {name: len(set(pattern.findall(text))) for name, pattern in self._patterns.items()}
        max_count = max(counts.values(), default=0)
        best = [name for name, count in counts.items() if count == max_count]
        return (best[0], max_count >= 2 and len(best) == 1) if max_count else ("", False)
