"""Training examples from every source, resized to one size so that they fit in device memory together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from joblib import Parallel, delayed

from anchorcomp.config.data import SCENE_CATEGORIES
from anchorcomp.data.images import read_image, read_trimmed_image
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.detectors.saliency import resize_image
from anchorcomp.training.detector import patterns
from anchorcomp.training.detector.labelled import LabelledPhoto

EXAMPLE_SIZE = 256
QUANTILES = (0.3, 0.5, 0.7)
FIRST_SCENE_SEED = 10**9  # far from the seeds that the demo renders

_MIN_DUPLICATE_CORRELATION = 0.99


@dataclass(frozen=True, slots=True)
class SkylineExamples:
    images: np.ndarray  # uint8 [N, EXAMPLE_SIZE, EXAMPLE_SIZE, 3]
    skylines: np.ndarray  # float32 [N, len(QUANTILES), EXAMPLE_SIZE]; human labels repeat one row


def load_labelled_examples(photos: Sequence[LabelledPhoto]) -> SkylineExamples:
    return _collect_examples(
        lambda index: (read_image(photos[index].path), photos[index].read_skyline()), len(photos)
    )


def render_scene_examples(count: int) -> SkylineExamples:
    def render_example(index: int) -> tuple[np.ndarray, np.ndarray]:
        rendered = render_scene(
            SCENE_CATEGORIES[index % len(SCENE_CATEGORIES)],
            FIRST_SCENE_SEED + index,
            (EXAMPLE_SIZE, EXAMPLE_SIZE // 2),
        )
        return rendered.image, rendered.skyline

    return _collect_examples(render_example, count)


def render_pattern_examples(count: int) -> SkylineExamples:
    """Return `count` patterns. Plain colours are all sky and textures all ground, so have no horizon."""

    def render_example(index: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(index)
        if index % 5 < 2:
            return patterns.render_two_tone(rng, EXAMPLE_SIZE)
        if index % 5 < 4:
            return patterns.render_texture(rng, EXAMPLE_SIZE), np.zeros(1)
        return patterns.render_plain(rng, EXAMPLE_SIZE), np.ones(1)

    return _collect_examples(render_example, count)


def load_unlabelled_images(paths: Sequence[Path], labelled: np.ndarray) -> np.ndarray:
    """Return the resized images at `paths`, without black bars or duplicates of the `labelled` images."""
    images = _collect_examples(
        lambda index: (read_trimmed_image(paths[index], EXAMPLE_SIZE), np.zeros(1)), len(paths)
    ).images
    return images[
        (_compute_signatures(images) @ _compute_signatures(labelled).T).max(1) < _MIN_DUPLICATE_CORRELATION
    ]


def _compute_signatures(images: np.ndarray) -> np.ndarray:
    """Return unit vectors whose dot product is the correlation of two images' greyscale thumbnails."""
    grey = np.stack([resize_image(image, 16, 16).mean(2).ravel() for image in images])
    grey -= grey.mean(1, keepdims=True)
    return grey / np.linalg.norm(grey, axis=1, keepdims=True).clip(min=1)


def _collect_examples(
    load_example: Callable[[int], tuple[np.ndarray, np.ndarray]], count: int
) -> SkylineExamples:
    def load_resized(index: int) -> tuple[np.ndarray, np.ndarray]:
        image, skyline = load_example(index)
        columns = np.nan_to_num(skyline).astype(np.float32)[None]
        repeated = cv2.resize(columns, (EXAMPLE_SIZE, len(QUANTILES)), interpolation=cv2.INTER_NEAREST_EXACT)
        return resize_image(image, EXAMPLE_SIZE, EXAMPLE_SIZE), repeated

    examples = Parallel(n_jobs=-1, prefer="threads")(delayed(load_resized)(index) for index in range(count))
    images, skylines = zip(*examples, strict=True)
    return SkylineExamples(np.stack(images), np.stack(skylines))
