"""Selection of a study's image pairs. It depends on a seed and never on scores."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import pandas as pd

from anchorcomp.config.settings import Settings
from anchorcomp.data.cells import unescape_cell
from anchorcomp.evaluation.suites import STEERED_FIELDS, list_variant_pairs
from anchorcomp.study.key import StudyImage
from anchorcomp.utils.errors import UserError, require, require_choice

DEFAULT_PAIRS, MAX_PAIRS = 40, 200

type ImagePair = tuple[StudyImage, StudyImage]


@dataclass(frozen=True)
class _SelectionCounts:
    targets: Counter[float | None] = field(default_factory=Counter)
    clusters: Counter[str] = field(default_factory=Counter)


def select_pairs(settings: Settings, *, pair_count: int | None, seed: int, suite: str) -> list[ImagePair]:
    """Return pairs of two variants' images for the same request in `suite`. No image is in two pairs.

    If `pair_count` is None, return up to `DEFAULT_PAIRS`.
    """
    limit = DEFAULT_PAIRS if pair_count is None else pair_count
    require(1 <= limit <= MAX_PAIRS, f"--pairs {pair_count} must be from 1 to {MAX_PAIRS}.")
    path = settings.output_directory / "report" / "results.csv"
    images_by_suite = _read_images_by_suite(path)
    reported_models = {image.model for images in images_by_suite.values() for image in images}
    for model in settings.models:
        require(
            model.name in reported_models,
            f"{path} has no images of {model.name}. Run `anchorcomp all`, or choose among "
            f"{', '.join(sorted(reported_models))} with variant= and category=.",
        )
    require_choice("--suite", suite, images_by_suite.keys() - set(STEERED_FIELDS))
    generator = random.Random(seed)
    comparisons = _list_comparisons(settings, images_by_suite[suite], generator)
    require(
        bool(comparisons),
        f"A study compares variants, and no two of {', '.join(model.name for model in settings.models)} "
        f"have the same {suite} samples. Add one: `anchorcomp all variant={settings.variant[0]},baseline`.",
    )
    require(
        limit >= len(comparisons),
        f"{limit} pairs cannot cover {len(comparisons)} comparisons. Raise --pairs, or narrow variant=.",
    )
    pairs = list(islice(_iter_balanced_pairs(comparisons, generator), limit))
    require(
        len(pairs) >= (pair_count or len(comparisons)),
        f"The images make only {len(pairs)} balanced pairs, since none is shown twice. "
        "Lower --pairs, name fewer variants with variant=, or generate more with generate.seeds=.",
    )
    return pairs


def _list_comparisons(
    settings: Settings, images: list[StudyImage], generator: random.Random
) -> list[list[ImagePair]]:
    """Return the candidate pairs for each two variants, from a sample of at most `MAX_PAIRS` series."""
    series = sorted({image.series for image in images})
    sampled_series = set(generator.sample(series, min(len(series), MAX_PAIRS)))
    images_by_model: dict[str, dict[tuple[int, float | None], StudyImage]] = defaultdict(dict)
    for image in images:
        if image.series in sampled_series:
            images_by_model[image.model][image.series, image.target_y] = image
    comparisons = []
    for models in list_variant_pairs(sorted(settings.models, key=lambda model: model.name)):
        first, second = (images_by_model[model.name] for model in models)
        if requests := sorted(first.keys() & second.keys()):
            comparisons.append([(first[request], second[request]) for request in requests])
    return comparisons


def _iter_balanced_pairs(comparisons: list[list[ImagePair]], generator: random.Random) -> Iterator[ImagePair]:
    """Yield from `comparisons` round-robin, each at its least used target, until one has no candidate.

    A seed is reused as late as possible: a model that ignores its request generates nearly the same image
    from it every time, by which a rater could identify that model.
    """
    for candidates in comparisons:
        generator.shuffle(candidates)
    used_images: set[StudyImage] = set()
    totals = _SelectionCounts()
    for candidates, counts in cycle([(candidates, _SelectionCounts()) for candidates in comparisons]):
        min_count = min(counts.targets[a.target_y] for a, _ in candidates)
        priorities = [
            (totals.targets[a.target_y], counts.clusters[a.cluster], totals.clusters[a.cluster], index)
            for index, (a, b) in enumerate(candidates)
            if counts.targets[a.target_y] == min_count and used_images.isdisjoint((a, b))
        ]
        if not priorities:
            return
        pair = candidates[min(priorities)[-1]]
        used_images.update(pair)
        for counter in (counts, totals):
            counter.targets[pair[0].target_y] += 1
            counter.clusters[pair[0].cluster] += 1
        yield pair


def _read_images_by_suite(path: Path) -> dict[str, list[StudyImage]]:
    require(path.exists(), f"{path} is missing. Finish the experiment with `anchorcomp all`.")
    try:
        rows = pd.read_csv(path, dtype=str, keep_default_na=False).map(unescape_cell)
        return {
            suite: list(map(StudyImage.from_row, group.to_dict("records")))
            for suite, group in rows.groupby("suite")
        }
    except (KeyError, ValueError) as error:
        raise UserError(
            f"{path} was modified or is damaged. Delete it, and run `anchorcomp report`."
        ) from error
